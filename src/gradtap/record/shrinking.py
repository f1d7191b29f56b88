"""Whether a script that shrinks its gradient with no known clip function has clipped it, or divided it.

Clipping leaves a norm that a person has chosen. In 16 bits one norm in nine looks like that by chance, and a steady
run may stay on it for long. A wrong guess of clipping would log the undivided norm, so a doubt counts against it.
"""

from __future__ import annotations

import enum
import math

_ROUND_DIGITS = (*range(1, 11), 1.5, 2.5)

_WHOLE = 3e-4
"""How well a sample in 16 bits gives a factor."""

_LIKE_TOKENS = 1 / 16
"""A smaller factor at every step is more often a count of tokens, or a loss scale, than clipping."""


class Shrunk(enum.Enum):
    DIVIDED = enum.auto()
    CLIPPED = enum.auto()
    PERHAPS_BOTH = enum.auto()


class Shrinking:
    """It is given the same figures on all ranks."""

    def __init__(self) -> None:
        self._last_norm = self._last_factor = math.nan
        self._divisions = 0
        """How many more steps have shown a division than have spoken against one."""
        self._highest = 0.0
        """Of the norms that those have left. No limit lies below it."""
        self._has_been_mild = False

    def left_alone(self) -> None:
        self._divisions, self._has_been_mild = max(self._divisions - 1, 0), True

    def judge(self, norm: float, factor: float, *, is_coarse: bool, is_written_twice: bool) -> Shrunk:
        """`norm` is what is left after `factor`."""
        if not math.isfinite(norm):
            return Shrunk.DIVIDED
        is_repeated = is_same(norm, self._last_norm, is_coarse)
        is_count = is_coarse and math.isclose(1, factor * round(1 / factor), rel_tol=_WHOLE)
        is_fixed_count = is_count and math.isclose(factor, self._last_factor, rel_tol=_WHOLE)
        self._last_norm, self._last_factor = norm, factor
        self._highest = max(self._highest if self._divisions else 0.0, norm)
        self._has_been_mild |= factor > _LIKE_TOKENS
        if is_fixed_count or not is_round(norm, is_coarse):
            self._divisions += 1
            return Shrunk.DIVIDED
        if self._divisions and is_repeated and factor > _LIKE_TOKENS:
            self._divisions -= 1
        if self._divisions or (is_coarse and not self._has_been_mild):
            may_be_limit = is_same(norm, self._highest, is_coarse) and (is_repeated or not is_coarse)
            return Shrunk.PERHAPS_BOTH if may_be_limit else Shrunk.DIVIDED
        if is_count and not is_repeated:
            return Shrunk.DIVIDED
        return Shrunk.PERHAPS_BOTH if is_written_twice else Shrunk.CLIPPED


def is_round(norm: float, is_coarse: bool) -> bool:
    """Such as 1, 5 or 0.25."""
    if not 0 < norm < math.inf:
        return False
    digits = norm / 10 ** math.floor(math.log10(norm))
    return any(is_same(digits, chosen, is_coarse) for chosen in _ROUND_DIGITS)


def is_same(norm: float, other: float, is_coarse: bool) -> bool:
    return math.isclose(norm, other, rel_tol=1.2e-2 if is_coarse else 1e-4)
