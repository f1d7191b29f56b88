"""Noticing that the script has written to the gradient between two backwards, without waiting for the device."""

from __future__ import annotations

from collections.abc import Sequence

from gradtap.engines.pytorch.leftovers import write_counts
from gradtap.engines.pytorch.slots import TorchSlot

_MOST_EDITS = 4
"""A script that edits between its backwards must not wait for the device each time."""


class Writes:
    """`zero_grad(set_to_none=False)` writes to all gradients, so one tells when it is worth looking at the values."""

    def __init__(self, slots: Sequence[TorchSlot]) -> None:
        self._slots = [slot for slot in reversed(slots) if slot.shows_assignments]
        self._mark: tuple[TorchSlot, int] | None = None
        self.edits = 0
        """How many writes have turned out not to be a zeroing."""

    def mark(self) -> None:
        """After a backward, or an edit of gradtap's."""
        slot = next((slot for slot in self._slots if slot.optimized.grad is not None), None)
        self._mark = (slot, _count(slot)) if slot else None

    def may_have_zeroed(self) -> bool:
        return self.edits < _MOST_EDITS and self._mark is not None and _count(self._mark[0]) != self._mark[1]


def _count(slot: TorchSlot) -> int:
    return write_counts([slot.optimized.grad])[0]
