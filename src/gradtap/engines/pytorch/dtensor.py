"""A DTensor's placements, in gradtap's terms."""

from __future__ import annotations

import contextlib
import math
import weakref
from typing import Any, NamedTuple

import torch

from gradtap.errors import UnsupportedError
from gradtap.layout.axes import Axis
from gradtap.layout.names import derives_from
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement, chunk_span, fused_spans

_axes: weakref.WeakKeyDictionary[Any, tuple[Axis, ...]] = weakref.WeakKeyDictionary()


class Layout(NamedTuple):
    placement: Placement
    divisor: float = 1
    """What the sum of the addends is still to be divided by."""

    def piece(self, tensor: Any, scale: float) -> Piece:
        local = local_tensor(tensor)
        if not self.placement.flat and local.shape != self.placement.region:
            local = local.view(self.placement.region)  # An empty shard may have lost its other dimensions.
        return Piece(local, self.placement, scale * self.divisor)


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "_local_tensor")


def local_tensor(tensor: Any) -> torch.Tensor:
    """The plain tensor inside a DTensor, or a plain tensor itself."""
    local: Any = getattr(tensor, "_local_tensor", tensor)
    if type(local) is not torch.Tensor and derives_from(local, "AsyncCollectiveTensor"):
        local = local.wait()
    plain: torch.Tensor = local.detach() if local.requires_grad else local
    return plain


def layout(tensor: Any, span: Any, flat_dim: int | None = None) -> Layout:
    """`flat_dim` is the mesh dimension that FSDP shards over. `span` is the model's largest mesh."""
    mesh, splits = tensor.device_mesh, tensor.placements
    if mesh.get_coordinate() is None:
        raise refusal("a parameter whose mesh does not include this rank")
    placement, divisor, axes = Placement(tuple(tensor.shape)), 1, axes_of(mesh)
    # A strided shard stands for one that was applied after the shards to its right.
    strided = [at for at, split in enumerate(splits) if hasattr(split, "split_factor")]
    order = [at for at in range(len(splits)) if at not in strided] + strided[::-1]
    cuts = [at for at in order if hasattr(splits[at], "dim")]
    for at in order:
        split, axis = splits[at], axes[at]
        if at in cuts:
            placement = _cut(placement, mesh, splits, at, as_flat=at == flat_dim == cuts[-1] and split.dim == 0)
        elif split.is_replicate():
            placement = placement.replicated(axis)
        elif type(split).__name__ == "Partial" and split.reduce_op in ("sum", "avg"):
            placement = placement.summed(axis)
            divisor *= axis.size if split.reduce_op == "avg" else 1
        else:
            raise refusal(f"the placement {split!r}")
    if placement.numel != tensor._local_tensor.numel():
        raise refusal(f"the placements {splits} on a tensor of shape {placement.shape}")
    return Layout(replicated_over(placement, mesh, span), divisor)


def replicated_over(placement: Placement, mesh: Any, span: Any) -> Placement:
    """Note the replicas along those dimensions of `span` that `mesh` does not extend in."""
    if mesh is not None and mesh.size() >= span.size():
        return placement
    members = set() if mesh is None else set(mesh.mesh.flatten().tolist())
    return placement.replicated(*(axis for axis in axes_of(span) if len(members.intersection(axis.ranks)) <= 1))


def axes_of(mesh: Any) -> tuple[Axis, ...]:
    """This rank's line of ranks along each dimension of a device mesh."""
    if mesh not in _axes:
        ranks, at = mesh.mesh, mesh.get_coordinate()
        names = mesh.mesh_dim_names or [f"mesh dimension {dim}" for dim in range(len(at))]
        with contextlib.suppress(AssertionError, AttributeError, IndexError, RuntimeError):  # It may have no groups.
            for dim, name in enumerate(names):
                Axis.of(name, mesh.get_group(dim))
        lines = [ranks[(*at[:dim], slice(None), *at[dim + 1 :])].tolist() for dim in range(len(at))]
        _axes[mesh] = tuple(Axis(name, tuple(line), index) for name, line, index in zip(names, lines, at, strict=True))
    return _axes[mesh]


def refusal(setting: str) -> UnsupportedError:
    return UnsupportedError(f"DTensor (version {torch.__version__}): {setting} is not supported.")


def _cut(placement: Placement, mesh: Any, splits: Any, at: int, *, as_flat: bool) -> Placement:
    split, axis = splits[at], axes_of(mesh)[at]
    dim = split.dim % len(placement.shape)
    size = placement.region[dim]
    later = [mesh.size(other) for other in range(at + 1, len(splits)) if getattr(splits[other], "dim", None) == dim]
    count = max(getattr(split, "split_factor", 1) // math.prod(later), 1)
    if as_flat and count == 1:
        return placement.sharded(axis, chunk=-(-size // axis.size) * math.prod(placement.region[1:]))
    sections = [stop - start for start, stop in (chunk_span(size, count, section) for section in range(count))]
    return placement.sliced(dim, fused_spans(sections, axis.size, axis.index), axis)
