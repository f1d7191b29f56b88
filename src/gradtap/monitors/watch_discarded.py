"""Gradients that no step takes: the script throws them away, or dies of them. The ranks do not meet over those."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable

from gradtap import waiting
from gradtap.catching import catching
from gradtap.engines.events import Phase
from gradtap.errors import GradtapError
from gradtap.record.queue import Action
from gradtap.record.sample import Sample
from gradtap.step.tap import Tap


class Discarded:
    def __init__(
        self,
        tap: Tap,
        last_sample: Callable[[], Sample | None],
        later: Callable[[Action], None],
        tell: Callable[[int], None],
    ) -> None:
        """`tell` is given the step that was due, if the first rank has seen that it is not finite."""
        self._tap, self._last_sample, self._later, self._tell = tap, last_sample, later, tell
        self._earlier_error, self._looked_at = _uncaught_error(), -1

    def look(self) -> None:
        """At the gradient that has just been lost."""
        if self._tap.binding.ranks.rank == 0:
            with catching():
                with waiting.forbidden():
                    step, is_nonfinite = self._tap.step, self._launch()
                self._later(lambda: self._tell(step) if is_nonfinite() else None)

    def at_exit(self) -> str:
        """It may be called twice. Returns the class of the exception that is ending the process, if any."""
        tap, error = self._tap, _uncaught_error()
        if tap.is_bound and tap.lifecycle.phase is Phase.GRADIENT and tap.lifecycle.transitions != self._looked_at:
            self._looked_at = tap.lifecycle.transitions
            self.look()
        return type(error).__name__ if error and error is not self._earlier_error else ""

    def _launch(self) -> Callable[[], bool]:
        engine, sample = self._tap.engine, None
        with catching(kind=GradtapError):  # Under a scaler that is not known, it may well be an overflow.
            engine.require_readable()
            sample = self._last_sample()
        losses = engine.backward.losses
        values, scale = [loss for loss in (losses.values if losses else ()) if loss is not None], engine.loss_scale()

        def is_nonfinite() -> bool:
            total = sum(map(float, values)) + (float(sample.values().sum()) if sample else 0.0)
            return not math.isfinite(total) and float(scale) == 1

        return is_nonfinite


def _uncaught_error() -> Exception | None:
    """A prompt goes on after one, and Ctrl-C is no failure."""
    error = getattr(sys, "last_value", None)
    return error if isinstance(error, Exception) and not hasattr(sys, "ps1") else None
