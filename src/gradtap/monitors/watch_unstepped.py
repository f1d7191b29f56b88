"""Gradients that no step takes: the script throws them away, or dies of them. The ranks do not meet over those."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable

from gradtap import waiting
from gradtap.catching import catching
from gradtap.errors import GradtapError
from gradtap.record.recorder import Recorder
from gradtap.step.tap import Tap


def look_at_gradient(tap: Tap, recorder: Recorder) -> Callable[[], bool]:
    """Returns what tells, on either thread, whether this rank has seen a NaN or an infinity that is no overflow."""
    losses, sample = tap.engine.backward.losses, None
    with catching(kind=GradtapError):  # Under a scaler that is not known, it may well be an overflow.
        tap.engine.require_readable()
        sample = recorder.last_sample()
    values = [loss for loss in (losses.values if losses else ()) if loss is not None]
    with waiting.forbidden():
        scale = tap.engine.loss_scale()

    def is_nonfinite() -> bool:
        total = sum(map(float, values)) + (float(sample.values().sum()) if sample else 0.0)
        return not math.isfinite(total) and float(scale) == 1

    return is_nonfinite


def uncaught_error() -> Exception | None:
    """The one that is ending this process. A prompt goes on after one, and Ctrl-C is no failure."""
    error = getattr(sys, "last_value", None)
    return error if isinstance(error, Exception) and not hasattr(sys, "ps1") else None
