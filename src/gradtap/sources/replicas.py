"""Whether replicas that nothing has reduced still make one model. The ranks compare hashes, in the agreement."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from gradtap.comm.call import Call
from gradtap.engines.base import Engine, Unreduced
from gradtap.kernels.blocks import moved
from gradtap.kernels.measure import fingerprints_on_device
from gradtap.kernels.positions import key_of
from gradtap.layout.catalog import Slot

T = TypeVar("T")

_BITS = 62
TENSORS, VALUES = 16, 256
"""A sample takes so many values from each of so many tensors."""

# Ranks that scale alike, as by clipping, may still round their factors differently.
_NEAR, _NEAR_IN_16_BITS = 1e-3, 3e-2


def differ(call: Call, tensors: Sequence[torch.Tensor] | None) -> Callable[[], bool]:
    """Returns what tells after the agreement. A rank that passes None has no say."""
    return _unequal(call, None if tensors is None else fingerprints_on_device(tensors))


def lie_apart(call: Call, tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
    """As `differ`, by the norm and the sum of a few of their values, and with room for rounding.

    Each figure is rounded on two grids, half a step apart. Figures that are near each other agree on one of them.
    """
    rounded: Sequence[torch.Tensor | None] = [None] * 4
    if tensors:
        step = _NEAR if min(one.itemsize for one in tensors) > 2 else _NEAR_IN_16_BITS
        values = torch.cat([moved(_first_values(one), tensors[0].device).double() for one in tensors])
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


def step_apart(call: Call, engine: Engine[Slot], unreduced: Unreduced[Slot] | None) -> Callable[[], bool]:
    """Whether each rank steps on its own gradient. Of an optimizer that may reduce, only the weights can show that."""
    gradients = weights = None
    if unreduced and not unreduced.is_only_written:
        gradients = _gradients_of(engine, unreduced.slots)
        weights = weights_of(engine, unreduced.slots) if unreduced.optimizer_may_reduce else None
    is_consumed = call.share([bool(unreduced and not unreduced.optimizer_may_reduce)])
    gradients_differ, weights_differ = differ(call, gradients), differ(call, weights)
    written = spread_over(unreduced.slots) if unreduced and unreduced.is_only_written else ()
    were_written_apart = lie_apart(call, _gradients_of(engine, written) if written else ())
    return lambda: were_written_apart() or (gradients_differ() and (bool(is_consumed.mask) or weights_differ()))


def _gradients_of(engine: Engine[Slot], slots: Sequence[Slot]) -> list[torch.Tensor]:
    return [pieces[0].values for pieces in engine.gradients(slots) if pieces]
