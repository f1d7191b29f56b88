"""Getting hold of a step's gradient as it was before the script clipped it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.catching import catching
from gradtap.comm.call import Call
from gradtap.record.monitor import Monitor
from gradtap.record.step import Needs, StepRecord
from gradtap.step.keep import Kept
from gradtap.step.tap import Tap

T = TypeVar("T")


@dataclasses.dataclass
class Captured(Generic[T]):
    taken: T
    divisor: float = 1.0
    """What `taken` has to be divided by, to undo a clipping that the script does by hand."""
    is_scaled: bool = False
    """Whether the script has shrunk the gradient in some other way, which may or may not be clipping."""


class Capture(Monitor, Generic[T]):
    """What the script does before it clips, such as dividing by a count of tokens, belongs to the gradient.

    `take` must not communicate. `use` is given its result before the step, and may.
    """

    request, is_patient = "capturing the gradient", True

    def __init__(
        self,
        tap: Tap,
        failed: Callable[[Exception], None],
        take: Callable[[], T],
        use: Callable[[Captured[T]], None],
        is_due: Callable[[], bool] = lambda: True,
    ) -> None:
        self._failed, self._take, self._use, self._is_due = failed, take, use, is_due
        self._taken: T | None = None
        places = (tap.callbacks.settled, self._forget), (tap.callbacks.clipping, self._clipping_begins)
        super().__init__(View(tap, tap.gradients), *places, (tap.callbacks.released, self._forget))

    def needs(self) -> Needs | None:
        return Needs() if self._is_due() else None

    def prepare(self, call: Call) -> None:
        self._taken = self._take() if self._taken is None else self._taken

    def on_step(self, record: StepRecord) -> None:
        assert record.gradient is not None and self._taken is not None
        divisor = record.gradient.clip if record.gradient.is_clipped_by_hand else 1.0
        taken, self._taken = self._taken, None
        self._use(Captured(taken, divisor, record.gradient.is_rescaled))

    def on_failure(self, record: StepRecord, error: Exception) -> None:
        self._failed(error)

    def _clipping_begins(self) -> None:
        with catching():  # The same error will be met at the step.
            self._taken = self._take() if self._taken is None and self._is_due() else self._taken

    def _forget(self) -> None:
        self._taken = None


def copy_of(tap: Tap) -> Kept:
    return Kept(tap.gradients, lambda: tap.catalog.trainable)


def save(tap: Tap, copy: Kept, divisor: float, path: Path) -> None:
    """Collective."""
    for name, pieces in copy.values.items():
        copy.values[name] = [dataclasses.replace(piece, scale=piece.scale * divisor) for piece in pieces]
    Gradients(View(tap, copy)).save(path)
