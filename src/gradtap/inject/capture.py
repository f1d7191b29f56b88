"""Getting hold of a step's gradient as it was before the script clipped it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.monitor.meter import Meter
from gradtap.step.callbacks import Handle
from gradtap.step.keep import Kept
from gradtap.step.tap import Tap

T = TypeVar("T")

_DIGITS = (*range(1, 11), 1.5, 2.5)


@dataclasses.dataclass
class Captured(Generic[T]):
    taken: T
    divisor: float = 1.0
    """What `taken` has to be divided by, to undo a clipping that the script does by hand."""
    is_scaled: bool = False
    """Whether the script has shrunk the gradient in some other way, which may or may not be clipping."""


class Capture(Generic[T]):
    """What the script does before it clips, such as dividing by a count of tokens, belongs to the gradient.

    `take` must not communicate. `use` is given its result in `before_step`, and may.
    """

    def __init__(self, tap: Tap, take: Callable[[], T], use: Callable[[Captured[T]], None]) -> None:
        self._tap, self._take, self._use = tap, take, use
        self._view = View(tap, tap.gradients)
        self._meter = Meter(self._view, histograms=False)
        self._taken: T | None = None
        self.handle = Handle(
            (tap.callbacks.settled, self._backward_ended),
            (tap.callbacks.clipping, self._clipping_begins),
            (tap.callbacks.announced, self._meter.step_announced),
            (tap.callbacks.before_step, self._before_step),
        )
        tap.observe_clipping()

    def _clipping_begins(self) -> None:
        if self._taken is None:
            with contextlib.suppress(Exception):  # The same fault will be met at the step.
                self._taken = self._take()

    def _backward_ended(self) -> None:
        self._taken = None
        self._meter.backward_ended()

    def _before_step(self) -> None:
        if not self._tap.is_bound:
            return
        taken, self._taken = self._taken, None
        try:
            with self._view.call("capturing the gradient") as call:
                finish, was_clipped = self._meter.prepare(call, after_hooks=False), call.share([taken is not None])
                taken = self._take() if taken is None else taken
            reading = finish()
        finally:
            self._meter.step_passed()
        if was_clipped.resolve()[0] or not reading.clip < 1:
            self._use(Captured(taken))
        elif _is_a_limit(reading.clip * reading.norm):
            self._use(Captured(taken, reading.clip))
        else:
            self._use(Captured(taken, is_scaled=True))


def _is_a_limit(norm: float) -> bool:
    """Clipping leaves the gradient with a norm that a person has chosen, such as 1, 5 or 0.25."""
    if not 0 < norm < math.inf:
        return False
    return any(math.isclose(norm, digits * 10 ** math.floor(math.log10(norm)), rel_tol=1e-4) for digits in _DIGITS)


def copy_of(tap: Tap) -> Kept:
    return Kept(tap.gradients, lambda: tap.catalog.trainable)


def save(tap: Tap, copy: Kept, divisor: float, path: Path) -> None:
    """Collective."""
    for name, pieces in copy.values.items():
        copy.values[name] = [dataclasses.replace(piece, scale=piece.scale * divisor) for piece in pieces]
    Gradients(View(tap, copy)).save(path)
