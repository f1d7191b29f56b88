"""Figures as values that strict JSON has."""

from __future__ import annotations

import dataclasses
import json
import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def plain(value: T) -> T:
    """A copy with lists for tuples and tensors, and dicts for dataclasses.

    What is not finite becomes "NaN", "Infinity" or "-Infinity", as in the log.
    """
    copy: Any = value
    if isinstance(value, Mapping):
        copy = {str(key): plain(item) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        copy = list(map(plain, value))
    elif isinstance(value, float) and not math.isfinite(value):
        copy = json.dumps(value)
    elif isinstance(value, torch.Tensor):
        copy = plain(value.tolist())
    elif dataclasses.is_dataclass(value):
        copy = {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return copy  # type: ignore[no-any-return]


class Table(dict[str, T]):
    """A dict by name, whose values JSON does not know."""

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dumps`."""
        return plain(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # By default, torch.load refuses a checkpoint that names any class of gradtap's.
        return OrderedDict, (), None, None, iter(self.items())
