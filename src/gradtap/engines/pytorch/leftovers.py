"""Noticing gradients that pass no hook: those from `autograd.grad` or `torch.func`, put into `.grad` by hand."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gradtap.catching import catching
from gradtap.engines.pytorch import dtensor
from gradtap.engines.pytorch.slots import TorchSlot, grad_reader
from gradtap.internals import Tensor


class Leftovers:
    """What was in `.grad` at some moment, as when the last step ended or the gradient was cleared."""

    def __init__(self, slots: Sequence[TorchSlot]) -> None:
        self._slots = [slot for slot in slots if slot.shows_assignments]
        self._positions = {slot: at for at, slot in enumerate(self._slots)}
        self._gradients = grad_reader(self._slots)
        self.remember()

    def remember(self) -> None:
        self._seen = _Marks.of(self._gradients())

    def were_assigned(self, slots: Sequence[TorchSlot]) -> bool:
        """Whether the `.grad` of one of these is a new tensor."""
        return any(self._is_new(at) for slot in slots if (at := self._positions.get(slot)) is not None)

    def were_replaced(self) -> bool:
        """Whether some `.grad` is a new tensor, or has been written to and is not merely zeroed."""
        if self.were_assigned(self._slots):
            return True
        rows = zip(self._slots, self._gradients(), self._seen.writes, strict=True)
        held = ((one, writes) for slot, one, writes in rows if one is not None and not slot.is_engines_view(one))
        return any_nonzero([gradient for gradient, writes in held if write_count(gradient) != writes])

    def _is_new(self, at: int) -> bool:
        if (gradient := self._slots[at].optimized.grad) is None or self._slots[at].is_engines_view(gradient):
            return False
        token, number = _identity(gradient)
        return token is not self._seen.tokens[at] or number != self._seen.numbers[at]


class _Marks(NamedTuple):
    """For each gradient, its `_identity` and its count of writes."""

    tokens: Sequence[object]
    numbers: Sequence[int]
    writes: Sequence[int]

    @classmethod
    def of(cls, gradients: Sequence[Any]) -> _Marks:
        """This runs on every step, so the usual case takes no Python call for each parameter."""
        if set(map(type, gradients)) <= {torch.Tensor}:
            with catching(kind=RuntimeError):  # A sparse tensor has no address, and one from inference no count.
                addresses = list(map(torch.Tensor.data_ptr, gradients))
                return cls(list(map(vars, gradients)), addresses, list(map(Tensor.version, gradients)))
        rows = [(None, 0, 0) if grad is None else (*_identity(grad), write_count(grad)) for grad in gradients]
        return cls(*zip(*rows, strict=True))


def _identity(gradient: torch.Tensor) -> tuple[object, int]:
    """An object and a number that no other tensor has both of, and that keep no memory alive.

    A weak reference to the tensor will not do, since `.to()` cannot swap a tensor that has one. A plain tensor's empty
    dict of attributes is as unique, and far cheaper to get than its storage.
    """
    if type(gradient) is torch.Tensor and not gradient.is_sparse:
        return vars(gradient), gradient.data_ptr()
    return weakref.ref(_plain(gradient).untyped_storage()), id(gradient)


def any_nonzero(tensors: Sequence[torch.Tensor]) -> bool:
    """This waits for each device once."""
    found = [_plain(tensor).any() for tensor in tensors]
    devices = {flag.device for flag in found}
    return any(torch.stack([flag for flag in found if flag.device == device]).any() for device in devices)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return Tensor.sparse_values(tensor)() if tensor.is_sparse else dtensor.local_tensor(tensor)


def write_count(tensor: torch.Tensor) -> int:
    """The number of writes in place, which tensors from inference mode do not keep."""
    return 0 if tensor.is_inference() else Tensor.version(tensor)


def write_counts(gradients: Sequence[torch.Tensor | None]) -> list[int]:
    return [0 if gradient is None else write_count(gradient) for gradient in gradients]
