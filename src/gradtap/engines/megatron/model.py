"""How a chunk's parameters relate to those of the unsplit model: their names, their slices and their copies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradtap.engines.megatron.groups import Groups
from gradtap.engines.megatron.numbering import Expert, Numbering
from gradtap.engines.megatron.slicing import Slicing
from gradtap.engines.refusals import Named, unsupported
from gradtap.internals import Module
from gradtap.layout.axes import ALONE, Axis
from gradtap.layout.names import Found, find_parameters, walk_modules
from gradtap.layout.placement import Placement

_EMBEDDING, _OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"

STAGE_MARKS = ("pipeline_parallel", "flextron_router_pp_sync")
"""`finalize_model_grads` adds up the parameters that have one of these over all stages and chunks."""


@dataclass(frozen=True)
class Copies:
    """Model-parallel ranks that hold the same elements of a parameter."""

    axis: Axis = ALONE
    partial: bool = False
    """Whether their gradients differ until `finalize_model_grads` adds them up."""
    divisor: int = 1
    """What it divides the sum by."""


@dataclass(eq=False, repr=False)
class Share:
    """This rank's share of a parameter, before data parallelism cuts it further."""

    found: Found
    local_name: str
    """With this rank's own numbers for layers and experts."""
    order: tuple[int, ...]
    region: Placement
    data_group: dist.ProcessGroup
    """The ranks that hold this same share, and reduce its gradient."""
    across_tensor: Copies
    across_stages: Copies

    @property
    def data_axis(self) -> Axis:
        return Axis.of("data", self.data_group)


def shares(engine: Named, chunk: Any, groups: Groups) -> Iterator[Share]:
    modules = dict(walk_modules(chunk))  # A wrapper has the path of what it wraps, and the inner one is kept.
    numbering, slicing = Numbering(engine, modules, pipelined=groups.pipeline.size() > 1), Slicing(engine, modules)
    tied, spare = _tied_weights(modules[""], chunk.config)
    starts: dict[str, int] = {}
    for position, found in enumerate(find_parameters(chunk, _computing_parameters)):
        if found.parameter is spare:
            continue
        local_name, expert = found.names[0], numbering.expert(found.names[0])
        found.names = [numbering.global_name(name) for name in found.names]
        tensor, data = _groups_of(engine, found, expert, groups)
        region = slicing.region(found, tensor)
        _require_one_stage(engine, found, modules[""], groups)
        yield Share(
            found,
            local_name,
            (starts.setdefault(expert.container, position), expert.number, position) if expert else (position, 0, 0),
            region,
            data,
            Copies() if region.split_over else _tensor_copies(found, chunk.config, tensor),
            _tie(engine, found, modules[""], groups) if found.parameter is tied else Copies(),
        )


def _computing_parameters(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return {name: computing(parameter) for name, parameter in Module.parameters(module).items()}


def computing(parameter: Any) -> Any:
    """The parameter that forward uses. Outside forward and backward, FSDP shows its master's shard in its place."""
    return getattr(parameter, "orig_param", parameter)


def _groups_of(engine: Named, found: Found, expert: Expert | None, groups: Groups) -> tuple[Axis, dist.ProcessGroup]:
    """The ranks that slice the parameter, and those that reduce it. Experts may have their own of both."""
    dense = Axis.of("tensor", groups.tensor)
    tensor = Axis.of("tensor", expert.layer.experts.tp_group) if expert else dense
    if getattr(found.parameter, "allreduce", True):
        if expert and (tensor != dense or expert.layer.ep_group.size() > 1):
            raise unsupported(
                engine,
                f"{found.names[0]!r}, which is split as an expert and reduced as a dense parameter,",
                "Megatron trains it on a wrong gradient. Make expert_tensor_parallel_size equal to "
                "tensor_model_parallel_size, or set allreduce=False on the parameter before building DDP.",
            )
        return tensor, groups.data
    if expert is None or groups.expert_data is None:
        what = f"{found.names[0]!r}, which is marked allreduce=False outside the experts of an MoE layer,"
        raise unsupported(engine, what, "Derive its layer from BaseMoELayer, which says what experts a rank has.")
    return tensor, groups.expert_data


def _tensor_copies(found: Found, config: Any, axis: Axis) -> Copies:
    """Whether the tensor-parallel ranks hold replicas or addends, by the tests that `finalize_model_grads` makes."""
    if getattr(found.parameter, "average_gradients_across_tp_domain", False):
        return Copies(axis, partial=axis.size > 1, divisor=axis.size)
    by_sequence = config.sequence_parallel and getattr(found.parameter, "sequence_parallel", False)
    by_head = config.qk_layernorm and any(norm in found.names[0] for norm in ("q_layernorm", "k_layernorm"))
    by_mark = getattr(found.parameter, "sum_gradients_across_tp_domain", False)
    return Copies(axis, partial=bool(by_sequence or by_head or by_mark) and axis.size > 1)


def _tied_weights(model: Any, config: Any) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """This stage's copy of the word embedding if stages may share it, and an output weight that it stands in for.

    A last stage that predicts several tokens has an embedding of its own. If that is tied, Megatron still allocates
    an output weight, which forward never uses and the unsplit model does not have.
    """
    is_tied = getattr(model, "share_embeddings_and_output_weights", False)
    if not (is_tied or config.mtp_num_layers) or not hasattr(model, "shared_embedding_or_output_weight"):
        return None, None
    weight = computing(model.shared_embedding_or_output_weight())
    output = computing(getattr(getattr(model, "output_layer", None), "weight", None))
    return weight, output if is_tied and config.mtp_num_layers and output is not weight else None


def _tie(engine: Named, found: Found, model: Any, groups: Groups) -> Copies:
    """Give a copy of the word embedding the names that it has in the unsplit model."""
    name, stages = found.names[0], Axis.of("pipeline", groups.embedding)
    if own := next(filter(name.endswith, (_EMBEDDING, _OUTPUT)), None):
        if model.share_embeddings_and_output_weights:
            found.names = [name.removesuffix(own) + each for each in (_EMBEDDING, _OUTPUT)]
    elif stages.size > 1:
        raise unsupported(engine, f"tying {name!r} across stages", f"Only {_EMBEDDING} can be, to {_OUTPUT}.")
    return Copies(stages, partial=stages.size > 1)


def _require_one_stage(engine: Named, found: Found, model: Any, groups: Groups) -> None:
    """Of all parameters, only the word embedding may lie on several stages."""
    if groups.pipeline.size() == 1:
        return
    name = found.names[0]
    if mark := next((mark for mark in STAGE_MARKS if getattr(found.parameter, mark, False)), None):
        what = f"{name!r}, which all stages share ({mark}),"
        raise unsupported(engine, what, "Set pipeline_model_parallel_size=1.")
    is_copy = getattr(model, "mtp_process", False) and not model.pre_process
    if is_copy and name.startswith("embedding.") and name != _EMBEDDING:
        what = f"a second {name!r} for multi-token prediction, which Megatron trains apart from the first stage's,"
        raise unsupported(engine, what, 'Set position_embedding_type="rope".')
