"""What a rank has of the unsplit model before ZeRO or Gemini cut it further: its stage, and its slices."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradtap.engines.base import Engine
from gradtap.engines.refusals import unsupported
from gradtap.internals import Module
from gradtap.layout.axes import Axis, joint_size
from gradtap.layout.catalog import Slot
from gradtap.layout.names import Found, find_parameters, walk_modules
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement, Span, chunk_span

_LEAVE_WHOLE = "Leave its layer as it is, with a custom_policy."


@dataclass(frozen=True)
class Mesh:
    """The ranks that train together."""

    data: tuple[dist.ProcessGroup, ...]
    """The data-parallel groups, outermost first."""
    tensor: dist.ProcessGroup | None = None

    @functools.cached_property
    def data_axes(self) -> list[Axis]:
        return [Axis.of("data", group) for group in self.data]

    @functools.cached_property
    def data_size(self) -> int:
        return joint_size(self.data_axes)


@dataclass(eq=False, repr=False)
class ColossalSlot(Slot):
    region: Placement = field(kw_only=True)
    """The tensor-parallel slice, without the vocabulary's padding, and the other slices and stages that equal it."""
    partial_over: tuple[Axis, ...] = field(kw_only=True)
    """The ranks that each compute a part of its gradient: stages that share it, or parts of the sequence."""

    def autograd_shape(self) -> tuple[int, ...]:
        return tuple(self.parameter.shape)

    def as_plain(self, gradient: Any) -> Any:
        # A ColoTensor turns `add_` into `add`, and passes its class on to whatever it is copied into.
        return gradient.data if isinstance(gradient, torch.Tensor) else gradient

    def local_sum(self, gradient: torch.Tensor, mesh: Mesh, scale: float) -> Piece:
        """What autograd has accumulated on this rank, and the engine has yet to reduce."""
        placement = self.region.summed(*mesh.data_axes, *self.partial_over)
        return Piece(placement.in_region(gradient.data), placement, scale * mesh.data_size)


def find_slots(engine: Engine[Any], mesh: Mesh) -> list[ColossalSlot]:
    """The slots, placed as if no data-parallel rank had less than the whole slice."""
    model: Any = engine.model
    paths = dict(_paths(model)) if engine.pipelined else {}
    slots, tensor = [], Axis.of("tensor", mesh.tensor)
    for found in find_parameters(model):
        parameter = found.parameter
        if hasattr(parameter, "ep_group"):
            raise unsupported(
                engine, "expert parallelism", "Keep the experts whole on each rank, with HybridParallelPlugin."
            )
        region, names, partial = _slice(engine, found, tensor), found.names, []
        if mesh.tensor is not None and getattr(parameter, "partial_derived", False):
            partial.append(tensor)
        elif parameter.requires_grad and region.spans is None and _sees_part_of_the_sequence(found):
            raise unsupported(
                engine,
                f"with sequence parallelism, training {found.names[0]!r}, whose gradient the engine never sums over "
                "the parts of the sequence,",
                "Freeze the biases of row-parallel layers, or turn sequence parallelism off.",
            )
        if stages := _sharing_stages(model, parameter):
            names = list(dict.fromkeys([_tied_name(engine, found), *names]))
            region = region.replicated(stages)
            partial.append(stages)
        whole, partial_over = region.replicated(*mesh.data_axes), tuple(axis for axis in partial if axis.size > 1)
        slot = ColossalSlot(
            tuple(names), parameter, tuple(found.sites), whole, region=region, partial_over=partial_over
        )
        if engine.pipelined:
            module, attribute = found.sites[0]
            slot.order = (*paths[module], -1, list(Module.parameters(module)).index(attribute))
        slots.append(slot)
    return slots


def _slice(engine: Engine[Any], found: Found, axis: Axis) -> Placement:
    parameter: Any = found.parameter
    parts, index = axis.size, axis.index
    shape = list(parameter.shape)
    cut: tuple[int, Sequence[Span]] | None = None
    if hasattr(parameter, "dist_layout"):
        full = parameter.dist_layout.global_shape
        for dim in (dim for dim, size in enumerate(shape) if size != full[dim]):
            if cut is not None or full[dim] != shape[dim] * parts:
                raise unsupported(
                    engine,
                    f"{found.names[0]!r}, which is not split over the tensor-parallel ranks alone,",
                    _LEAVE_WHOLE,
                )
            cut = dim, [chunk_span(full[dim], parts, index)]
    elif hasattr(parameter, "shard_fn") and parts > 1 and (cut := _fused_cut(parameter, parts)) is None:
        raise unsupported(
            engine, f"{found.names[0]!r}, whose shard_fn does not split it along one dimension,", _LEAVE_WHOLE
        )
    if cut is not None:
        shape[cut[0]] *= parts
    if hasattr(parameter, "_padding_dim"):
        if parameter._padding_dim != 0:
            raise unsupported(engine, f"{found.names[0]!r}, which is padded by other than rows,", _LEAVE_WHOLE)
        shape[0] = parameter._origin_length
    placement = Placement(tuple(shape))
    return placement.replicated(axis) if cut is None else placement.sliced(*cut, axis)


def _fused_cut(parameter: Any, parts: int) -> tuple[int, list[Span]] | None:
    """A fused weight has no layout, only the function that cut it. Cutting a row of indices shows what that keeps."""
    for dim, size in enumerate(parameter.shape):
        shape = [-1 if other == dim else 1 for other in range(parameter.dim())]
        with contextlib.suppress(IndexError, RuntimeError):  # This layer is cut along another dimension.
            kept = parameter.shard_fn(torch.arange(size * parts, device="cpu").view(shape)).flatten()
            if len(kept) == size:
                runs = kept.tensor_split((kept.diff() != 1).nonzero().flatten() + 1)
                return dim, [(int(run[0]), int(run[-1]) + 1) for run in runs]
    return None


def _sees_part_of_the_sequence(found: Found) -> bool:
    """A row-parallel layer adds its bias after it has scattered the sequence."""
    return any(getattr(site.module, "seq_parallel_mode", None) == "split_gather" for site in found.sites)


def _sharing_stages(model: Any, parameter: torch.Tensor) -> Axis | None:
    """The stages that hold a tied weight. The model has a process group for each tie that names any stage."""
    ties = [shared for shared in getattr(model, "shared_params", None) or () if shared]
    for shared, group in zip(ties, getattr(model, "shared_param_process_groups", ()), strict=False):
        if len(shared) > 1 and shared.get(model.stage_manager.stage) is parameter:
            return Axis.of("pipeline", group)
    return None


def _tied_name(engine: Engine[Any], found: Found) -> str:
    """The first name of a weight that stages share. Only for tied embeddings can each stage tell that on its own."""
    prefixes = {module: prefix for prefix, module in reversed(list(walk_modules(engine.model)))}
    owner: Any = next((module for module in engine.model.modules() if hasattr(module, "get_input_embeddings")), None)
    ends = [] if owner is None else [owner.get_input_embeddings(), owner.get_output_embeddings()]
    if not any(site.module in ends and site.attribute == "weight" for site in found.sites):
        raise unsupported(
            engine,
            f"sharing {found.names[0]!r} between stages, where it is not a tied embedding,",
            "Put the layers that share it on one stage, or untie them.",
        )
    return prefixes[ends[0]] + "weight"


def _paths(module: nn.Module, path: tuple[int, ...] = ()) -> Iterator[tuple[nn.Module, tuple[int, ...]]]:
    """Each module's place in the tree. Every stage keeps the whole tree, and only drops the others' parameters."""
    yield module, path
    for position, child in enumerate(Module.modules(module).values()):
        if child is not None:
            yield from _paths(child, (*path, position))
