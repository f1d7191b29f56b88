"""`ZeroRedundancyOptimizer`: every rank has each weight, and one of them steps it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradtap.engines.pytorch.slots import TorchSlot
from gradtap.internals import Redundancy
from gradtap.layout.axes import Axis
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement


def narrowed_to_owners(optimizers: Sequence[Any], slots: Sequence[TorchSlot], weights: list[Piece]) -> list[Piece]:
    """The weights, but empty on the ranks that leave their step to another."""
    for optimizer in optimizers:
        if not Redundancy.owners.is_on(type(optimizer)):
            continue
        axis, owners = Axis.of("data", optimizer.process_group), Redundancy.owners(optimizer)
        for at, (slot, weight) in enumerate(zip(slots, weights, strict=True)):
            placement, size = weight.placement, weight.placement.numel
            is_whole = placement.replicated_over == (axis,) and not placement.split_over
            if slot.optimized in owners and is_whole and weight.values.is_contiguous():
                alone = Placement(placement.shape).sharded(axis, chunk=size, offset=owners[slot.optimized] * size)
                weights[at] = Piece(weight.values if alone.numel else weight.values.new_empty(0), alone)
    return weights
