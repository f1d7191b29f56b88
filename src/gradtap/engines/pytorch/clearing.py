"""Noticing that the script has thrown a gradient away without a step. No hook tells of that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradtap.engines.backward import Backward
from gradtap.engines.hooks import Hooks
from gradtap.engines.pytorch.marks import GradientMark, any_nonzero
from gradtap.engines.pytorch.slots import TorchSlot

_MOST_EDITS = 4
"""A script that edits between its backwards must not wait for the device each time."""

_TORCHS = torch.optim.Optimizer.zero_grad, torch.nn.Module.zero_grad


class Clearing:
    """`zero_grad(set_to_none=False)` writes to all gradients, so one tells when to look at the values."""

    def __init__(self, slots: Sequence[TorchSlot], backward: Backward[TorchSlot], optimizers: Sequence[Any]) -> None:
        self._slots, self._backward, self._optimizers = slots, backward, optimizers
        self._zeroed: set[int] = set()
        """Under FSDP1: the ids of the optimizers and modules whose `zero_grad` has been called since the mark."""
        self._roots: set[int] = set()
        self._exposed = [slot for slot in reversed(slots) if slot.shows_assignments]
        self._mark: GradientMark | None = None
        """Of one gradient. DDP may move it to another bucket, whose count of writes is another."""
        self._edits = 0
        """How many writes have turned out not to be a zeroing."""

    def install(self, hooks: Hooks, roots: Sequence[torch.nn.Module], is_reduced: Callable[[], bool]) -> None:
        """FSDP1 hides such a write, so there it is the call that tells. That does not reach what is unreduced."""

        def note(owner: object) -> None:
            if is_reduced() and (id(owner) not in self._roots or shows_all()):
                self._zeroed.add(id(owner))

        def shows_all() -> bool:
            """After a forward, a module may show views in the place of its parameters."""
            shown = {id(parameter) for root in roots for parameter in root.parameters()}
            return all(id(slot.optimized) in shown for slot in self._slots)

        self._roots = set(map(id, roots))
        for owner in () if self._exposed else (*self._optimizers, *roots):
            if type(owner).zero_grad in _TORCHS:  # One of its own may keep the gradient.
                hooks.after(owner, "zero_grad", functools.partial(note, owner))

    def mark(self) -> None:
        """After a backward, or an edit of gradtap's."""
        held = (slot for slot in self._exposed if slot.optimized.grad is not None)
        slot = next(held, None)
        slot = slot if slot is None or slot.group else next((other for other in held if other.group), slot)
        self._mark = GradientMark(slot.optimized) if slot else None
        self._zeroed.clear()

    def is_gone(self) -> bool:
        """Empty pieces are no evidence either way. A rank that has only those leaves the judgement to the others."""
        arrived = self._backward.arrivals  # Some may have been frozen since.
        slots = (slot for slot in self._slots if slot.parameter.requires_grad or slot in arrived)
        if any(piece.tensor.numel() for slot in slots for piece in slot.gradient(1.0)):
            return False
        return any(slot.placement.numel for slot in arrived)

    def starts_afresh(self, *, is_suspected: bool) -> bool:
        """Whether a backward that is about to accumulate finds nothing of the earlier ones, or only zeros."""
        arrived = self._cleared_by_loop()
        if not arrived or self._backward.is_adding_in_place:
            return False
        by_optimizers = arrived[0].group and self._zeroed.issuperset(map(id, self._optimizers))
        if by_optimizers or (self._zeroed and self._zeroed >= self._roots):
            self._zeroed.clear()
            return True
        is_written = self._edits < _MOST_EDITS and self._mark is not None and self._mark.has_changed()
        may_be_zeroed = is_written or is_suspected
        if not any(slot.holds_gradient() for slot in arrived) or (may_be_zeroed and _are_zeroed(arrived)):
            return True
        self._edits += is_written
        return False

    def _cleared_by_loop(self) -> list[TorchSlot]:
        """Of those that backward has reached. An optimizer's `zero_grad` leaves the other parameters alone.

        Under a zero-bubble schedule, no arrival tells which those are.
        """
        arrived = list(self._backward.arrivals) or [slot for slot in self._slots if slot.parameter.requires_grad]
        return [slot for slot in arrived if slot.group] or arrived


def _are_zeroed(slots: Sequence[TorchSlot]) -> bool:
    """To find out, the host waits for the device."""
    gradients = [slot.optimized.grad for slot in slots if slot.placement.numel]
    found = [gradient for gradient in gradients if gradient is not None]
    return bool(found) and not any_nonzero(found)
