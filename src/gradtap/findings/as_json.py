"""Results as the values that `--json` prints."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping


def jsonable(value: object) -> object:
    """JSON has no word for an infinity or a NaN, so they become null."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return jsonable(vars(value))
    if isinstance(value, Mapping):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
