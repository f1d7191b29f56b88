"""A watch's course through a step: all ranks measure in one call, and the first rank alone writes and judges."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import NamedTuple

from gradtap.api.view import View
from gradtap.comm.call import Call
from gradtap.engines.pytorch.join import may_leave_steps_out
from gradtap.monitor import extras
from gradtap.monitor.couriers import Action, Background, Inline, Task
from gradtap.monitor.deferred import DeferredMeter
from gradtap.monitor.extras import Draft
from gradtap.monitor.lines import make_line
from gradtap.monitor.meter import Meter
from gradtap.monitor.outputs import Outputs
from gradtap.monitor.sample import Sample
from gradtap.monitor.schedule import Schedule, ScheduleAside
from gradtap.ops import statistics
from gradtap.ops.statistics import By, Norms
from gradtap.step.callbacks import Handle
from gradtap.step.tap import Binding


class Options(NamedTuple):
    every: int
    by: By
    histograms: bool
    ratios: bool
    updates: bool
    noise: float | None
    background: bool


class _Gear(NamedTuple):
    """What serves one engine. A trainer builds a new one for each run."""

    binding: Binding
    courier: Inline
    meter: Meter
    schedule: Schedule


class _Open:
    """A step whose line has not been written yet."""

    def __init__(self) -> None:
        self.draft, self.skipped, self.is_announced = Draft(), "", False
        self.samples: list[Sample] = []
        """Under a trainer, from before and after its clipping."""


class Follower(Handle):
    """The handle of a watch."""

    def __init__(self, view: View, outputs: Outputs, options: Options) -> None:
        self.view, self.options, self.has_begun = view, options, False
        self._outputs, self._in_background = outputs, options.background
        self._request = (
            f"watch({', '.join(f'{key}={value}' for key, value in options._asdict().items() if key != 'by')})"
        )
        self._gear: _Gear | None = None
        self._open: _Open | None = None
        self._remarks = len(view.tap.remarks)
        callbacks = view.tap.callbacks
        super().__init__(
            (callbacks.settled, self._backward_ended),
            (callbacks.clipping, self._clipping_begins),
            (callbacks.announced, self._step_announced),
            (callbacks.before_step, self._before_step),
            (callbacks.released, self._step_began),
            (callbacks.concluded, self._step_ended),
            (callbacks.after_step, self._write_line),
            (callbacks.unbound, self._finish),
        )
        view.tap.observe_clipping()
        self._order(True)

    def remove(self) -> None:
        """End the watch. In the background, this waits until the steps so far are in the log."""
        super().remove()
        self._finish()
        self._order(False)

    def _order(self, is_due: bool) -> None:
        """What has to be recorded while the next step goes by."""
        if self.options.noise:
            self.view.tap.record(self, norms=is_due)
        if self.options.updates:
            self.view.tap.record_updates(self, is_due)

    def _geared(self) -> _Gear:
        view, (every, _, histograms, *_) = self.view, self.options
        if self._gear is None and self._in_background:
            courier = Background(view, self._finish)
            self._gear = _Gear(
                view.tap.binding, courier, DeferredMeter(view, histograms, courier.call), ScheduleAside(every)
            )
        elif self._gear is None:
            self._gear = _Gear(view.tap.binding, Inline(view), Meter(view, histograms), Schedule(every))
        return self._gear

    def _is_due(self) -> bool:
        tap = self.view.tap
        return self._geared().schedule.is_due(tap) or (self._in_background and may_leave_steps_out(tap.engine))

    def _finish(self) -> None:
        self._write_line()
        gear, self._gear = self._gear, None
        if gear:
            gear.courier.close()
            self._outputs.catch_up(math.inf)

    # The moments of a step

    def _backward_ended(self) -> None:
        if self._is_due():
            with (gear := self._geared()).courier.launching():
                gear.meter.backward_ended()

    def _clipping_begins(self) -> None:
        with (gear := self._geared()).courier.launching():
            gear.meter.clipping_begins()

    def _step_announced(self) -> None:
        with (gear := self._geared()).courier.launching():
            gear.meter.step_announced()

    def _before_step(self) -> None:
        tap, self.has_begun = self.view.tap, True
        self._write_line()
        if not tap.is_bound or self not in tap.callbacks.before_step:  # An earlier hook has detached.
            return
        self._outputs.catch_up(1)
        gear = self._geared()
        try:
            if self._is_due():
                self._open = self._measure(gear)
        finally:
            gear.meter.step_passed()
        if self._open is None:
            return
        if tap.trainer_steps:  # It clips after the hooks.
            self._add_sample(self._open)
        if not tap.trainer_steps and not self._awaits_the_end and next(reversed(tap.callbacks.before_step)) is self:
            self._open.skipped = tap.lifecycle.skipped
            self._write_line()
        elif not self.options.updates:
            self._announce(self._open)

    def _step_began(self) -> None:
        if self._open:
            self._open.skipped = self.view.tap.lifecycle.skipped
            if self._open.samples:
                self._add_sample(self._open)
            if not self._awaits_the_end:
                self._write_line()

    def _step_ended(self) -> None:
        if self._open and self.options.updates:
            self._add(
                "the updates", functools.partial(extras.updates, self.view, self._open.draft), self._open.draft, 3
            )
        if self.options.noise or self.options.updates:
            self._order(self._is_due())

    @property
    def _awaits_the_end(self) -> bool:
        """Whether the line is to hold what is known only after the step."""
        return self.options.updates or self.view.tap.records_sketches

    # Measuring

    def _measure(self, gear: _Gear) -> _Open | None:
        view, opened, step = self.view, _Open(), self.view.tap.step
        draft = opened.draft

        def failed(error: Exception) -> None:
            draft.is_recorded = False
            gear.schedule.missed()
            self._outputs.tell_of_gap(step, error)

        gear.courier.run(self._request, functools.partial(self._figures, gear, draft), failed)
        if view.tap.records_norms:
            self._add(
                "the contributions", functools.partial(extras.contributions, view, draft, self.options.noise), draft, 1
            )
        if self.options.updates:  # An optimizer may have no second moment, and none has one at first.
            self._add("", functools.partial(extras.surprises, view, draft), draft, 2)
        return opened if draft.is_recorded or self._in_background else None

    def _figures(self, gear: _Gear, draft: Draft, call: Call) -> Action:
        view, tap, options = self.view, self.view.tap, self.options
        read = gear.meter.prepare(call, after_hooks=next(iter(tap.callbacks.before_step)) is not self)
        entries, needs_weights = view.entries_in(gear.binding.catalog), options.ratios or options.updates
        weights = Norms(call, view.of(tap.weights).read(call, entries), 2) if needs_weights else None
        labels = None if options.by is None else list(map(str, statistics.labels(entries, options.by)))
        place = gear.schedule.prepare(tap, call)
        loss_scale, arrivals = tap.engine.loss_scale(), list(tap.engine.backward.arrivals)

        def finish() -> None:
            if (step := place()) is None:
                draft.is_recorded = False
                return
            reading = read()
            draft.weight_norms = weights.finish() if weights else []
            gap = gear.schedule.recorded()
            if call.ranks.rank == 0:
                ratios = draft.weight_norms if options.ratios else []
                draft.line = make_line(step, reading, labels, ratios, float(loss_scale), arrivals)
                draft.line.record.gap, draft.labels = gap, labels or [entry.name for entry in entries]

        return finish

    def _add(self, what: str, task: Task, draft: Draft, turn: int) -> None:
        """`what` is for the warning, if there should be one."""

        def failed(error: Exception) -> None:
            if what and draft.line:
                self._outputs.tell_of_omission(what, draft.line.record.step, error)

        if draft.is_recorded or self._in_background:
            self._geared().courier.run(f"watch(), part {turn}", task, failed, turn)

    def _add_sample(self, opened: _Open) -> None:
        if self.view.tap.binding.ranks.rank == 0:
            with contextlib.suppress(Exception), (gear := self._geared()).courier.launching():
                opened.samples.append(gear.meter.sample())

    # Writing

    def _write_line(self) -> None:
        opened, self._open, gear = self._open, None, self._gear
        if opened is None or gear is None or gear.binding.ranks.rank:
            return
        remarks, self._remarks = self.view.tap.remarks[self._remarks :], len(self.view.tap.remarks)

        def write() -> None:
            if line := opened.draft.line:
                if len(opened.samples) == 2 and math.isfinite(line.record.norm):
                    line.record.clip *= opened.samples[0].factor_to(opened.samples[1])
                line.record.skipped, line.record.findings = opened.skipped, tuple(remarks)
                self._outputs.log(gear.binding, line)
                line.record.findings = ()  # The audit has told of them itself.

        gear.courier.then(write)
        self._announce(opened)

    def _announce(self, opened: _Open) -> None:
        def announce() -> None:
            if opened.draft.line:
                self._outputs.announce(opened.draft.line)

        if self._gear and not opened.is_announced and self._gear.binding.ranks.rank == 0:
            opened.is_announced = True
            self._gear.courier.then(announce)
