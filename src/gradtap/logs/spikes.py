"""Whether a step stands out from those before it."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradtap.logs.record import Record

WINDOW, ENOUGH = 50, 10
"""A figure is compared with the last WINDOW records, once ENOUGH of them have one."""
TOTAL_SPIKE = 5.0
"""How many times its median the total norm must be."""
ABOVE_NOISE = 3.0
"""It must also be this many times the upper decile, or a run with heavy tails would be all spikes."""
FEW, EARLY_SPIKE = 3, 100.0
"""Before that, and from FEW records on, it must be so many times the highest."""
ACTIVATION_SPIKE = 2.0
LOSS_SPIKE, LOSS_STIRS = 5.0, 2.0
"""In robust standard deviations of the loss around its last few values."""
_LEVEL, _NOISE = 7, 100
"""Over how many records the loss's level and its noise are taken. The level must follow a loss that falls fast."""
_LEAST_RISE = 0.03


class Rises(NamedTuple):
    norm: float
    """How many times its median the total norm is, or 0."""
    loss: float
    """By how many deviations the loss stands out, or 0."""


class Totals:
    """Is shown the steps whose loss is finite, in order."""

    def __init__(self) -> None:
        self._norms: deque[float] = deque(maxlen=WINDOW)
        self._losses: deque[float] = deque(maxlen=_LEVEL)
        self._deviations: deque[float] = deque(maxlen=_NOISE)
        self._rate = math.inf
        self.usual_loss = math.nan
        self.doubt = 1.0
        """By how much more a norm has to rise at this step. Where the loss does not stir, it is mostly harmless."""
        self.is_new = self._was_spike = self._was_rescaled = False

    def see(self, norm: float, loss: float | None, rates: Sequence[float], rescaled: float) -> Rises:
        """A loss that is a sum over tokens is judged as `rescaled` makes it their mean."""
        if self._was_rescaled != (is_rescaled := rescaled != 1):
            self._losses.clear()
        self._was_rescaled = is_rescaled
        rate, stir = max(rates, default=math.inf), None
        if loss is not None:
            stir = self._stir(rise := self._rise(loss * rescaled))
            self._losses.append(loss * rescaled)
            self._deviations.append(abs(rise))
        self.doubt = 1.0 if stir is None or stir > LOSS_STIRS else 4.0 if rate > self._rate else 2.0
        of_norm = excess(norm, self._norms, TOTAL_SPIKE * self.doubt, ABOVE_NOISE) or self._early_excess(norm)
        self._norms.append(norm)
        self._rate = rate
        return self._told(of_norm, stir or 0.0)

    def see_overflow(self, loss: float) -> Rises:
        """A bad batch is likely to overflow, which leaves only its loss to judge. The step joins no history."""
        return self._told(0.0, 0.0 if self._was_rescaled else self._stir(self._rise(loss)))

    def _told(self, of_norm: float, stir: float) -> Rises:
        rises = Rises(of_norm, stir * (stir > LOSS_SPIKE))
        self.is_new, self._was_spike = not self._was_spike, any(rises)
        return rises

    def _early_excess(self, norm: float) -> float:
        usual = [value for value in self._norms if value > 0]
        return (
            norm / statistics.median(usual) if FEW <= len(usual) < ENOUGH and norm > EARLY_SPIKE * max(usual) else 0.0
        )

    def _rise(self, loss: float) -> float:
        """A loss that stays positive has noise in proportion to it. Any other is held against its recent size."""
        self.usual_loss = usual = statistics.median(self._losses or [loss])
        if min([*self._losses, loss][-_LEVEL:]) > 0 < usual:
            return math.log(loss / usual)
        return (loss - usual) / (max(map(abs, self._losses), default=0.0) or 1.0)

    def _stir(self, rise: float) -> float:
        if len(known := sorted(self._deviations)) < ENOUGH or rise < _LEAST_RISE:
            return 0.0
        # Both are one standard deviation of normal noise. The second is more where it has heavy tails.
        deviation = max(known[len(known) // 2] / 0.675, known[(len(known) - 1) * 9 // 10] / 2, _LEAST_RISE / 10)
        return rise / deviation / (1 + ENOUGH / len(known))


def excess(norm: float, history: Iterable[float], medians: float, deciles: float) -> float:
    """How many times the median `norm` is, if it is above both limits; else 0. Steps with no gradient do not count."""
    usual = sorted(value for value in history if value > 0)
    if len(usual) < ENOUGH:
        return 0.0
    median, decile = usual[len(usual) // 2], usual[(len(usual) - 1) * 9 // 10]
    return norm / median if norm > medians * median and norm > deciles * decile else 0.0


def first_to_rise(record: Record, before: Sequence[Record]) -> tuple[str, str]:
    """The module and the pass in which activations rose: the first going forward, or else the first going back."""

    def rose(name: str, field: int) -> bool:
        usual = [old.activations[name][field] for old in before if name in old.activations]
        return bool(excess(record.activations[name][field], usual, ACTIVATION_SPIKE, 1.5))

    if module := next((name for name in record.activations if rose(name, 0) or rose(name, 1)), ""):
        return module, "forward"
    names = list(record.activations)
    # The gradient of a module's output comes from the module after it, or from the loss.
    sources = zip(reversed(names), ["", *reversed(names)], strict=False)
    return next(((source, "backward") for name, source in sources if rose(name, 2)), ("", ""))


def is_overflow(loss: float | None, loss_scale: float) -> bool:
    """Given those of a step whose gradient is not finite."""
    return loss is not None and math.isfinite(loss) and loss_scale > 1
