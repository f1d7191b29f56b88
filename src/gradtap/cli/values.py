"""Types for argparse, which read numbers as people write them."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Mapping

_COUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
# A bare number of bytes is never meant. "80GB" is taken at its word, which errs on the safe side for a GPU.
_BYTES = {
    prefix + suffix: (1024 if suffix == "ib" else 1000) ** power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "ib")
}


def positive_int(text: str) -> int:
    return int(_read(text, {"": 1}, "a whole number of 1 or more", whole=True))


def step(text: str) -> int:
    return int(_read(text, {"": 1}, "the number of a step, from 0", whole=True, zero=True))


def positive(text: str) -> float:
    return _read(text, {"": 1}, "a number above 0")


def non_negative(text: str) -> float:
    return _read(text, {"": 1}, "a number of 0 or more", zero=True)


def count(text: str) -> float:
    return _read(text, _COUNTS, "a count such as 2e9, 2B or 500M")


def nbytes(text: str) -> float:
    return _read(text, _BYTES, "a size with its unit, such as 80GB or 40GiB")


def _read(text: str, units: Mapping[str, float], expected: str, *, whole: bool = False, zero: bool = False) -> float:
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) *([a-z]*)", text.strip().lower().replace("_", ""))
    value = float(match[1]) * units.get(match[2], math.nan) if match else math.nan
    if not math.isfinite(value) or not (value or zero) or (whole and not value.is_integer()):
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")
    return value
