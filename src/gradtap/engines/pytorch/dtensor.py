"""A DTensor's placements, in gradtap's terms."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from gradtap.engines.pytorch.meshes import axes_of, axes_outside
from gradtap.errors import UnsupportedError
from gradtap.internals import DTensor
from gradtap.layout.axes import Axis
from gradtap.layout.names import derives_from
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement, chunk_span, fused_spans

_LOCAL = DTensor.local.text
_USUAL_PLACEMENTS = "Redistribute it to Shard, Replicate, or Partial with sum or avg."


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
    return hasattr(tensor, _LOCAL)


def local_tensor(tensor: Any) -> torch.Tensor:
    """The plain tensor inside a DTensor, or a plain tensor itself."""
    local: Any = getattr(tensor, _LOCAL, tensor)
    if type(local) is not torch.Tensor and derives_from(local, "AsyncCollectiveTensor"):
        local = local.wait()
    plain: torch.Tensor = local.detach() if local.requires_grad else local
    return plain


def layout(tensor: Any, spans: Sequence[Any], flat_dim: int | None = None, without: Collection[str] = ()) -> Layout:
    """`spans` are the model's largest meshes. `layout_on` has the other arguments."""
    mesh, splits = tensor.device_mesh, tensor.placements
    placement, divisor = layout_on(mesh, splits, tensor.shape, flat_dim, without)
    if placement.numel != DTensor.local(tensor).numel():
        mend = "Cut it as distribute_tensor does, into equal chunks of which only the last may be short."
        raise refusal(f"the placements {splits} on a tensor of shape {placement.shape}", mend)
    return Layout(placement.replicated(*axes_outside(mesh, spans)), divisor)


def layout_on(
    mesh: Any, splits: Sequence[Any], shape: Sequence[int], flat_dim: int | None = None, without: Collection[str] = ()
) -> Layout:
    """`flat_dim` is the mesh dimension that FSDP shards over.

    The mesh dimensions named in `without` are left to the caller. They must not split the tensor.
    """
    if mesh.get_coordinate() is None:
        mend = "Delete the other ranks' modules from this rank's model, and attach to a list of its chunks."
        raise refusal("a parameter whose mesh does not include this rank", mend)
    placement, divisor, axes = Placement(tuple(shape)), 1, axes_of(mesh)
    # A strided shard stands for one that was applied after the shards to its right. FSDP's is the last of all.
    strided = [at for at, split in enumerate(splits) if hasattr(split, "split_factor")]
    order = [at for at in range(len(splits)) if at not in strided] + strided[::-1]
    if flat_dim is not None and any(splits[at].dim == getattr(splits[flat_dim], "dim", None) for at in strided):
        order.sort(key=lambda at: at == flat_dim)
    cuts = [at for at in order if hasattr(splits[at], "dim")]
    for at in order:
        split, axis = splits[at], axes[at]
        if axis.name in without:
            continue
        if at in cuts:
            earlier = [other for other in cuts[: cuts.index(at)] if other > at and splits[other].dim == split.dim]
            sections = max(getattr(split, "split_factor", 1) // math.prod(axes[other].size for other in earlier), 1)
            placement = _cut(placement, split.dim, axis, sections, as_flat=at == flat_dim == cuts[-1])
        elif split.is_replicate():
            placement = placement.replicated(axis)
        elif type(split).__name__ == "Partial" and split.reduce_op in ("sum", "avg"):
            placement = placement.summed(axis)
            divisor *= axis.size if split.reduce_op == "avg" else 1
        else:
            raise refusal(f"the placement {split!r}", _USUAL_PLACEMENTS)
    return Layout(placement, divisor)


def refusal(setting: str, mend: str) -> UnsupportedError:
    return UnsupportedError(f"DTensor (version {torch.__version__}): {setting} is not supported. {mend}")


def _cut(placement: Placement, dim: int, axis: Axis, sections: int, *, as_flat: bool) -> Placement:
    """This rank's part of each of several equal sections along `dim`."""
    dim %= len(placement.shape)
    size = placement.region[dim]
    if as_flat and dim == 0 and sections == 1:
        return placement.sharded(axis, chunk=-(-size // axis.size) * math.prod(placement.region[1:]))
    sizes = [stop - start for start, stop in (chunk_span(size, sections, section) for section in range(sections))]
    return placement.sliced(dim, fused_spans(sizes, axis.size, axis.index), axis)
