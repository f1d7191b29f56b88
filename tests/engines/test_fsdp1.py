"""What is particular to FSDP1. The conformance suite has the rest."""

import dataclasses
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import gradtap
from tests.harness.faults import engine_fault
from tests.harness.model import LATE, Block, Net, Recipe
from tests.harness.ranks import GPU, device, on_ranks
from tests.harness.run import Run, assert_close
from tests.setups.fsdp1 import Fsdp1, setup

BOTH = (False, True)


def variant(job, **options):
    plain = setup("variant", **options)
    return dataclasses.replace(plain, job=lambda recipe: job(recipe, **plain.job.keywords))


def wrap(model, **options):
    wrapped = FullyShardedDataParallel(model, device_id=device(), **options)
    return wrapped, torch.optim.SGD(wrapped.parameters(), lr=0.1)


@on_ranks()
def test_ranks_that_own_nothing_trainable():
    trained = "blocks.1.lora_a.weight"
    frozen = tuple(name for name, _ in Net(Recipe()).named_parameters() if name != trained)
    run = Run(setup("lora", sync="ends"), frozen=frozen)
    idle = torch.tensor(int(trained not in run.grads.weights.local()), device=device())
    dist.all_reduce(idle)
    assert idle > 0

    def replace():
        run.check_gradients()
        run.grads[trained] = run.parameters[trained].grad = torch.ones(2, 7)

    for _ in range(2):
        run.step(replace, run.check_gradients)


@on_ranks()
def test_writing_to_a_unit_that_backward_never_reached():
    class WrapsUnused(Fsdp1):
        def units(self, model):
            return [*super().units(model), model.unused]

    for flat in BOTH:
        run = Run(variant(WrapsUnused, flat=flat))

        def write(run=run):
            run.check_gradients()
            run.grads["unused.weight"] = run.parameters["unused.weight"].grad = torch.ones(3, 7)
            run.check_gradients()

        run.step(write, run.check_gradients)
        run.step(None, write)
        run.step(run.check_gradients, run.check_gradients)


@on_ranks()
def test_weight_edits_reach_what_an_unfinished_forward_gathered():
    for flat in BOTH:
        run = Run(setup("gathered", "SHARD_GRAD_OP", flat=flat), accumulation=1)
        run.job.loss(run.job.model, run.job.batch((0, 0, 0)))
        run.grads.weights.scale_(0.5)
        for parameter in run.parameters.values():
            parameter.data *= 0.5
        run.check_weights()
        run.follow_weights()
        run.step(after=run.check_gradients)


@on_ranks()
def test_materialize_shows_the_plain_model_through_every_wrapper():
    class Checkpointed(Fsdp1):
        def make_optimizer(self, model):
            apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
            return super().make_optimizer(model)

    for flat in BOTH:
        run = Run(variant(Checkpointed, flat=flat), accumulation=2)
        model, grads = run.job.model, run.grads
        assert grads.names == list(run.parameters)

        def look(run=run, model=model, grads=grads):
            own, expected = [(name, id(p)) for name, p in model.named_parameters()], grads.gather()
            assert_close(grads[model.blocks[1].down.weight], expected["blocks.1.down.weight"].cpu(), run.tolerance)
            with grads.materialize():
                shown = [p for p in model.parameters() if p.requires_grad]
                assert [p.shape for p in shown] == [p.shape for p in run.parameters.values()]
                assert all(torch.equal(p.grad, value) for p, value in zip(shown, expected.values(), strict=True))
                assert model.head.weight is model.embed.weight is shown[1]
            assert own == [(name, id(p)) for name, p in model.named_parameters()]
            run.check_gradients()

        for _ in range(2):
            run.step(look, look)


@on_ranks(1)
def test_one_rank_warns_of_a_gradient_assigned_to_a_view():
    run = Run(setup("alone"), late=True, accumulation=1)
    run.backward(0)
    for weight, gradient in LATE:
        weight.grad = gradient
    with pytest.warns(gradtap.GradtapWarning, match=r"down\.weight"):
        run.job.step()


@on_ranks()
def test_moments_without_a_true_gradient():
    for strategy, flat in (("FULL_SHARD", False), ("NO_SHARD", True)):
        run = Run(setup("moments", strategy, flat=flat))
        grads, job = run.grads, run.job
        grads.before_step(lambda grads: grads.norm())
        run.backward(0)
        with pytest.raises(gradtap.PhaseError, match=r"will miss.*no_sync"):
            job.step()
        run.backward(1, last=True)
        with (
            FullyShardedDataParallel.summon_full_params(job.model),
            pytest.raises(gradtap.PhaseError, match="summon_full_params"),
        ):
            grads.weights.zero_()
        run.check_gradients()
        job.optimizer.zero_grad()
        with pytest.raises(gradtap.PhaseError, match="cleared"):
            grads.norm()


@on_ranks()
def test_what_fsdp_does_not_manage():
    def layers():
        return nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2)).to(device())

    model = layers()
    model, optimizer = wrap(model, ignored_modules=[model[1]])
    with pytest.raises(gradtap.UnsupportedError, match=r"'1\.weight', which FSDP does not manage"):
        gradtap.attach(model, optimizer)
    model[1].requires_grad_(False)
    grads = gradtap.attach(model, optimizer)
    model(torch.ones(3, device=device())).sum().backward()
    assert grads.names == ["0.weight", "0.bias"]
    assert torch.allclose(grads["0.bias"], model[1].weight.sum(0))
    with pytest.raises(KeyError, match="not a parameter"):
        grads[model._flat_param]

    model = layers()
    model[0] = inner = wrap(model[0])[0]
    model, optimizer = wrap(model)
    with pytest.raises(ValueError, match="Attach to the root"):
        gradtap.attach(inner, optimizer)


@on_ranks(2)
def test_tensor_parallelism_inside_is_refused():
    mesh = init_device_mesh(device().type, (1, 2), mesh_dim_names=("data", "tensor"))
    layer = parallelize_module(nn.Linear(4, 4).to(device()), mesh["tensor"], ColwiseParallel())
    with pytest.raises(gradtap.UnsupportedError, match="FSDP1 around tensor parallelism"):
        gradtap.attach(*wrap(layer, device_mesh=mesh["data"], use_orig_params=True))


@on_ranks()
def test_channels_last_is_right_or_refused():
    """Releases differ on the order in which they flatten such a weight."""
    layer = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    weight = layer.weight.detach().clone()
    model, optimizer = wrap(layer)
    if hasattr(model._flat_param, "_strides"):
        with pytest.raises(gradtap.UnsupportedError, match="channels_last"):
            gradtap.attach(model, optimizer)
    else:
        assert torch.equal(gradtap.attach(model, optimizer).weights["weight"].cpu(), weight)


@on_ranks()
def test_low_precision_gradients():
    class Untied(Fsdp1):
        """FSDP cannot give a tied original parameter a gradient of another dtype."""

        def make_model(self):
            model = super().make_model()
            model.head.weight = nn.Parameter(model.head.weight.detach().clone())
            return model

        reference_model = make_model

    for flat in BOTH:
        run = Run(variant(Untied, precision="bf16", flat=flat, sync="ends", mixed={"keep_low_precision_grads": True}))
        for micro in range(3):
            run.backward(micro)
            run.grads.scale_(2.0)
            for parameter in run.parameters.values():
                if parameter.grad is not None:
                    parameter.grad *= 2
            run.check_gradients()


@on_ranks()
def test_delivering_is_silent():
    run = Run(setup("quiet", flat=True), late=True, accumulation=1)
    run.backward(0)
    warnings.simplefilter("error", UserWarning)
    with run.grads.delivering():
        for weight, gradient in LATE:
            assert weight.grad is None
            weight.grad = gradient
    run.check_gradients()


@on_ranks(2)
def test_a_skipped_step_drops_the_offloaded_gradient():
    run = Run(setup("offload", offload=True), accumulation=1)
    run.step(after=run.grads.skip_step, skipped=True)
    run.step(after=run.check_gradients)


@engine_fault(
    condition=not GPU,
    reason="FSDP1 with offload and original parameters, computing on the host: the last step's gradient is added again",
)
@on_ranks()
def test_offload_after_setting_gradients_to_none():
    run = Run(setup("offload", offload=True), accumulation=1)
    vars(run.job.optimizer).pop("zero_grad", None)  # the fixture's way around this
    run.step()
    run.step()


@pytest.mark.long
@on_ranks(2)
def test_compiled():
    run = Run(setup("compiled"), accumulation=2)
    run.job.model = torch.compile(run.job.model, backend="eager")
    run.attach()
    for _ in range(2):
        run.step(run.check_gradients, run.check_gradients)
