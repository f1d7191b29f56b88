"""What is particular to Megatron Core. The conformance suite has the rest."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist

import gradtap
from tests.conformance import test_edits
from tests.harness.faults import engine_fault
from tests.harness.model import LATE, Recipe, group_of
from tests.harness.ranks import device, on_ranks
from tests.harness.run import Run
from tests.setups.megatron import Gpt, finalize_model_grads, gpt, net


def local_parameter(run, suffix):
    return next(p for name, p in run.job.named_parameters() if name.endswith(suffix))


@on_ranks(2)
def test_layers_that_add_to_main_grad_raise_no_alarm():
    run = Run(net("fused", distributed=True), late=True, accumulation=1)
    warnings.simplefilter("error", gradtap.GradtapWarning)
    for vanishing in (False, True):
        run.backward(0, last=False)
        while LATE:
            weight, gradient = LATE.pop()
            weight.main_grad += 0 if vanishing else gradient
            weight.grad_added_to_main_grad = vanishing  # with zeros, only the layer's word is left
        finalize_model_grads(run.job.chunks)
        if not vanishing:
            run.check_gradients()
            run.grads.zero_()
        run.job.step()


@on_ranks(4)
def test_delivering_slices_and_partial_gradients():
    run = Run(gpt("deliver", tensor=2, sequence_parallel=True, distributed=True), accumulation=2)
    gated, norm = "decoder.layers.0.mlp.linear_fc1.bias", "decoder.final_layernorm.weight"
    rank = dist.get_rank()  # ranks 0 and 2 have the first slice, and 1 and 3 the second

    def deliver():
        run.grads.deliver({gated: torch.full((6,), float(rank))})
        with run.grads.delivering():
            local_parameter(run, norm).grad = torch.full((8,), float(rank), device=device())
        run.parameters[gated].grad += torch.tensor([1.0, 2.0]).repeat_interleave(3).repeat(2)
        run.parameters[norm].grad += (0 + 1 + 2 + 3) / 2
        run.check_gradients()

    run.step(deliver, deliver)


@on_ranks(2)
def test_tied_embeddings_before_and_after_they_are_added_up():
    run = Run(gpt("tied", stages=2, finalize="step"), accumulation=2)
    grads, name, last = run.grads, "embedding.word_embeddings.weight", dist.get_rank() == 1
    own = local_parameter(run, "output_layer.weight" if last else name)

    def after():
        run.check_gradients()
        grads.clip_value_(0.05)
        torch.nn.utils.clip_grad_value_(run.parameters.values(), 0.05)
        if last:
            grads.deliver({own: torch.ones(12, 8)})
        run.parameters[name].grad += 1
        run.check_gradients()
        finalize_model_grads(run.job.chunks)
        run.job.finalize = "done"
        run.check_gradients()
        assert torch.equal(grads[own], grads["output_layer.weight"])
        with pytest.raises(gradtap.UnsupportedError, match="two stages share"):
            grads.deliver({own: torch.ones(12, 8)})

    run.step(after=after)


@on_ranks(2)
def test_per_token_loss():
    run = Run(gpt("tokens", calculate_per_token_loss=True, distributed=True), accumulation=2)
    job, name, seen = run.job, "decoder.final_layernorm.weight", []

    def finalize(*args, **kwargs):
        with pytest.raises(gradtap.PhaseError, match="number of tokens is unknown"):
            run.grads.norm()
        finalize_model_grads(*args, **kwargs)
        seen.append(True)

    job.config.finalize_model_grads_func = finalize
    for micro in range(2):
        run._reference_backward(micro)
    job.window([job.batch((0, micro, job.data_rank)) for micro in range(2)])
    run.grads.deliver({name: torch.ones(8)})
    run.parameters[name].grad += 2 / (2 * 2 * 12)  # two ranks' sums, over their micro-batches' tokens
    run.check_gradients()
    assert seen


@on_ranks(2)
def test_moments_without_a_true_gradient():
    run = Run(gpt("moments", tensor=2, sequence_parallel=True))
    grads, job = run.grads, run.job
    grads.before_step(lambda grads: grads.norm())
    run.backward(0)
    with pytest.raises(gradtap.PhaseError, match="will take an unreduced gradient"):
        job.step()
    job.model.finish_grad_sync()
    with pytest.raises(gradtap.PhaseError, match="finalize_model_grads in its place"):
        grads.norm()
    job.model.zero_grad_buffer()
    with pytest.raises(gradtap.PhaseError, match="cleared"):
        grads.norm()


@on_ranks()
def test_groups_hooks_and_checkpoints():
    run = Run(net("groups", distributed=True), accumulation=1)
    grads, job = run.grads, run.job

    def decay(grads):
        with grads.materialize():
            job.model.module.gain.square().sum().backward()

    def after():
        sizes = [sum(p.numel() for n, p in run.parameters.items() if group_of(n, run.recipe) == g) for g in (0, 1)]
        assert {key: stat.numel for key, stat in grads.stats(by="group").items()} == {
            "group 0": sizes[0],
            "group 1": sizes[1],
        }
        run.parameters["gain"].square().sum().backward()

    handle = grads.before_step(decay)
    run.step(after=after)
    assert job.outcome[0] is True
    state = copy.deepcopy(job.optimizer.state_dict())
    handle.remove()
    run.step(after=grads.skip_step, skipped=True)
    assert (job.outcome, grads.step) == ((False, None, None), 2)
    job.optimizer.load_state_dict(state)
    assert grads.step == 1


def test_a_second_backward_under_sequence_parallelism():
    test_edits.test_two_losses(gpt("second", ranks=2, tensor=2, sequence_parallel=True, distributed=True))


UNMARKED = (
    "Megatron with perform_initialization=False: sliced weights lack their mark, so it clips by one rank's slices"
)


@pytest.mark.parametrize("clip", [0.0, pytest.param(0.05, marks=engine_fault(reason=UNMARKED))])
@on_ranks(2)
def test_slices_without_marks(clip):
    run = Run(gpt("unmarked", tensor=2, perform_initialization=False), accumulation=1, clip=clip)
    run.step(after=run.check_gradients)


@on_ranks(1)
def test_refusals():
    job = Gpt(Recipe(sizes=(12, 8, 6)))
    model, optimizer = job.model, job.optimizer
    for config, setting, value, words in [
        (job.config, "cuda_graph_impl", "local", "CUDA graphs"),
        (job.config, "fp8", "hybrid", "FP8"),
        (optimizer.config, "optimizer_cpu_offload", True, "offloading"),
        (model.ddp_config, "use_distributed_optimizer", True, "only one of"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(config, setting, value)
            with pytest.raises(gradtap.UnsupportedError, match=rf"Megatron Core \(version .*{words}"):
                gradtap.attach(model, optimizer)
    with pytest.raises(gradtap.UnsupportedError, match="get_megatron_optimizer"):
        gradtap.attach(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="needs the optimizer"):
        gradtap.attach(model)
    with pytest.raises(ValueError, match="Megatron's DistributedDataParallel"):
        gradtap.attach([model.module], optimizer)
    with pytest.raises(ValueError, match="not this model's"):
        gradtap.attach(model, Gpt(job.recipe).optimizer)
    grads = gradtap.attach(model.module, optimizer)  # it finds the wrapper
    model.module.decoder.final_layernorm.requires_grad_(False)
    with pytest.raises(gradtap.UnsupportedError, match="freezing"):
        grads.weights.norm()
