"""Noticing gradients that pass no hook: those from `autograd.grad` or `torch.func`, put into `.grad` by hand."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

from gradtap.engines.pytorch import dtensor
from gradtap.engines.pytorch.slots import TorchSlot


class Leftovers:
    """What was in `.grad` when the last step ended, or the gradient was cleared."""

    def __init__(self, slots: Sequence[TorchSlot]) -> None:
        self._slots = [slot for slot in slots if slot.shows_assignments]
        self.remember()

    def remember(self) -> None:
        gradients = [slot.optimized.grad for slot in self._slots]
        self._seen = [
            None if grad is None else (id(grad), weakref.ref(_storage(grad)), write_count(grad)) for grad in gradients
        ]

    def were_replaced(self) -> bool:
        """Whether some `.grad` is a new tensor, or has been written to and is not merely zeroed."""
        written = []
        for slot, seen in zip(self._slots, self._seen, strict=True):
            if (gradient := slot.optimized.grad) is None or slot.is_engines_view(gradient):
                continue
            # The weak reference is to the storage, since `.to()` cannot swap a tensor that has one.
            if seen is None or seen[0] != id(gradient) or seen[1]() is not _storage(gradient):
                return True
            if write_count(gradient) != seen[2]:
                written.append(gradient)
        return any_nonzero(written)


def any_nonzero(tensors: Sequence[torch.Tensor]) -> bool:
    """This waits for each device once."""
    found = [_plain(tensor).any() for tensor in tensors]
    devices = {flag.device for flag in found}
    return any(torch.stack([flag for flag in found if flag.device == device]).any() for device in devices)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values() if tensor.is_sparse else dtensor.local_tensor(tensor)


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    return _plain(tensor).untyped_storage()


def write_count(tensor: torch.Tensor) -> int:
    """The number of writes in place, which tensors from inference mode do not keep."""
    return 0 if tensor.is_inference() else tensor._version
