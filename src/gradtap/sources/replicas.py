"""Whether replicas that nothing has reduced still make one model. The ranks compare hashes, in the agreement."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from gradtap.comm.call import Call
from gradtap.engines.base import Engine, Unreduced
from gradtap.kernels.measure import fingerprints_on_device
from gradtap.layout.catalog import Slot

_BITS = 62


def differ(call: Call, tensors: Sequence[torch.Tensor] | None) -> Callable[[], bool]:
    """Returns what tells after the agreement. A rank that passes None has no say."""
    if tensors is None:
        flags = call.share([False])
    else:
        hashes = fingerprints_on_device(tensors)

        def digits() -> list[bool]:
            digest = hash(tuple(hashes.tolist()))
            ones = [bool(digest >> place & 1) for place in range(_BITS)]
            return ones + [not one for one in ones]

        flags = call.share_later(digits)
    return lambda: bool(flags.mask >> _BITS & flags.mask)


def weights_of(engine: Engine[Slot], slots: Sequence[Slot]) -> list[torch.Tensor]:
    return [piece.values for piece in engine.weights(slots) if not piece.values.is_meta]


def step_apart(call: Call, engine: Engine[Slot], unreduced: Unreduced[Slot] | None) -> Callable[[], bool]:
    """Whether each rank steps on its own gradient. Of an optimizer that may reduce, only the weights can show that."""
    gradients = weights = None
    if unreduced:
        gradients = [pieces[0].values for pieces in engine.gradients(unreduced.slots) if pieces]
        weights = weights_of(engine, unreduced.slots) if unreduced.optimizer_may_reduce else None
    is_consumed = call.share([bool(unreduced and not unreduced.optimizer_may_reduce)])
    gradients_differ, weights_differ = differ(call, gradients), differ(call, weights)
    return lambda: gradients_differ() and (bool(is_consumed.mask) or weights_differ())
