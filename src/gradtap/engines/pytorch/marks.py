"""Telling later whether gradients are still the same tensors, and have been written to. No memory is kept alive."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from gradtap.catching import catching
from gradtap.engines.pytorch import dtensor
from gradtap.internals import Tensor


class Marks:
    """Of some tensors or None. An `id` would not do, since the next tensor often takes that of a freed one."""

    def __init__(self, gradients: Sequence[Any]) -> None:
        self._tokens, self._numbers, self._writes = _columns(gradients)

    def equals(self, other: Marks) -> bool:
        is_alike = self._numbers == other._numbers and self._writes == other._writes
        return is_alike and all(map(operator.is_, self._tokens, other._tokens))

    def is_another(self, at: int, gradient: torch.Tensor) -> bool:
        token, number = _identity(gradient)
        return token is not self._tokens[at] or number != self._numbers[at]

    def is_written(self, at: int, gradient: torch.Tensor) -> bool:
        return write_count(gradient) != self._writes[at]


class GradientMark:
    """Of one parameter's `.grad`, which can stand for all that a loop treats alike."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter, self._marks = parameter, Marks([parameter.grad])

    def has_changed(self) -> bool:
        return not self._marks.equals(Marks([self._parameter.grad]))


def _columns(gradients: Sequence[Any]) -> tuple[list[Any], list[int], list[int]]:
    """This runs on every step, so the usual case takes no Python call for each parameter."""
    if set(map(type, gradients)) <= {torch.Tensor}:
        with catching(kind=RuntimeError):  # A sparse tensor has no address, and one from inference no count.
            addresses = list(map(torch.Tensor.data_ptr, gradients))
            return list(map(vars, gradients)), addresses, list(map(Tensor.version, gradients))
    rows = [(None, 0) if gradient is None else _identity(gradient) for gradient in gradients]
    return [token for token, _ in rows], [number for _, number in rows], write_counts(gradients)


def _identity(gradient: torch.Tensor) -> tuple[object, int]:
    """An object and a number that no other tensor has both of.

    A weak reference to the tensor will not do, since `.to()` cannot swap a tensor that has one. A plain tensor's empty
    dict of attributes is as unique, and far cheaper to get than its storage.
    """
    if type(gradient) is torch.Tensor and not gradient.is_sparse:
        return vars(gradient), gradient.data_ptr()
    return weakref.ref(_plain(gradient).untyped_storage()), id(gradient)


def write_count(tensor: torch.Tensor) -> int:
    """The number of writes in place, which tensors from inference mode do not keep."""
    return 0 if tensor.is_inference() else Tensor.version(tensor)


def write_counts(gradients: Sequence[torch.Tensor | None]) -> list[int]:
    return [0 if gradient is None else write_count(gradient) for gradient in gradients]


def any_nonzero(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether writes were more than a zeroing. This waits for each device once."""
    found = [_plain(tensor).any() for tensor in tensors]
    devices = {flag.device for flag in found}
    return any(torch.stack([flag for flag in found if flag.device == device]).any() for device in devices)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return Tensor.sparse_values(tensor)() if tensor.is_sparse else dtensor.local_tensor(tensor)
