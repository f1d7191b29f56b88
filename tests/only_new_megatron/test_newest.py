"""What Megatron Core has gained since 0.16.1, and bears on the gradient."""

import dataclasses
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradtap
from tests.harness.model import Recipe
from tests.harness.ranks import on_ranks
from tests.harness.run import Run, assert_all_close, saved_precision
from tests.only_megatron.test_settings import *  # noqa: F403
from tests.setups.megatron import Gpt, Megatron, Norm, finalize_model_grads, gpt, net, parallel_state
from tests.setups.megatron_parallel import fsdp

# isort: split

from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.ssm.gated_delta_net import common, gdn, gdn2, kda
from megatron.core.ssm.kda_layer_config import KDALayerConfig
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules


class Hybrid(Gpt):
    """Attention on the first stage and an MLP on the second. Both are layer 0 there, and no name collides."""

    def make_chunks(self):
        parts = self.layer_spec().submodules
        attention = TransformerLayerSubmodules(self_attention=parts.self_attention, self_attn_bda=parts.self_attn_bda)
        stack = HybridStackSubmodules(
            attention_layer=ModuleSpec(TransformerLayer, submodules=attention),
            mlp_layer=ModuleSpec(MLPLayer, submodules=TransformerLayerSubmodules(mlp=parts.mlp, mlp_bda=parts.mlp_bda)),
            final_norm=Norm,
        )
        first = parallel_state.is_pipeline_first_stage()
        spec = ModuleSpec(HybridStack, submodules=stack)
        return [HybridModel(self.config, spec, 12, 6, "*|-", pre_process=first, post_process=not first)]


@on_ranks(2)
def test_a_hybrid_stack_has_global_names():
    job = Hybrid(Recipe(sizes=(12, 8, 6)), stages=2)
    grads, rank = job.attach(), dist.get_rank()
    layers = {".".join(name.split(".")[:4]) for name in grads.names if ".layers." in name}
    assert layers == {"decoder.layers.0.self_attention", "decoder.layers.1.mlp"}
    job.window([job.batch((0, 0, 0))])
    gathered = grads.gather()
    for name, parameter in job.model.module.decoder.layers[0].named_parameters():
        assert parameter.main_grad.any() and torch.equal(gathered[f"decoder.layers.{rank}.{name}"], parameter.main_grad)


@on_ranks(2)
def test_a_step_that_is_skipped_for_its_norm_ends():
    run = Run(net("threshold", distributed=True, optimizer={"grad_norm_skip_threshold": 1e3}), accumulation=1)
    grads, ended = run.grads, []
    grads.after_step(lambda grads: ended.append(grads.step))
    run.step(after=lambda: grads.scale_(1e6), skipped=True)
    assert (run.job.outcome[0], ended) == (False, [1])
    run.step(after=run.check_gradients)
    assert (run.job.outcome[0], ended) == (True, [1, 2])


@on_ranks(2)
def test_gradients_that_accumulate_in_fp32_outside_their_bucket():
    ddp = {"overlap_grad_reduce": True, "param_name_patterns_for_fp32_local_accumulation": ("*norm*", "*fc1*")}
    run = Run(gpt("in-fp32", "bf16", ddp=ddp, finalize="step"), accumulation=2)
    run.step()  # from the second step on, the reduction starts in backward

    def edit():
        run.follow_gradients()
        run.grads.scale_(3.0)
        for parameter in run.parameters.values():
            parameter.grad *= 3

    run.step(edit, edit)

    # Megatron does not reduce a second backward, and says nothing.
    run.backward(0, last=True)
    finalize_model_grads(run.job.chunks)
    run.backward(1, last=True)
    finalize_model_grads(run.job.chunks)
    run.check_gradients()
    run.grads.before_step(lambda grads: grads.norm())
    with pytest.raises(gradtap.PhaseError, match="will take an unreduced gradient"):
        run.job.optimizer.step()


def recurrence(q, k, v, g, beta, A_log, dt_bias, **_):
    """Kimi's kernel needs a GPU. This uses the same inputs head by head, which is all that the slicing depends on."""
    decay = torch.sigmoid(g + dt_bias.view(g.shape[2:]) + A_log[:, None])
    return (q * k * decay).sum(-1, keepdim=True) * (beta[..., None] * v).cumsum(1), None


class DeltaNets(Megatron):
    """One layer of each kind. On their deterministic paths they call nothing of flash-linear-attention."""

    def make_config(self, **settings):
        heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        heads |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
        plain = {"deterministic_mode": True, "gdn_kernel_backend": "torch", "use_cpu_initialization": True}
        sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
        return KDALayerConfig(activation_func=nn.functional.silu, **sizes, **heads, **plain, **settings)

    def make_chunks(self):
        return [Stack(self.config, ProcessGroupCollection.use_mpu_process_groups())]


class Stack(nn.ModuleList):
    def __init__(self, config, groups):
        common.HAVE_FLA = kda.HAVE_FLA = kda.HAVE_FLA_KDA = True
        parts = kda.KimiDeltaAttentionSubmodules(ColumnParallelLinear, Norm, RowParallelLinear, ColumnParallelLinear)
        kda.chunk_kda = recurrence
        build = partial(lambda kind, **more: kind(config, parts, 1, conv_bias=True, **more), pg_collection=groups)
        super().__init__(map(build, (gdn.GatedDeltaNet, gdn2.GatedDeltaNet2, kda.KimiDeltaAttention)))

    def forward(self, x):
        return sum(layer(x, None)[0] for layer in self).tanh().sum()


@on_ranks(2)
def test_delta_nets_under_tensor_parallelism():
    """The weights that gradtap gathers make unsliced layers compute the same, and so do the gradients."""
    job = DeltaNets(Recipe(), tensor_model_parallel_size=2)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    groups.tp = groups.cp  # each rank alone
    whole = Stack(
        dataclasses.replace(job.config, tensor_model_parallel_size=1, tensor_parallel_num_weight_shards=None), groups
    )
    grads, x = job.attach(), torch.randn(5, 2, 8, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(1)
    for parameter in whole.parameters():
        nn.init.normal_(parameter, std=0.5)
    grads.weights.update({name: parameter.detach() for name, parameter in whole.named_parameters()})
    whole(x).backward()
    job.model(x).backward()
    expected = {name: parameter.grad for name, parameter in whole.named_parameters()}
    # The output norms are marked sum_gradients_across_tp_domain, so each rank has only its own heads' part so far.
    assert_all_close(grads.gather(), expected, 1e-4)
    finalize_model_grads(job.chunks)
    assert_all_close(grads.gather(), expected, 1e-4)


@on_ranks(2)
def test_a_reduction_in_16_bits_is_part_of_the_precision(tmp_path):
    for name in "megatron_fsdp_grad_comm_dtype", "megatron_fsdp_main_grads_dtype":
        assert saved_precision(Megatron(Recipe(), **fsdp(**{name: torch.bfloat16})), tmp_path) == "bf16"
    assert saved_precision(Megatron(Recipe(), **fsdp()), tmp_path) == "fp32"
