"""Gradients that no step takes: the script throws them away, or dies of them. The ranks do not meet over those."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable

import torch

from gradtap import waiting
from gradtap.catching import catching
from gradtap.engines.events import Phase
from gradtap.kernels.blocks import HOST
from gradtap.record.queue import Action
from gradtap.record.sample import Sample
from gradtap.step.tap import Tap


class Discarded:
    _made = 0
    """How many there have been in this process."""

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
        Discarded._made += 1
        self.note_step()

    def note_step(self) -> None:
        """A training that has not stepped since another began is over, and a later error is not its own."""
        self._made_by_then = Discarded._made

    def look(self) -> None:
        """At the gradient that has just been lost."""
        if self._tap.binding.ranks.rank == 0:
            with catching():
                losses = self._tap.engine.backward.losses
                values = [loss for loss in (losses.values if losses else ()) if loss is not None]
                with waiting.forbidden():
                    scale = self._tap.engine.loss_scale() if self._tap.engine.backward.arithmetic.is_known else math.nan
                self._later(functools.partial(self._judge, self._tap.step, values, self._last_sample(), scale))

    def at_exit(self) -> str:
        """It may be called twice. Returns the class of the exception that is ending this training, if any."""
        tap, error = self._tap, _uncaught_error()
        if tap.is_bound and tap.lifecycle.phase is Phase.GRADIENT and tap.lifecycle.transitions != self._looked_at:
            self._looked_at = tap.lifecycle.transitions
            self.look()
        is_own = error and error is not self._earlier_error and self._made_by_then == Discarded._made
        return type(error).__name__ if is_own else ""

    def _judge(self, step: int, losses: list[torch.Tensor], sample: Sample | None, scale: float) -> None:
        """Overflows are routine in fp16, also under a loss scale that is not known here. They leave no NaN loss."""
        loss = sum(map(float, losses))
        if not math.isfinite(loss + (float(sample.values().sum()) if sample else 0.0)):
            precision = self._tap.engine.backward.arithmetic.precision(self._tap.engine.model, HOST, (), False)
            if math.isnan(loss) or precision == "bf16" or (float(scale) == 1 and precision != "fp16"):
                self._tell(step)


def _uncaught_error() -> Exception | None:
    """A prompt goes on after one, and Ctrl-C is no failure."""
    error = getattr(sys, "last_value", None)
    return error if isinstance(error, Exception) and not hasattr(sys, "ps1") else None
