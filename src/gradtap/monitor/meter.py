"""Measuring the gradient as backward left it, although the ranks meet only at the step, after the script's clipping.

No rank knows which backward is the last of a step. So each takes a small sample after every backward, and measures in
full after the one that is likely to be the last. At the step, a second sample shows what the script has done since. If
the guess was wrong, the gradient is measured then, and the script's factor is divided out.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

from gradtap.api.view import View
from gradtap.comm.call import Call
from gradtap.comm.ranks import Ranks
from gradtap.layout.catalog import Catalog, Entry
from gradtap.monitor.measurement import Measurement, Reading
from gradtap.monitor.sample import Sample, common_factor, sampled
from gradtap.monitor.stamps import Handling, Stamps, handling
from gradtap.ops.statistics import Norms, total_norm
from gradtap.sources.access import Access

_SAME = 1e-6
"""A factor this near to 1 is rounding, as from averaging by hand."""


class Meter:
    """`backward_ended` and `step_announced` look on without communicating, and `prepare` is part of a call."""

    def __init__(self, view: View, histograms: bool, new_call: Callable[[str], Call] | None = None) -> None:
        self._view, self._histograms, self._new_call = view, histograms, new_call or view.call
        self._catalog: Catalog | None = None
        self._sampled: list[Entry] = []
        self._exposed: Callable[[], list[Any]] = list
        self._usual_backwards: int | None = None
        self._was_unsynced = False
        self._early: Measurement | None = None
        self._left: Sample | None = None
        """Of the gradient as backward left it."""
        self._handed: Sample | None = None
        """Of the gradient as the script handed it to the step."""
        self._writes = 0
        self._stamps = self._handed_stamps = Stamps()
        self._handling = Handling()

    def backward_ended(self) -> None:
        self._early = self._left = self._handed = None
        with contextlib.suppress(Exception):  # The same fault will be met at the step, where all ranks hear of it.
            self._left, self._stamps = self.sample(), self._stamped()
            if self._may_be_last() and self._left.is_reduced:
                self._measure_early()

    def clipping_begins(self) -> None:
        """The backward before was the last, whatever it seemed."""
        with contextlib.suppress(Exception):
            if self._early is None and self._left and self._left.is_reduced and self._stamped() == self._stamps:
                self._measure_early()

    def _measure_early(self) -> None:
        early = self._measurement()
        if not any(early.access.unreduced):
            early.let_go()
            self._early = early

    def step_announced(self) -> None:
        tap, self._handed = self._view.tap, None
        if self._left and tap.lifecycle.is_settled:
            with contextlib.suppress(Exception):
                self._handed, self._writes = self.sample(), tap.gradients.writes
                self._handed_stamps = Stamps.of(gradients := self._exposed())
                self._handling = handling(self._stamps, self._handed_stamps, gradients)
                if self._left.was_reduced_before(self._handed):  # That is no clipping, and hides any that there was.
                    self._left = self._handed = None

    def prepare(self, call: Call, *, after_hooks: bool) -> Callable[[], Reading]:
        """Returns what finishes the reading once the call is agreed. The edits of earlier hooks are part of it."""
        left, handed, early = self._left, self._handed, self._early
        if not left or not handed or (after_hooks and self._was_edited(handed)) or self._is_outdated(early):
            early = None
        measurement = early or self._measurement()
        call.include(measurement.call)
        changed = bool(left and handed and not left.equals(handed))
        added, replaced, uneven = self._handling if handed else Handling()
        uneven &= changed or self._view.tap.engine.loss_scale() == 1  # A scaler, too, may write to only some.
        flags = call.share([changed, bool(early), not early, bool(left and left.is_coarse), added, replaced, uneven])

        def finish() -> Reading:
            changed, any_early, any_late, coarse, added, replaced, uneven = flags.resolve()
            factor = math.nan if added or uneven else self._factor(call.ranks, left, handed, coarse) if changed else 1.0
            # Gradients that the script has assigned, other than by scaling, are the ones that it means to step on.
            if not any_late and not (math.isnan(factor) and (added or replaced)):
                reading = measurement.finish()
                return reading._replace(clip=self._ratio_to(reading) if math.isnan(factor) else factor)
            if 0 < factor < math.inf and factor != 1:
                return self._measure_now(factor)._replace(clip=factor)
            reading = self._measure_now(1.0) if any_early else measurement.finish()
            return reading if factor == 1 else reading._replace(clip=math.nan)

        return finish

    def step_passed(self) -> None:
        """Call this once for each step, whether it is measured or not."""
        self._usual_backwards = self._view.tap.lifecycle.backwards
        self._early = self._left = self._handed = None
        self._was_unsynced = False

    def sample(self) -> Sample:
        if (catalog := self._view.tap.binding.catalog) is not self._catalog:
            entries = self._view.entries_in(catalog)
            self._catalog, self._sampled = catalog, sampled(entries)
            self._exposed = self._view.tap.engine.exposed([entry.slot for entry in entries if entry.slot])
        return Sample(self._view.source, self._sampled, self._view.tap.engine.device)

    def _measurement(self, adjust: Callable[[Access], None] | None = None) -> Measurement:
        self._view.tap.catalog  # noqa: B018 - notices parameters that were frozen or unfrozen
        return Measurement(self._view, self._new_call("watch"), self._histograms, adjust)

    def _stamped(self) -> Stamps:
        return Stamps.of(self._exposed())

    def _may_be_last(self) -> bool:
        tap = self._view.tap
        count, was_unsynced, self._was_unsynced = tap.lifecycle.backwards, self._was_unsynced, not tap.engine.synced
        if self._was_unsynced or tap.engine.backward.withheld:
            return False
        if self._usual_backwards is None:
            return was_unsynced or count.bit_count() == 1
        return was_unsynced or count == self._usual_backwards

    def _was_edited(self, handed: Sample) -> bool:
        return self._view.tap.gradients.writes != self._writes or not handed.equals(self.sample())

    def _is_outdated(self, early: Measurement | None) -> bool:
        """Parameters may have been frozen since. Whatever forbids a read now is raised here."""
        if early is None:
            return True
        self._view.source.for_reading().require_readable(early.access.entries)
        return early.access.entries != self._view.entries_in(self._view.tap.binding.catalog)

    def _factor(self, ranks: Ranks, left: Sample | None, handed: Sample | None, coarse: bool) -> float:
        """Summed over the ranks, a gradient that the script has averaged by hand is seen to be the same one."""
        pair = torch.stack([left.values(), handed.values()]) if left and handed else Sample.nothing(2)
        before, after = ranks.sum(pair).cpu()
        factor = common_factor(before, after, coarse=coarse)
        return 1.0 if abs(factor - 1) < _SAME else factor

    def _measure_now(self, divisor: float) -> Reading:
        def divide(access: Access) -> None:
            access.pieces = [[dataclasses.replace(p, scale=p.scale * divisor) for p in some] for some in access.pieces]

        with self._view.call("watch(), measuring again") as call:
            measurement = self._measurement(divide if divisor != 1 else None)
            call.include(measurement.call)
        return measurement.finish()

    def _ratio_to(self, reading: Reading) -> float:
        """Where the script has scaled parts by factors of their own, what it has done to the total norm."""
        with self._view.call("watch(), measuring the clipped norm") as call:
            norms = Norms(call, self._view.read(call), 2)
        return ratio_of(total_norm(norms.finish(), 2), reading.norm)


def ratio_of(after: float, before: float) -> float:
    return 1.0 if math.isclose(after, before, rel_tol=_SAME) else after / before if before else math.nan
