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
        self._last = math.nan
        self._highest = 0.0
        """Of the norms since one that was certainly divided. A step that is left alone ends that."""
        self._has_been_mild = False

    def left_alone(self) -> None:
        self._highest, self._has_been_mild = 0.0, True

    def judge(self, norm: float, factor: float, *, is_coarse: bool, is_written_twice: bool) -> Shrunk:
        """`norm` is what is left after `factor`."""
        if not math.isfinite(norm):
            return Shrunk.DIVIDED
        is_repeated, self._last = is_same(norm, self._last, is_coarse), norm
        self._has_been_mild |= factor > _LIKE_TOKENS
        if self._highest or not is_round(norm, is_coarse):
            self._highest = max(self._highest, norm)
            is_limit = is_round(norm, is_coarse) and is_same(norm, self._highest, is_coarse)
            return Shrunk.PERHAPS_BOTH if is_limit and (is_repeated or not is_coarse) else Shrunk.DIVIDED
        if is_coarse and not self._has_been_mild:
            return Shrunk.PERHAPS_BOTH if is_repeated else Shrunk.DIVIDED
        if is_coarse and not is_repeated and math.isclose(1, factor * round(1 / factor), rel_tol=_WHOLE):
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
