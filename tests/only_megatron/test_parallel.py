"""What is particular to experts, to FSDP and to chains of optimizers. The conformance suite has the rest."""

import pytest
import torch
import torch.distributed as dist

import gradtap
from tests.harness.model import Recipe
from tests.harness.ranks import device, on_ranks
from tests.harness.run import Run, assert_all_close
from tests.monitor.common import read_log
from tests.setups.megatron import GPT, Gpt, Megatron, gpt, net
from tests.setups.megatron_parallel import Moe, MultiToken, fsdp

EXPERTS = "decoder.layers.0.mlp.experts.local_experts"


@on_ranks(2)
def test_experts_by_parameter_late_and_watched(tmp_path):
    run = Run(gpt("experts", kind=Moe, distributed=True), accumulation=2)
    grads, rank, norms = run.grads, dist.get_rank(), []
    own = run.job.model.module.get_parameter(f"{EXPERTS}.1.linear_fc2.weight")
    assert grads.select(own).names == [f"{EXPERTS}.{2 * rank + 1}.linear_fc2.weight"]

    def deliver():
        grads.deliver({own: torch.full(own.shape, rank + 1.0)})
        for other in range(2):
            run.parameters[f"{EXPERTS}.{2 * other + 1}.linear_fc2.weight"].grad += (other + 1) / 2
        run.check_gradients()
        norms[:] = [{name: float(gradient.norm()) for name, gradient in run.expected().items()}]

    watcher = gradtap.watch(grads, tmp_path)
    run.step(deliver, deliver)
    watcher.remove()
    if rank == 0:
        (record,) = read_log(tmp_path).records
        assert dict(zip(record.names, record.norms, strict=True)) == pytest.approx(norms[0], rel=1e-3)


@on_ranks(2)
def test_the_norm_that_megatron_clipped_by():
    run = Run(gpt("clipping", kind=Moe, distributed=True), accumulation=1, clip=0.05)
    grads, seen, norms = run.grads, [], []
    grads.after_step(lambda _: seen.append(grads._view.tap.engine.clipping()))
    run.step(after=lambda: norms.append(torch.nn.utils.get_total_norm(run.expected().values())))
    run.step(after=grads.skip_step, skipped=True)
    run.job.optimizer.config.clip_grad = 0.0
    run.step(check=False)
    assert seen == [pytest.approx((float(norms[0]), 0.05), rel=1e-5), None, None]


@on_ranks(2)
def test_experts_are_unscaled_by_their_own_optimizer():
    """An overflow in a dense layer halves the loss scale, and the experts' optimizer goes on with the old one."""
    run = Run(gpt("scales", "fp16", kind=Moe, chosen=4, distributed=True), accumulation=1)
    run.step(after=lambda: run.grads.select("decoder.final_layernorm").scale_(1e30), skipped=True)

    def after():
        for name, parameter in run.parameters.items():
            parameter.grad /= 2 if name.startswith(EXPERTS) else 1
        run.check_gradients()

    run.step(after=after)


@on_ranks(2)
def test_fsdp_edits_reach_the_weights_that_it_has_gathered_ahead():
    run = Run(net("ahead", "bf16", **fsdp()), accumulation=1, frozen=())
    job = run.job
    run.step()
    run.grads.weights.scale_(0.5)
    for parameter in run.parameters.values():
        parameter.data *= 0.5
    run.follow_weights()
    run.step(after=run.check_gradients)

    job.finalize = None
    run.grads.before_step(lambda grads: grads.norm())
    run.backward(0)
    run.check_gradients()
    with pytest.raises(gradtap.PhaseError, match="Call finalize_model_grads"):
        job.step()


@on_ranks(2)
def test_fsdp_loses_a_gradient_of_the_root_and_gradtap_shows_that():
    """In fp32, 0.16.1 runs none of the root's hooks, and overwrites a gradient that arrives before it has begun."""
    run = Run(net("root", **fsdp()), accumulation=1, frozen=())

    def after():
        run.parameters["gain"].grad.zero_()
        run.check_gradients()

    run.step(after=after)


@on_ranks(2)
def test_a_layer_that_names_its_fused_parts():
    job = Gpt(Recipe(sizes=GPT["sizes"]), tensor=2)
    layer, rank = job.model.module.decoder.layers[0].self_attention.linear_qkv, dist.get_rank()
    layer.bias.partition_sizes = [12, 4]
    layer.bias.data.copy_(torch.tensor([1.0] * 12 + [3.0] * 4, device=device()) + rank)
    grads, expected = job.attach(), torch.tensor([1.0] * 12 + [2.0] * 12 + [3.0] * 4 + [4.0] * 4)
    assert_all_close({"bias": grads.weights[layer.bias]}, {"bias": expected}, 0)
    grads.detach()

    layer.bias.partition_sizes = [12, 3]
    with pytest.raises(gradtap.UnsupportedError, match="do not add up"):
        job.attach()
    del layer.bias.partition_sizes
    attention = job.model.module.decoder.layers[0].self_attention
    attention.in_proj = attention._modules.pop("linear_qkv")  # as Mamba's mixers call theirs
    with pytest.raises(gradtap.UnsupportedError, match=r"fused in an unknown way.*tensor_model_parallel_size=1"):
        job.attach()


@on_ranks(2)
def test_a_refusal_on_one_stage_reaches_all():
    class Positions(MultiToken):
        def _load(self, stage, plain):
            return stage

    job = Positions(Recipe(sizes=GPT["sizes"]), positions="learned_absolute", stages=2)
    with pytest.raises(gradtap.GradtapError, match='position_embedding_type="rope"'):
        job.attach()
    job = Gpt(Recipe(sizes=GPT["sizes"]), stages=2)
    job.model.module.decoder.layers[0].input_layernorm.weight.pipeline_parallel = True
    with pytest.raises(gradtap.UnsupportedError, match="which all stages share"):
        job.attach()


@on_ranks(2)
def test_refusals_of_experts_and_fsdp():
    job = Moe(Recipe(sizes=GPT["sizes"]))
    experts = job.model.module.decoder.layers[0].mlp.experts
    experts.local_experts[0].linear_fc1.weight.allreduce = True
    with pytest.raises(gradtap.UnsupportedError, match=r"reduced as a dense parameter.*allreduce=False"):
        job.attach()
    experts.weight1 = torch.nn.Parameter(torch.zeros(2, 8, 6))  # all of a rank's experts in one tensor
    with pytest.raises(gradtap.UnsupportedError, match=r"not the parameter of one expert.*SequentialMLP"):
        job.attach()

    job = Megatron(Recipe(frozen=()), **fsdp())
    for setting, value in [("data_parallel_sharding_strategy", "optim"), ("outer_dp_sharding_strategy", "optim")]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(job.model.ddp_config, setting, value)
            with pytest.raises(gradtap.UnsupportedError, match=rf"{setting}=.*\.$"):
                job.attach()
    assert gradtap.attach(job.model.module.module, job.optimizer).names[:2] == ["gain", "embed.weight"]
