"""Noticing gradients that pass no hook: those from `autograd.grad` or `torch.func`, put into `.grad` by hand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from gradtap.engines.pytorch.marks import Marks, any_nonzero
from gradtap.engines.pytorch.slots import TorchSlot, grad_reader


class Leftovers:
    """What was in `.grad` at some moment, as when the last step ended or the gradient was cleared."""

    def __init__(self, slots: Sequence[TorchSlot]) -> None:
        self._slots = [slot for slot in slots if slot.shows_assignments]
        self._positions = {slot: at for at, slot in enumerate(self._slots)}
        self._gradients = grad_reader(self._slots)
        self.remember()

    def remember(self) -> None:
        self._seen = Marks(self._gradients())

    def were_assigned(self, slots: Sequence[TorchSlot]) -> bool:
        """Whether the `.grad` of one of these is a new tensor."""
        return any(self._seen.is_another(at, gradient) for at, gradient in self._held(slots))

    def were_replaced(self) -> bool:
        """Whether some `.grad` is a new tensor, or has been written to and is not merely zeroed."""
        written = []
        for at, gradient in self._held(self._slots):
            if self._seen.is_another(at, gradient):
                return True
            if self._seen.is_written(at, gradient):
                written.append(gradient)
        return any_nonzero(written)

    def _held(self, slots: Sequence[TorchSlot]) -> Iterator[tuple[int, torch.Tensor]]:
        for slot in slots:
            at, gradient = self._positions.get(slot), slot.optimized.grad
            if at is not None and gradient is not None and not slot.is_engines_view(gradient):
                yield at, gradient
