"""Measuring the gradient that the script's clipping gets, although the ranks meet only at the step.

When the script calls a known clip function, the gradient is measured there and then. Otherwise it is measured at the
step. Two small samples, one from before and one from after, tell the factor in between. With no such call, that
factor may be clipping by hand, which `shrinking` decides.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradtap.api.view import View
from gradtap.comm.call import Call
from gradtap.engines import clipping
from gradtap.engines.pytorch.marks import Marks
from gradtap.errors import GradtapError
from gradtap.layout.catalog import Catalog, Entry
from gradtap.ops.statistics import Norms, total_norm
from gradtap.record.measurement import Measurement, divided, is_small
from gradtap.record.sample import Sample, common_factor, sampled
from gradtap.record.shrinking import Shrinking, Shrunk, is_round, is_same
from gradtap.record.step import Gradient, Needs

_SAME = 1e-6
"""A factor this near to 1 is rounding."""


class Meter:
    """Only `prepare` leads to communication."""

    def __init__(self, view: View) -> None:
        self._view, self._tap = view, view.tap
        self._shrinking = Shrinking()
        self._calls_clipping, self._always_rescales, self._has_varied = False, True, False
        self._first_norm = math.nan
        self.forget()

    def forget(self) -> None:
        self._catalog: Catalog | None = None
        self._sampled: Sequence[Entry] = ()
        self._exposed: Callable[[], list[Any]] = list
        self.step_passed()

    def step_passed(self) -> None:
        self._early: Measurement | None = None
        """Of the gradient that the clipping got."""
        self._early_scale = 1.0
        """The loss scale that was divided out of that. If the step goes around the scaler, there was none."""
        self._settled: Sample | None = None
        """Of the one that backward left."""
        self._before: Sample | None = None
        """Of the first of these two that there is."""
        self._after: Sample | None = None
        """Of the one that the script handed to the step."""
        self._is_clipped = False
        self._announced: tuple[int, Marks] | None = None
        """If hooks come before the measurement: the count of gradtap's writes by then, and the gradients."""

    def backward_ended(self) -> None:
        self.step_passed()
        if self._tap.engine.synced and (self._always_rescales or not self._calls_clipping):
            self._settled = self.sample()
            self._before = None if self._calls_clipping else self._settled

    def clipping_begins(self, needs: Needs, new_call: Callable[[], Call]) -> None:
        if not self._is_clipped:
            self._is_clipped = self._calls_clipping = True
            self._before = self.sample()
            self._early = Measurement(self._view, new_call(), needs, holds=True)
            self._early_scale = self._tap.engine.loss_scale()

    def step_announced(self, *, has_hooks_before: bool) -> None:
        if self._before and self._tap.lifecycle.is_settled:
            self._after = self.sample()
            self._announced = (self._tap.gradients.writes, self._marks()) if has_hooks_before else None

    def can_defer(self) -> bool:
        """Whether another thread can finish the measuring, when the gradient is gone. All ranks must decide alike."""
        if not self._tap.engine.unreduced():
            return True
        return is_small(entry.nbytes for entry in self._view.entries)

    def last_sample(self) -> Sample | None:
        """Of the gradient that has not reached the step yet, if one was taken."""
        return self._before or self._settled

    def sample(self) -> Sample:
        if (catalog := self._tap.binding.catalog) is not self._catalog:
            self._catalog, self._sampled = catalog, sampled(self._view.entries_in(catalog))
            self._exposed = self._tap.engine.exposed([entry.held for entry in self._sampled])
        return Sample(self._view.source, self._sampled, self._tap.engine.device, self._exposed())

    def prepare(self, call: Call, needs: Needs, new_call: Callable[[str], Call]) -> Callable[[], Gradient]:
        """Returns what gives the figures once the call is agreed. The edits of earlier hooks are part of them."""
        settled, later = self._settled, self._before if self._is_clipped else self._after
        finish, is_clipped = self._prepare(call, needs, new_call), self._is_clipped

        def with_factor() -> Gradient:
            gradient = finish()
            if not (self._always_rescales and settled and later and math.isfinite(gradient.norm)):
                return gradient
            factor = 1.0 if gradient.is_clipped_by_hand else settled.factor_to(later)
            self._always_rescales = factor > 0 and not math.isclose(factor, 1, rel_tol=_SAME)
            self._first_norm = gradient.norm if math.isnan(self._first_norm) else self._first_norm
            self._has_varied |= not is_same(gradient.norm, self._first_norm, settled.is_coarse)
            # Clipping by hand at every step has a factor too. It leaves one norm, which a selection does not show.
            is_no_clipping = is_clipped or (self._has_varied and self._view.selection is None)
            return gradient._replace(rescaled=factor) if self._always_rescales and is_no_clipping else gradient

        return with_factor

    def _prepare(self, call: Call, needs: Needs, new_call: Callable[[str], Call]) -> Callable[[], Gradient]:
        before, after, is_clipped = self._before, self._after, self._is_clipped
        is_deferred = not call.ranks.is_engines
        early = self._early if self._early_holds(call, needs) else None
        measurement = early or Measurement(self._view, new_call("a measurement"), needs, holds=is_deferred)
        call.include(measurement.call)
        source, entries = self._view.source, early.entries if early else ()
        source.compare(call, entries, source.pieces(entries), True)  # Only the step shows ranks that part.
        clipped_norms = self._norms_now(new_call) if early and not self._tap.lifecycle.is_clipped_alike else None
        loss_scale, early_scale = self._tap.engine.loss_scale(), self._early_scale

        def facts() -> list[bool]:
            is_changed = bool(before and after and not before.equals(after))
            writes = 1 + (float(loss_scale) != 1)  # Unscaling is a write too.
            is_twice = bool(before and after and after.writes_since(before) > writes)
            stages = [is_clipped, bool(early), is_clipped and not early, bool(clipped_norms), not clipped_norms]
            return [*stages, is_changed, is_twice, bool(before and before.is_coarse), bool(before and after)]

        flags = call.share_later(facts)

        def finish() -> Gradient:
            any_clipped, any_early, any_late, any_norms, lacks_norms, *of_samples = flags.resolve()
            changed, is_twice, is_coarse, is_sampled = of_samples
            with call.communicating():
                factor = (
                    common_factor(*call.ranks.sum(Sample.pair(before, after)).cpu(), coarse=is_coarse)
                    if changed
                    else 1.0
                )
                clipped = total_norm(clipped_norms.finish(), 2) if clipped_norms and not lacks_norms else math.nan
            factor = 1.0 if abs(factor - 1) < _SAME else factor
            gradient = None if any_early and any_late and factor != 1 else measurement.finish(call)
            if gradient and any_early:
                if float(early_scale) != float(loss_scale):
                    excess = float(early_scale) / float(loss_scale)
                    gradient, factor = divided(gradient, 1 / excess), factor / excess
                return gradient._replace(
                    clip=_ratio(clipped, gradient.norm) if any_norms and not lacks_norms else factor
                )
            gradient = gradient or self._measure_again(needs, is_deferred, 1.0)
            if not any_clipped:
                if not before and clipping.compiled.has_clipped and is_round(gradient.norm, is_coarse):
                    return gradient._replace(clip=math.nan)  # Compiled autograd has shown nothing from before.
                if factor == 1 and is_sampled and 0 < gradient.norm < math.inf:
                    self._shrinking.left_alone()
                if not 0 < factor < 1:
                    return gradient
                shrunk = self._shrinking.judge(gradient.norm, factor, is_coarse=is_coarse, is_written_twice=is_twice)
                if shrunk is not Shrunk.CLIPPED:
                    return gradient._replace(clip=1.0 if shrunk is Shrunk.DIVIDED else math.nan, is_rescaled=True)
            if not 0 < factor < math.inf or factor == 1:
                return gradient._replace(clip=1.0 if factor == 1 else math.nan)
            again = needs.histograms and not is_deferred  # Counts by power of two cannot be divided afterwards.
            gradient = self._measure_again(needs, is_deferred, factor) if again else divided(gradient, factor)
            return gradient._replace(clip=factor, is_clipped_by_hand=not any_clipped)

        return finish

    def _early_holds(self, call: Call, needs: Needs) -> bool:
        """Hooks may have edited the gradient since, or frozen parameters. Whatever forbids a read now is raised."""
        early, view = self._early, self._view
        if early is None or self._after is None or (early.needs, early.call.ranks) != (needs, call.ranks):
            return False
        view.source.for_reading().require_readable(early.entries)
        return not self._is_edited() and early.entries == view.entries_in(self._tap.binding.catalog)

    def _is_edited(self) -> bool:
        if self._announced is None:
            return False
        writes, marks = self._announced
        return writes != self._tap.gradients.writes or not marks.equals(self._marks())

    def _marks(self) -> Marks:
        slots = [entry.slot for entry in self._view.entries_in(self._tap.binding.catalog) if entry.slot]
        return Marks(self._tap.engine.exposed(slots)())

    def _norms_now(self, new_call: Callable[[str], Call]) -> Norms | None:
        """Its call is never agreed on, since only some of the ranks may want it."""
        call = new_call("the clipped norm")
        access = self._view.read(call)
        norms = None if any(access.unreduced) else Norms(call, access, 2)
        access.pieces = []
        return norms

    def _measure_again(self, needs: Needs, is_deferred: bool, divisor: float) -> Gradient:
        if is_deferred:
            raise GradtapError("the ranks did not all measure the gradient at the same stage.")
        with self._view.call("measuring the gradient again") as call:
            measurement = Measurement(self._view, call, needs, divisor=divisor)
        call.exchange_tables()
        gradient = measurement.finish(call)
        assert gradient is not None
        return gradient


def _ratio(after: float, before: float) -> float:
    return 1.0 if math.isclose(after, before, rel_tol=_SAME) else after / before if before else math.nan
