"""Megatron Core with experts, context parallelism, multi-token prediction and its own FSDP."""

import dataclasses
import re
from functools import partial

import torch
from torch import nn

from tests.harness.model import loss_of
from tests.harness.ranks import device
from tests.setups import megatron_reference as reference
from tests.setups.megatron import OVERLAP, UNREDUCED, Gpt, Norm, gpt, net

# isort: split

from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayerSubmodules


class Moe(Gpt):
    experts = reference.SequentialExperts

    def __init__(self, recipe, experts=2, dispatcher="alltoall", chosen=2, **options):
        super().__init__(
            recipe,
            num_moe_experts=reference.EXPERTS,
            expert_model_parallel_size=experts,
            moe_token_dispatcher_type=dispatcher,
            moe_router_topk=chosen,
            moe_router_load_balancing_type="none",
            moe_shared_expert_intermediate_size=recipe.sizes[2],
            add_bias_linear=False,
            sequence_parallel=options.get("tensor", 1) > 1,
            **options,
        )

    def layer_spec(self):
        return super().layer_spec(num_experts=reference.EXPERTS)

    def reference_model(self):
        mixture = partial(reference.Mixture, experts=self.experts, chosen=self.config.moe_router_topk)
        return reference.Gpt(self.recipe, self.layers, self.tied, mixture)

    def plain_name(self, stage, name):
        first = parallel_state.get_expert_model_parallel_rank() * stage.decoder.layers[0].mlp.num_local_experts
        name = super().plain_name(stage, name)
        return re.sub(r"(local_experts\.|weight)(\d)", lambda found: f"{found[1]}{first + int(found[2])}", name)


class GroupedLinear(nn.Module):
    """Transformer Engine's grouped layer needs a GPU. This has its parameters, for Megatron's TEGroupedMLP to use."""

    parallel_mode = None

    def __init__(self, count, inputs, outputs, *, config, tp_comm_buffer_name, **_):
        super().__init__()
        parts = config.expert_tensor_parallel_size
        shape = (outputs // parts, inputs) if tp_comm_buffer_name == "fc1" else (outputs, inputs // parts)
        for number in range(count):
            self.register_parameter(f"weight{number}", weight := nn.Parameter(torch.empty(shape)))
            weight.allreduce, weight.tensor_model_parallel = False, True

    def forward(self, x, counts):
        return torch.cat([some @ w.T for some, w in zip(x.split(counts), self.parameters(), strict=True)]), None


class GroupedMoe(Moe):
    experts = reference.GroupedExperts

    def layer_spec(self):
        layer = super().layer_spec()
        experts = layer.submodules.mlp.submodules.experts
        experts.module = TEGroupedMLP
        experts.submodules = dataclasses.replace(experts.submodules, linear_fc1=GroupedLinear, linear_fc2=GroupedLinear)
        return layer


class GatheringAttention(nn.Module):
    """Megatron leaves attention across context-parallel ranks to Transformer Engine. This gathers keys and values."""

    def __init__(self, **_):
        super().__init__()

    def forward(self, query, key, value, *_, **__):
        group, heads = parallel_state.get_context_parallel_group(), query.shape[2]
        key, value = (gather_from_sequence_parallel_region(some, group=group) for some in (key, value))
        key, value = (some.repeat_interleave(heads // some.shape[2], 2) for some in (key, value))
        past = torch.ones(len(key), len(key), dtype=torch.bool, device=key.device).tril().chunk(group.size())
        by_head = (some.permute(1, 2, 0, 3) for some in (query, key, value))
        return nn.functional.scaled_dot_product_attention(*by_head, past[group.rank()]).permute(2, 0, 1, 3).flatten(2)


class Context(Gpt):
    def __init__(self, recipe, **options):
        super().__init__(recipe, context_parallel_size=2, **options)

    def layer_spec(self):
        layer = super().layer_spec()
        layer.submodules.self_attention.submodules.core_attention = GatheringAttention
        return layer

    def token_losses(self, chunk, batch):
        rank, positions = parallel_state.get_context_parallel_rank(), torch.arange(reference.LENGTH).expand_as(batch[0])
        tokens, targets, positions = (some.chunk(2, -1)[rank].to(device()) for some in (*batch, positions))
        return chunk(tokens, positions, None, labels=targets)


class ContextMoe(Context, Moe):
    pass


class MultiToken(Gpt):
    def __init__(self, recipe, positions="none", **options):
        self.positions = positions
        super().__init__(recipe, mtp_num_layers=1, mtp_loss_scaling_factor=0.5, **options)

    def make_stage(self, virtual_stage):
        block = get_gpt_mtp_block_spec(self.config, self.layer_spec(), False, virtual_stage)
        for layer in block.layer_specs if block else ():
            layer.submodules.enorm = layer.submodules.hnorm = layer.submodules.layer_norm = Norm
        return super().make_stage(virtual_stage, mtp_block_spec=block, position_embedding_type=self.positions)

    def reference_model(self):
        inner = "mtp_model_layer" if hasattr(MultiTokenPredictionLayerSubmodules, "h_proj") else "transformer_layer"
        return reference.Gpt(self.recipe, self.layers, self.tied, predictor=partial(reference.Predictor, inner=inner))

    def loss(self, model, batch):
        tokens, targets = batch
        first, second = model.predict_two(tokens)
        second = 0.5 * loss_of(second, targets[:, 1:])
        return loss_of(first, targets) + (second - second.detach())  # Megatron adds only its gradient.


def fsdp(strategy="optim_grads_params", **settings):
    # gloo cannot multiply while it adds up.
    ddp = {"use_megatron_fsdp": True, "data_parallel_sharding_strategy": strategy, "gradient_reduce_div_fusion": False}
    return {"distributed": True, "ddp": ddp | settings}


TWICE = {"accumulation": 2}
UNFROZEN = {"frozen": ()}  # in 0.16.1, FSDP cannot wrap a frozen parameter
STALE = "Megatron-FSDP 0.16.1: weights that it has gathered are used again after a step or a load"

# The stand-in for grouped layers has no sharded state, and 0.16.1 fails to save tied multi-token prediction.
SETUPS = [
    gpt("megatron-experts-context", kind=ContextMoe, ranks=2, distributed=True, recipe=TWICE),
    gpt("megatron-experts-tensor", kind=GroupedMoe, tensor=2, dispatcher="allgather", recipe=TWICE, lacks={"resume"}),
    gpt("megatron-multi-token", kind=MultiToken, ranks=2, stages=2, recipe=TWICE, lacks={"resume"}),
    gpt("megatron-fsdp", ranks=3, **fsdp(), recipe=UNFROZEN | TWICE, faults={"evaluation": STALE, "reload": STALE}),
]

# With `--long`, tests/only_megatron/test_variants.py runs some of the conformance suite on these.
VARIANTS = [
    gpt("experts-plain", kind=Moe, ranks=2),
    gpt("experts-distributed", kind=Moe, distributed=True, recipe=TWICE),
    gpt("experts-sliced", kind=Moe, tensor=2, distributed=True),
    gpt("experts-folded", kind=Moe, tensor=2, expert_tensor_parallel_size=1),
    gpt("experts-pipeline", kind=Moe, stages=2, dispatcher="allgather", distributed=True),
    gpt("experts-overlap", kind=Moe, distributed=True, ddp=OVERLAP, finalize="step", lacks=UNREDUCED),
    gpt("experts-context", kind=ContextMoe),
    gpt("context", kind=Context, distributed=True, recipe=TWICE),
    gpt("multi-token-untied", kind=MultiToken, stages=2, tied=False, distributed=True),
    gpt("three-stages", ranks=3, stages=3),
    net("fsdp-bf16", "bf16", **fsdp(), recipe=UNFROZEN),
    net("fsdp-gradients-bf16", "bf16", **fsdp("optim_grads"), recipe=UNFROZEN),
    gpt("hsdp", **fsdp(num_distributed_optimizer_instances=2), recipe=UNFROZEN),
    gpt("fsdp-experts", kind=Moe, **fsdp(), recipe=UNFROZEN),
    gpt("fsdp-tensor", tensor=2, sequence_parallel=True, **fsdp(), recipe=UNFROZEN),
]
