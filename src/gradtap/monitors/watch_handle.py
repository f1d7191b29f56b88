"""The monitor behind `watch`: all ranks measure, and the first alone writes the log and warns of what it shows."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from gradtap import waiting
from gradtap.api.view import View
from gradtap.catching import catching, reason_of
from gradtap.comm.call import Call
from gradtap.engines.events import Phase
from gradtap.engines.pytorch import dtensor
from gradtap.errors import BadValueError, UnsupportedError
from gradtap.kernels.scales import scale_in
from gradtap.logs.judge import Judge
from gradtap.logs.record import Activation
from gradtap.monitors.watch_discarded import Discarded
from gradtap.monitors.watch_extras import Extras
from gradtap.monitors.watch_lines import add_extras, make_line
from gradtap.monitors.watch_origins import Origins, loss_of
from gradtap.monitors.watch_outputs import Outputs
from gradtap.monitors.watch_passes import PassWatch, Step
from gradtap.ops import statistics
from gradtap.ops.contributions import TOO_FEW_CONTRIBUTIONS
from gradtap.ops.statistics import By
from gradtap.record import batches
from gradtap.record.monitor import Monitor
from gradtap.record.queue import Action, at_exit
from gradtap.record.step import Needs, StepRecord

_IN_STEP = (Phase.BEFORE_STEP, Phase.READY, Phase.STEPPING)

_NO_ACTIVATIONS = (
    "no module's forward hook has run. That is so in TorchScript, in a CUDA graph that the script replays, where it "
    "calls forward() itself, and in a graph that was compiled before the watch began. Compile the model, and not a "
    "function that calls it; or call gradtap.watch in the script before the first forward."
)


class Options(NamedTuple):
    every: int
    by: By
    histograms: bool
    ratios: bool
    updates: bool
    noise: float | None
    background: bool
    activations: tuple[str, ...] | None


class Watch(Monitor):
    """The handle of a watch."""

    def __init__(self, view: View, outputs: Outputs, options: Options) -> None:
        self.options, self.in_background, self.has_begun = options, options.background, False
        self.request = (
            f"watch({', '.join(f'{key}={value}' for key, value in options._asdict().items() if key != 'by')})"
        )
        self._outputs, self._findings = outputs, len(view.tap.findings)
        self._shift: int | None = None
        """How far the first rank's step is ahead of this one's, as a checkpoint can leave it. None asks again."""
        self._open: tuple[StepRecord, Extras] | None = None
        """The step whose line has not been written yet."""
        self._passes: PassWatch | None = None
        self._measured: Step | None = None
        self._tag: Callable[[], int] = int
        self._origins, self._figures = Origins(outputs.folder), dict[str, float]()
        self._last_written: StepRecord | None = None
        self._logged_ahead: set[str] = set()
        """The figures that the script has logged before its first step."""
        self._awaits_activations, self._has_concluded = options.activations is not None, False
        self._holds_back = False
        """Whether the script logs its figures after the step, so that each line waits for them."""
        callbacks = view.tap.callbacks
        places = (callbacks.concluded, self._step_ended), (callbacks.after_step, self._emit_unless_held)
        binding = (callbacks.unbound, self._finish), (callbacks.bound, self._follow_passes)
        self._discarded = Discarded(view.tap, lambda: self.recorder.last_sample(), self._later, outputs.note_discarded)
        gone = (callbacks.released, self._forget_passes), (callbacks.cleared, self._look_at_discarded)
        super().__init__(view, *places, *binding, *gone)
        if view.tap.is_bound:
            self._follow_passes()
        self._order(True)
        at_exit(self._exit)
        if options.background:
            batches.import_saver()

    def remove(self) -> None:
        """End the watch. In the background, this waits until the steps so far are in the log."""
        self._finish()
        super().remove()
        self._order(False)
        if self._passes:
            self._passes.remove()

    def log(self, **figures: float | torch.Tensor) -> None:
        """Add numbers of your own to the line of the step under way, or of the one that has just ended.

        Local, at any moment; the first rank's count. A tensor is not waited for. `loss` replaces the measured loss.
        """
        known = {name: _figure(name, value) for name, value in figures.items()}
        tap, phase = self.view.tap, self.view.tap.lifecycle.phase if self.view.tap.is_bound else Phase.IDLE
        if not self.has_begun:
            self._logged_ahead.update(known)
        is_late = phase is Phase.STEPPED and not self._has_next_begun(known)
        self._holds_back |= is_late
        count = tap.binding.clock.steps - is_late if is_late or phase in _IN_STEP else None
        if self._open and self._open[0].count == count:
            self._open[1].figures.update(known)
        elif is_late and (record := self._last_written) and record.count == count:
            self._later(lambda: self._outputs.amend(record.step, {name: float(known[name]) for name in known}))
        else:  # Those of a step that has no line go to the next one that has, but for its loss.
            self._figures.update({name: known[name] for name in known if not (is_late and name == "loss")})

    def _has_next_begun(self, names: Iterable[str]) -> bool:
        """Where the script calls no forward that is seen, a figure is taken to come when it came in the first step."""
        if self._passes and self._passes.forwards is not None:
            return self._passes.forwards > 0
        return not self._logged_ahead.isdisjoint(names)

    def name_command(self, command: str) -> None:
        """For the warnings, which end with how to look closer."""
        self._outputs.command = command

    @property
    def history(self) -> tuple[Judge, Origins]:
        """What tells a spike from the steps before. A later watch of the same model may be given it."""
        return self._outputs.judge, self._origins

    @history.setter
    def history(self, history: tuple[Judge, Origins]) -> None:
        self._outputs.judge, self._origins = history

    def _follow_passes(self) -> None:
        def tell(error: Exception) -> None:
            self.warn(f"watch leaves the loss and the activations out: {reason_of(error)}")

        self._passes = None
        with catching(tell):
            self._passes = PassWatch(self.view, self.options.activations)

    def _forget_passes(self) -> None:
        if self._passes:
            self._passes.forget()

    def prepare(self, call: Call) -> None:
        call.require_same(self._passes is None)
        self._measured = self._passes.measure(call) if self._passes else None
        self._tag = call.from_first(self._outputs.tag)

    def give_way(self) -> None:
        """The line of a first step would be of all the parameters, where only some were stepped."""
        self.remove()
        self._outputs.withdraw_first_line()

    def needs(self) -> Needs | None:
        options, tap = self.options, self.view.tap
        is_due = self._shift is None or (tap.step + self._shift) % options.every == 0
        if is_due or self.recorder.are_uneven:
            return Needs(True, options.histograms, True, options.ratios or options.updates)
        return None

    def on_step(self, record: StepRecord) -> None:
        self._emit()
        self._outputs.catch_up(2)
        self._note_step(record)
        own_step, self._shift, self._open = self.view.tap.step, self._shift or 0, (record, extras := Extras())
        extras.resumed_at, extras.ahead = self.view.tap.lifecycle.resumed_at, self.view.tap.lifecycle.ahead
        extras.figures, self._figures, step, self._measured = self._figures, {}, self._measured, None
        if step:
            rank = self.view.tap.binding.ranks.rank
            self._later(functools.partial(self._conclude_passes, record, extras, step, rank, self._tag))

        def follow_first_rank() -> None:
            self._shift = record.step - own_step if record.gradient else self._shift

        follow_first_rank() if record.gradient else self.recorder.later(follow_first_rank)
        if self.view.tap.records_norms:
            self._add("the contributions", extras.measure_contributions, record, 1)
        if self.options.updates:  # An optimizer may have no second moment, and none has one at first.
            self._add("", extras.measure_second_moments, record, 2)

    def _conclude_passes(
        self, record: StepRecord, extras: Extras, step: Step, rank: int, tag: Callable[[], int]
    ) -> None:
        """On all ranks."""
        with catching(functools.partial(self._outputs.tell_of_omission, "the origin", record.step)):
            if record.gradient:
                extras.loss, extras.rates = loss_of(step.passes.suspects(), step.data_size), step.rates
                extras.activations = {name: Activation(*figures) for name, *figures in step.passes.activations()}
                self._look_for_activations(record.step, bool(extras.activations) or rank > 0)
                origin = self._origins.see(record, record.gradient, step, rank, tag())
                extras.origin = origin._replace(inputs=origin.inputs and self._outputs.from_the_log(origin.inputs))
        step.batches.clear()

    def _look_for_activations(self, step: int, has_some: bool) -> None:
        """The first step's forward may have come before the watch."""
        self._awaits_activations &= not has_some
        if self._awaits_activations and self._has_concluded and self._passes and self._passes.follows_modules:
            self._outputs.tell_of_omission("the activations", step, UnsupportedError(_NO_ACTIVATIONS))
        self._has_concluded = True

    def _later(self, action: Action) -> None:
        self.recorder.later(action) if self.in_background else action()

    def on_release(self, record: StepRecord) -> None:
        """The line waits for the step's end if more can be learned until then."""
        if not (self.options.updates or self.view.tap.records_sketches or len(self.view.tap.engine.optimizers) > 1):
            self._emit_unless_held()

    def on_failure(self, record: StepRecord, error: Exception) -> None:
        self._note_step(record)
        self._shift = self._shift if self.in_background else None
        self._outputs.tell_of_gap(record.step, error)

    def _note_step(self, record: StepRecord) -> None:
        self._discarded.note_step()
        if not self.has_begun:
            self.has_begun, self._outputs.last_count = True, record.count - 1

    def _order(self, is_due: bool) -> None:
        """What has to be recorded while the next step goes by."""
        if self.options.noise:
            self.view.tap.record(self, norms=is_due)
        if self.options.updates:
            self.view.tap.record_updates(self, is_due)

    def _step_ended(self) -> None:
        if not (is_late := self.view.tap.lifecycle.phase is Phase.CLOSING):
            self._figures.pop("loss", None)
        if self._open and self.options.updates:
            self._add("the updates", self._open[1].measure_updates, self._open[0], 3)
        self._order(is_due := self.needs() is not None)
        if self._passes:
            self._passes.step_ended(is_due, is_late=is_late)

    def _add(self, what: str, measure: Callable[[View, Call], Action], record: StepRecord, turn: int) -> None:
        """`what` is for the warning, if there should be one."""
        is_first_rank = self.view.tap.binding.ranks.rank == 0

        def failed(error: Exception) -> None:
            if what and is_first_rank and record.gradient and record.step % self.options.every == 0:
                self._outputs.tell_of_omission(what, record.step, error)

        self.recorder.run(f"watch(), part {turn}", functools.partial(measure, self.view), failed, turn)

    def _emit_unless_held(self) -> None:
        if not self._holds_back:
            self._emit()

    def _emit(self) -> None:
        opened, self._open, tap = self._open, None, self.view.tap
        if opened is None or not tap.is_bound or tap.binding.ranks.rank:
            return
        (record, extras), options, outputs = opened, self.options, self._outputs
        facts = {"engine": tap.engine.name, "engine_version": tap.engine.version, "world_size": tap.binding.ranks.size}
        known, self._last_written = len(tap.findings), record if record.step % options.every == 0 else None

        def write() -> None:
            if record.gradient is None or record.step % options.every:
                return
            with catching(functools.partial(outputs.tell_of_gap, record.step)):
                labels = list(map(str, statistics.labels(record.gradient.entries, options.by)))
                line = make_line(record, None if options.by is None else labels, with_ratios=options.ratios)
                add_extras(line.record, extras, labels, record.weight_norms, options.noise)
                clip = line.record.clip * (record.later_clip() if math.isfinite(line.record.norm) else 1)
                findings, self._findings = tuple(tap.findings[self._findings : known]), known
                incidents = outputs.judge.see(line.record, completes=True)
                logged = replace(line.record, clip=clip, skipped=record.skipped, findings=findings)
                outputs.log(line._replace(record=logged), record.count + record.missed, facts)
                outputs.announce(line, incidents)
                if options.noise and extras.contributions and len(extras.contributions.rows) < 2:
                    outputs.tell_of_omission("the noise scale", record.step, BadValueError(TOO_FEW_CONTRIBUTIONS))

        outputs.prepare()
        self._later(write)

    def _look_at_discarded(self) -> None:
        if self.needs():
            self._discarded.look()

    def _exit(self) -> None:
        self._finish(self._discarded.at_exit() if self.is_active else "")

    def _finish(self, error: str = "") -> None:
        count = self.view.tap.binding.clock.steps if self.is_active and self.view.tap.is_bound else None
        self.recorder.drain()
        self._emit()
        self.recorder.drain()
        if count is not None:
            self._outputs.end(count, error)
        self._outputs.finish()
        self._shift = None


def _figure(name: str, value: object) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        with waiting.forbidden():
            return scale_in(dtensor.local_tensor(value))
    if not isinstance(value, numbers.Real):
        raise BadValueError(f"log({name}=...) takes a number or a tensor of one element, not {type(value).__name__}.")
    return float(value)
