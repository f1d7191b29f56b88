"""`watch`: all ranks measure, and the first alone writes the log and warns of what it shows."""

from __future__ import annotations

import functools
import gc
import math
import numbers
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.catching import catching
from gradtap.comm.call import Call
from gradtap.engines.pytorch.join import may_leave_steps_out
from gradtap.errors import BadValueError
from gradtap.logs.loggers import loggers_for
from gradtap.logs.writer import LogWriter
from gradtap.monitors.arguments import monitored
from gradtap.monitors.turns import for_each_turn
from gradtap.monitors.watch_extras import Extras
from gradtap.monitors.watch_lines import add_extras, make_line
from gradtap.monitors.watch_outputs import Outputs
from gradtap.ops import arguments, statistics
from gradtap.ops.contributions import TOO_FEW_CONTRIBUTIONS
from gradtap.ops.statistics import By
from gradtap.record.monitor import Monitor
from gradtap.record.queue import Action, at_exit
from gradtap.record.step import Needs, StepRecord
from gradtap.step.callbacks import Handle
from gradtap.text import as_file_name

# The latest watch of each directory. Its attachment's callbacks keep it alive.
_watches: weakref.WeakValueDictionary[str, Watch] = weakref.WeakValueDictionary()


def watch(
    grads: Gradients,
    directory: str | os.PathLike[str],
    every: int = 1,
    *,
    to: object = (),
    by: By = None,
    histograms: bool = False,
    ratios: bool = False,
    updates: bool = False,
    noise: float | None = None,
    background: bool = False,
) -> Handle:
    """Record the gradient's statistics in `directory/gradients.jsonl`, and warn of NaNs, spikes and dead parameters.

    All ranks must call it, at any moment; the first rank writes. The gradient is recorded as the script's clipping
    gets it, and that clipping as a factor. It adds a `before_step` hook, and sees the edits of the hooks that were
    added before it. An existing log is continued. If measuring or writing fails, it warns and training goes on.

    Args:
        grads: What `attach` or `select` returned.
        directory: Is made if need be. `gradtap report DIRECTORY` draws what is in it.
        every: Record the steps that are multiples of this.
        to: Where else the norms go: "tensorboard" (into `directory`), "wandb" (the active run), "trainer" (its own
            loggers), a `SummaryWriter`, a wandb run, or a list of these.
        by: Record groups in place of parameters, as `stats(by=...)` does. Warnings of NaNs still name parameters.
        histograms: Also record counts by sign and power of two.
        ratios: Also record the gradient's norm over the weight's norm.
        updates: Also record the update's norm over the weight's, and the gradient's over what Adam expected. That
            costs a copy of this rank's share of the master weights.
        noise: The number of samples in one rank's micro-batch. Also record the noise scale, and which rank and
            micro-batch brought the most. That costs a pass over each gradient that autograd hands over.
        background: Leave the figures on the device, for another thread to collect and write. Training then waits for
            neither the device, another rank nor the disk, and the log is a step or so behind.

    Returns:
        A handle whose `remove()`, called on all ranks, ends the watch.
    """
    view = monitored(grads, "watch", "To set them against the weights, pass ratios=True.")
    if not isinstance(directory, str | os.PathLike):
        raise BadValueError(f"directory must be a path, not {type(directory).__name__}.")
    if isinstance(every, bool) or not isinstance(every, numbers.Integral) or every < 1:
        raise BadValueError(f"every must be a whole number of steps from 1, not {every!r}.")
    statistics.labels([], by)
    if isinstance(noise, bool) and noise:
        raise BadValueError("noise= takes the number of samples in one rank's micro-batch, such as noise=8.")
    batch_size = None if noise is None or noise is False else arguments.positive(noise, "noise")
    home = Path(directory).expanduser().absolute()
    LogWriter(home).require_ours()
    loggers = loggers_for(to, view.tap, home)
    view.tap.require_steps("watch()")
    options = Options(int(every), by, bool(histograms), bool(ratios), bool(updates), batch_size, bool(background))

    def make(view: View, turn: str) -> Watch:
        _make_way(folder := home / as_file_name(turn), view, options)
        outputs = Outputs(LogWriter(folder), loggers, options.every, options.background, turn)
        _watches[os.path.realpath(folder)] = made = Watch(view, outputs, options)
        return made

    return for_each_turn(view, make)


class Options(NamedTuple):
    every: int
    by: By
    histograms: bool
    ratios: bool
    updates: bool
    noise: float | None
    background: bool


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
        callbacks = view.tap.callbacks
        places = (callbacks.concluded, self._step_ended), (callbacks.after_step, self._emit)
        super().__init__(view, *places, (callbacks.unbound, self._finish))
        self._order(True)
        at_exit(self._finish)

    def remove(self) -> None:
        """End the watch. In the background, this waits until the steps so far are in the log."""
        self._finish()
        super().remove()
        self._order(False)

    def give_way(self) -> None:
        """The line of a first step would be of all the parameters, where only some were stepped."""
        self.remove()
        self._outputs.withdraw_first_line()

    def needs(self) -> Needs | None:
        options, tap = self.options, self.view.tap
        is_due = self._shift is None or (tap.step + self._shift) % options.every == 0
        if is_due or may_leave_steps_out(tap.engine):
            return Needs(True, options.histograms, True, options.ratios or options.updates)
        return None

    def on_step(self, record: StepRecord) -> None:
        self._emit()
        self._outputs.catch_up(2)
        self._note_first(record)
        own_step, self._shift, self._open = self.view.tap.step, self._shift or 0, (record, extras := Extras())

        def follow_first_rank() -> None:
            self._shift = record.step - own_step if record.gradient else self._shift

        follow_first_rank() if record.gradient else self.recorder.later(follow_first_rank)
        if self.view.tap.records_norms:
            self._add("the contributions", extras.measure_contributions, record, 1)
        if self.options.updates:  # An optimizer may have no second moment, and none has one at first.
            self._add("", extras.measure_second_moments, record, 2)

    def on_release(self, record: StepRecord) -> None:
        if not self.options.updates and not self.view.tap.records_sketches:  # Else the line waits for the step's end.
            self._emit()

    def on_failure(self, record: StepRecord, error: Exception) -> None:
        self._note_first(record)
        self._shift = self._shift if self.in_background else None
        self._outputs.tell_of_gap(record.step, error)

    def _note_first(self, record: StepRecord) -> None:
        if not self.has_begun:
            self.has_begun, self._outputs.last_count = True, record.count - 1

    def _order(self, is_due: bool) -> None:
        """What has to be recorded while the next step goes by."""
        if self.options.noise:
            self.view.tap.record(self, norms=is_due)
        if self.options.updates:
            self.view.tap.record_updates(self, is_due)

    def _step_ended(self) -> None:
        if self._open and self.options.updates:
            self._add("the updates", self._open[1].measure_updates, self._open[0], 3)
        if self.options.noise or self.options.updates:
            self._order(self.needs() is not None)

    def _add(self, what: str, measure: Callable[[View, Call], Action], record: StepRecord, turn: int) -> None:
        """`what` is for the warning, if there should be one."""
        is_first_rank = self.view.tap.binding.ranks.rank == 0

        def failed(error: Exception) -> None:
            if what and is_first_rank and record.gradient and record.step % self.options.every == 0:
                self._outputs.tell_of_omission(what, record.step, error)

        self.recorder.run(f"watch(), part {turn}", functools.partial(measure, self.view), failed, turn)

    def _emit(self) -> None:
        opened, self._open, tap = self._open, None, self.view.tap
        if opened is None or not tap.is_bound or tap.binding.ranks.rank:
            return
        (record, extras), options, outputs = opened, self.options, self._outputs
        facts = {"engine": tap.engine.name, "engine_version": tap.engine.version, "world_size": tap.binding.ranks.size}
        known = len(tap.findings)

        def write() -> None:
            if record.gradient is None or record.step % options.every:
                return
            with catching(functools.partial(outputs.tell_of_gap, record.step)):
                labels = list(map(str, statistics.labels(record.gradient.entries, options.by)))
                line = make_line(record, None if options.by is None else labels, with_ratios=options.ratios)
                add_extras(line.record, extras, labels, record.weight_norms, options.noise)
                clip = line.record.clip * (record.trainer_clip() if math.isfinite(line.record.norm) else 1)
                findings, self._findings = tuple(tap.findings[self._findings : known]), known
                logged = replace(line.record, clip=clip, skipped=record.skipped, findings=findings)
                outputs.log(line._replace(record=logged), record.count, facts)
                outputs.announce(line)
                if options.noise and extras.contributions and len(extras.contributions.rows) < 2:
                    outputs.tell_of_omission("the noise scale", record.step, BadValueError(TOO_FEW_CONTRIBUTIONS))

        self.recorder.later(write) if self.in_background else write()

    def _finish(self) -> None:
        self.recorder.drain()
        self._emit()
        self.recorder.drain()
        self._outputs.finish()
        self._shift = None


def _make_way(home: Path, view: View, options: Options) -> None:
    """Two watches cannot share a log. One that is repeated replaces itself, and a later run continues the log."""
    key = os.path.realpath(home)
    if key in _watches:
        gc.collect()  # The watch of a model that was discarded is no obstacle.
    if (other := _watches.get(key)) is None or not other.is_active:
        return
    if other.view.tap is view.tap and (other.view.chosen, other.options) == (view.chosen, options):
        other.remove()
    elif other.view.tap is view.tap or not other.has_begun:
        raise BadValueError(
            f"another watch writes to {home}, and their steps would overwrite each other. Give this one a directory of "
            "its own, or call remove() on the handle of the other."
        )
