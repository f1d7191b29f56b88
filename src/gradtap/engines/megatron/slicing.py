"""How tensor parallelism cuts a parameter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from gradtap.engines.refusals import Named, unsupported
from gradtap.layout.axes import Axis
from gradtap.layout.names import Found, derives_from
from gradtap.layout.placement import Placement, fused_spans

_BY_OUTPUT = ("ColumnParallelLinear", "VocabParallelEmbedding")


class Slicing:
    def __init__(self, engine: Named, modules: Mapping[str, nn.Module]) -> None:
        self._engine = engine
        self._parents: dict[nn.Module, tuple[Any, str]] = {
            child: (module, role) for module in modules.values() for role, child in module.named_children()
        }

    def region(self, found: Found, axis: Axis) -> Placement:
        """This rank's slice, within the parameter as a model without tensor parallelism lays it out."""
        shape = list(found.parameter.shape)
        if axis.size == 1 or (dim := self._dim(found)) is None:
            return Placement(tuple(shape))
        sections = [size * axis.size for size in self._sections(found, shape[dim])]
        if sum(sections) != shape[dim] * axis.size:
            what = f"tensor parallelism in {found.names[0]!r}, whose fused parts do not add up to its size,"
            raise unsupported(self._engine, what, "Correct its partition_sizes or partition_stride.")
        shape[dim] *= axis.size
        return Placement(tuple(shape)).sliced(dim, fused_spans(sections, axis.size, axis.index), axis)

    def _dim(self, found: Found) -> int | None:
        """The layer's class comes before Megatron's marks, which are missing with perform_initialization=False."""
        module, attribute = found.sites[0]
        parent, role = self._parents.get(module, (None, ""))
        # Megatron slices grouped experts itself, and tells Transformer Engine that they are whole.
        is_grouped = derives_from(parent, "TEGroupedMLP")
        kind = attribute.rstrip("0123456789") if is_grouped else attribute
        if kind in ("weight", "bias"):
            if derives_from(module, *_BY_OUTPUT) or (is_grouped and role == "linear_fc1"):
                return 0
            if derives_from(module, "RowParallelLinear") or (is_grouped and role == "linear_fc2"):
                return 1 if kind == "weight" else None
        # This has one value for each attention head, but Megatron never marks it as split.
        if attribute == "softmax_offset":
            return 0
        # Transformer Engine marks a layer as split even where it is duplicated.
        if getattr(module, "parallel_mode", "") is None:
            return None
        parameter: Any = found.parameter
        return int(parameter.partition_dim) if getattr(parameter, "tensor_model_parallel", False) else None

    def _sections(self, found: Found, size: int) -> list[int]:
        """The local sizes of the projections that are fused in the parameter. Each rank has a part of each."""
        parent, role = self._parents.get(found.sites[0].module, (None, ""))
        if hasattr(parent, "in_proj_split_sections") and role in ("in_proj", "conv1d"):
            # In a gated delta net, the convolution covers the first three: the query, the key and the value.
            return list(parent.in_proj_split_sections[: 3 if role == "conv1d" else None])
        if role == "in_proj" and any(cls.__module__.startswith("megatron.") for cls in type(parent).__mro__):
            what = f"tensor parallelism in {type(parent).__name__}, whose projections are fused in an unknown way,"
            raise unsupported(self._engine, what, "Set tensor_model_parallel_size=1, and use a pipeline or FSDP.")
        if sizes := getattr(found.parameter, "partition_sizes", None):
            return list(sizes)
        # QKV is stored by query group, and is cut plainly.
        is_gated = role == "linear_fc1" and derives_from(parent, "MLP", "TEGroupedMLP")
        count = 2 if is_gated and parent.config.gated_linear_unit else getattr(found.parameter, "partition_stride", 1)
        return [size // count] * count
