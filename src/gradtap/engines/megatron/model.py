"""How a chunk's parameters relate to those of the unsplit model: their names, their slices and their ties."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gradtap.engines.refusals import Named, unsupported
from gradtap.layout.axes import ALONE, Axis
from gradtap.layout.names import Found, derives_from, find_parameters, walk_modules
from gradtap.layout.placement import Placement, fused_spans

_EMBEDDING, _OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"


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
    """This rank's share of a parameter, data parallelism aside."""

    found: Found
    region: Placement
    across_tensor: Copies
    across_stages: Copies


def shares(chunk: Any, engine: Named) -> Iterator[Share]:
    modules = dict(walk_modules(chunk))  # A wrapper has the path of what it wraps, and the inner one is kept.
    tensor, pipeline = Axis.of("tensor", chunk.tp_group), Axis.of("pipeline", chunk.pp_group)
    tied = _tied_weight(modules[""])
    gated = {
        module.linear_fc1
        for module in modules.values()
        if derives_from(module, "MLP") and module.config.gated_linear_unit  # type: ignore[union-attr]
    }
    layers = _global_layers(modules)
    for found in find_parameters(chunk):
        found.names = [_renumbered(name, layers) for name in found.names]
        across_stages = Copies()
        if found.parameter is tied:
            name, last = found.names[0], pipeline.index > 0
            if name.endswith(own := _OUTPUT if last else _EMBEDDING):
                found.names = [name.removesuffix(own) + each for each in (_EMBEDDING, _OUTPUT)]
            elif pipeline.size > 1:
                raise unsupported(engine, f"tying {name!r} across stages", f"Only {_EMBEDDING} can be, to {_OUTPUT}.")
            if pipeline.size > 1:
                ends = Axis("pipeline", (pipeline.ranks[0], pipeline.ranks[-1]), int(last))
                across_stages = Copies(ends, partial=True)
        parts, index, shape = tensor.size, tensor.index, list(found.parameter.shape)
        if (dim := _split_dim(found)) is None:
            yield Share(found, Placement(tuple(shape)), _tensor_copies(found, chunk), across_stages)
            continue
        # Each rank has a part of the gate and a part of the value. QKV is stored by query group, and is cut plainly.
        sections = 2 if found.sites[0].module in gated else getattr(found.parameter, "partition_stride", 1)
        shape[dim] *= parts
        spans = fused_spans([shape[dim] // sections] * sections, parts, index)
        region = Placement(tuple(shape))
        yield Share(found, region.sliced(dim, spans, tensor) if parts > 1 else region, Copies(), across_stages)


def _split_dim(found: Found) -> int | None:
    """The layer's class comes before Megatron's marks, which are missing with perform_initialization=False."""
    module, attribute = found.sites[0]
    if derives_from(module, "ColumnParallelLinear", "VocabParallelEmbedding") and attribute in ("weight", "bias"):
        return 0
    if derives_from(module, "RowParallelLinear") and attribute == "weight":
        return 1
    # This has one value for each attention head, but Megatron never marks it as split.
    if attribute == "softmax_offset":
        return 0
    # Transformer Engine marks a layer as split even where it is duplicated.
    if getattr(module, "parallel_mode", "") is None:
        return None
    parameter: Any = found.parameter
    return int(parameter.partition_dim) if getattr(parameter, "tensor_model_parallel", False) else None


def _tensor_copies(found: Found, chunk: Any) -> Copies:
    """Whether the tensor-parallel ranks hold replicas or addends, by the tests that `finalize_model_grads` makes."""
    config, axis = chunk.config, Axis.of("tensor", chunk.tp_group)
    if getattr(found.parameter, "average_gradients_across_tp_domain", False):
        return Copies(axis, partial=axis.size > 1, divisor=axis.size)
    by_sequence = config.sequence_parallel and getattr(found.parameter, "sequence_parallel", False)
    by_head = config.qk_layernorm and any(norm in found.names[0] for norm in ("q_layernorm", "k_layernorm"))
    return Copies(axis, partial=bool(by_sequence or by_head) and axis.size > 1)


def _tied_weight(model: Any) -> torch.Tensor | None:
    """The first stage's embedding, or the copy of it that the last stage has as its output layer."""
    tied = getattr(model, "share_embeddings_and_output_weights", False)
    return model.shared_embedding_or_output_weight() if tied else None


def _global_layers(modules: dict[str, nn.Module]) -> dict[str, str]:
    """Each stage counts its layers from 0. This maps their prefixes to those of the unsplit model."""
    return {
        f"{prefix}layers.{position}.": f"{prefix}layers.{layer.layer_number - 1}."
        for prefix, module in modules.items()
        if derives_from(module, "TransformerBlock", "MambaStack")
        for position, layer in enumerate(module.layers)  # type: ignore[arg-type]
        if hasattr(layer, "layer_number")
    }


def _renumbered(name: str, layers: dict[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in layers.items() if name.startswith(old)), name)
