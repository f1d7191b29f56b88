"""Where the samples lie in what a module is given or returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """It runs for each operation, where torch's own flattening would take longer than most of them."""
    found: list[torch.Tensor] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
        elif issubclass(type(value), dict | Mapping):  # The `__class__` of one of c10d's work objects is None.
            found += tensors_in(value.values())
    return found


def batch_size_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """The length of a model's first input, or 0."""
    return next((len(tensor) for tensor in tensors_in([kwargs.get("input_ids"), args, kwargs]) if tensor.dim()), 0)


def takes_time_first(module: torch.nn.Module) -> bool:
    return vars(module).get("batch_first") is False


def is_time_first(inputs: Sequence[torch.Tensor], batch_size: int) -> bool:
    """Given the inputs of such a module: whether what was taken for the model's samples is the module's sequence."""
    return bool(inputs) and inputs[0].dim() == 3 and inputs[0].shape[0] == batch_size != inputs[0].shape[1]


def sample_dim(shape: Sequence[int], batch_size: int) -> int | None:
    """The first, which may have been flattened with the next; or the second, where time comes first."""
    if batch_size and len(shape) > 2 and shape[0] != batch_size == shape[1]:
        return 1
    return 0 if batch_size and shape and shape[0] and shape[0] % batch_size == 0 else None
