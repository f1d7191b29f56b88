"""Figures as values that strict JSON has."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def plain(value: T) -> T:
    """A copy with lists for tuples. What is not finite becomes "NaN", "Infinity" or "-Infinity", as in the log."""
    copy: Any = value
    if isinstance(value, Mapping):
        copy = {str(key): plain(item) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        copy = list(map(plain, value))
    elif isinstance(value, float) and not math.isfinite(value):
        copy = json.dumps(value)
    return copy  # type: ignore[no-any-return]
