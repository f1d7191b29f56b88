"""Whether replicas still make one model. The ranks compare hashes, in the agreement."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from gradtap.comm.call import Call
from gradtap.engines.base import Engine, Unreduced, where
from gradtap.errors import UnsupportedError
from gradtap.kernels.blocks import moved
from gradtap.kernels.measure import fingerprints_on_device
from gradtap.kernels.positions import key_of
from gradtap.kernels.scales import scales_on
from gradtap.layout.axes import joint_size
from gradtap.layout.catalog import Entry, Slot
from gradtap.layout.pieces import Piece, Pieces, is_reduced

T = TypeVar("T")

_BITS = 62
TENSORS, VALUES = 16, 256
"""A sample takes so many values from each of so many tensors."""

# Ranks that scale alike, as by clipping, may still round their factors differently.
_NEAR, _NEAR_IN_16_BITS = 1e-3, 3e-2

STEPPING_APART = "each rank steps on its own gradient ({where})"
_WRITTEN = (
    "it has been changed since it was reduced, and not alike on all ranks, as by each one's own count of tokens. Use "
    "the same numbers on all."
)


class SteppingApartError(UnsupportedError):
    """All ranks raise it, once they have compared their gradients."""


def require_one_gradient(
    call: Call,
    engine: Engine[Slot],
    in_doubt: Unreduced[Slot] | None,
    entries: Sequence[Entry],
    pieces: Sequence[Pieces],
    is_read: bool,
) -> None:
    """A mean or a replica is the gradient only as long as the ranks do not each step on their own.

    A write through `.data` leaves no trace but in the values, so each read compares a sample of the replicas.
    """
    if not call.ranks.has_peers or engine.heterogeneous:
        return
    doubted = set(in_doubt.slots) if in_doubt else set()
    own = {one.held: some for one, some in zip(entries, pieces, strict=True) if one.slot in doubted} if doubted else {}
    asked = in_doubt and dataclasses.replace(in_doubt, slots=list(own))
    is_apart, place, size = step_apart(call, engine, asked, list(own.values())), where(engine), call.ranks.size
    is_sampled = is_read and not (in_doubt and in_doubt.optimizer_may_reduce) and joint_size(engine.data_axes) == size
    sample = [some[0] for some in spread_over(pieces) if is_sampled and _is_on_all(some, size)]
    were_written_apart = _lie_apart(call, sample)

    def judge() -> None:
        cause = (in_doubt.cause if in_doubt else "see the other ranks.") if is_apart() else ""
        if cause := cause or _WRITTEN * were_written_apart():
            raise SteppingApartError(f"{STEPPING_APART.format(where=place)}, so there is no one gradient: {cause}")

    call.once_agreed(judge)


def step_apart(
    call: Call, engine: Engine[Slot], unreduced: Unreduced[Slot] | None, pieces: Sequence[Pieces]
) -> Callable[[], bool]:
    """Whether each rank steps on its own `pieces`. Of an optimizer that may reduce, only the weights can show that."""
    gradients = [some[0].values for some in pieces if some] if unreduced else None
    weights = weights_of(engine, unreduced.slots) if unreduced and unreduced.optimizer_may_reduce else None
    is_consumed = call.share([bool(unreduced and not unreduced.optimizer_may_reduce)])
    gradients_differ, weights_differ = differ(call, gradients), differ(call, weights)
    return lambda: gradients_differ() and (bool(is_consumed.mask) or weights_differ())


def _is_on_all(pieces: Pieces, ranks: int) -> bool:
    return bool(pieces) and is_reduced(pieces) and pieces[0].placement.replicas == ranks


def differ(call: Call, tensors: Sequence[torch.Tensor] | None) -> Callable[[], bool]:
    """Returns what tells after the agreement. A rank that passes None has no say."""
    return _unequal(call, None if tensors is None else fingerprints_on_device(tensors))


def _lie_apart(call: Call, pieces: Sequence[Piece]) -> Callable[[], bool]:
    """As `differ`, by the norm and the sum of a few of their values, and with room for rounding.

    Each figure is rounded on two grids, half a step apart. Figures that are near each other agree on one of them.
    """
    rounded: Sequence[torch.Tensor | None] = [None] * 4
    if tensors := [_first_values(piece.values) for piece in pieces]:
        step, device = _NEAR if min(one.itemsize for one in tensors) > 2 else _NEAR_IN_16_BITS, tensors[0].device
        parts, scales = [moved(one, device).double() for one in tensors], [piece.scale for piece in pieces]
        if any(scale != 1 for scale in scales):  # Each rank may have unscaled the share that it steps.
            parts = list(map(torch.div, parts, scales_on(device, scales)))
        values = torch.cat(parts)
        figures = torch.stack([(norm := values.norm()).log(), values.sum() / norm]).nan_to_num(0, 0, 0) / step
        rounded = torch.cat([figures.floor(), figures.round()]).long().unbind()
    norm_below, sum_below, norm_nearest, sum_nearest = (_unequal(call, one) for one in rounded)
    return lambda: (norm_below() and norm_nearest()) or (sum_below() and sum_nearest())


def spread_over(items: Sequence[T]) -> list[T]:
    """A few, evenly from the first to the last."""
    count = min(len(items), TENSORS)
    return [items[at * (len(items) - 1) // max(count - 1, 1)] for at in range(count)]


def _first_values(tensor: torch.Tensor) -> torch.Tensor:
    while tensor.dim() > 1 and not tensor.is_contiguous():
        tensor = tensor[0]
    return tensor.reshape(-1)[:VALUES]


def _unequal(call: Call, integers: torch.Tensor | None) -> Callable[[], bool]:
    def digits() -> list[bool]:
        assert integers is not None
        digest = key_of(integers.tolist())
        ones = [bool(digest >> place & 1) for place in range(_BITS)]
        return ones + [not one for one in ones]

    flags = call.share([False]) if integers is None else call.share_later(digits)
    return lambda: bool(flags.mask >> _BITS & flags.mask)


def weights_of(engine: Engine[Slot], slots: Sequence[Slot]) -> list[torch.Tensor]:
    return [piece.values for piece in engine.weights(slots) if not piece.values.is_meta]
