"""`watch`: all ranks measure in one call a step, and the first rank alone writes and judges."""

from __future__ import annotations

import contextlib
import gc
import math
import numbers
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.comm.clock import Clock
from gradtap.engines.base import Engine
from gradtap.errors import BadValueError
from gradtap.layout.catalog import Entry, Slot
from gradtap.monitor.log import LogWriter
from gradtap.monitor.loggers import loggers_for
from gradtap.monitor.meter import Meter
from gradtap.monitor.outputs import Line, Outputs
from gradtap.monitor.record import Record
from gradtap.ops import statistics
from gradtap.ops.histograms import Histogram
from gradtap.ops.statistics import By, Norms, Stats
from gradtap.step.callbacks import Handle

_STEP_BITS = 48
_NO_LEAD = 1 << (_STEP_BITS - 1)
"""The first rank sends how far its step is ahead of the clock. This is added, since it may also be behind."""

# The latest watch of each directory. Its attachment's callbacks keep it alive.
_watchers: weakref.WeakValueDictionary[str, _Watcher] = weakref.WeakValueDictionary()


def watch(
    grads: Gradients,
    directory: str | os.PathLike[str],
    every: int = 1,
    *,
    to: object = (),
    by: By = None,
    histograms: bool = False,
    ratios: bool = False,
) -> Handle:
    """Record the gradient's statistics in `directory/gradients.jsonl`, and warn of NaNs, spikes and dead parameters.

    All ranks must call it, at any moment; the first rank writes. The gradient is recorded as backward left it, and
    the script's own clipping as a factor. It adds a `before_step` hook, and sees the edits of the hooks that were added
    before it. An existing log is continued. If measuring or writing fails, it warns and training goes on.

    Args:
        grads: What `attach` or `select` returned.
        directory: Is made if need be. `gradtap report DIRECTORY` draws what is in it.
        every: Record the steps that are multiples of this.
        to: Where else the norms go: "tensorboard" (into `directory`), "wandb" (the active run), "trainer" (its own
            loggers), a `SummaryWriter`, a wandb run, or a list of these.
        by: Record groups in place of parameters, as `stats(by=...)` does. Warnings of NaNs still name parameters.
        histograms: Also record counts by sign and power of two.
        ratios: Also record the gradient's norm over the weight's norm.

    Returns:
        A handle whose `remove()`, called on all ranks, ends the watch.
    """
    if not isinstance(grads, Gradients):
        raise BadValueError(f"watch takes what gradtap.attach(...) returns, not {type(grads).__name__}.")
    view = grads._view
    if view.source is not view.tap.gradients:
        raise BadValueError(
            f"watch takes gradients, not {view.source.noun}. To set them against the weights, pass ratios=True."
        )
    if not isinstance(directory, str | os.PathLike):
        raise BadValueError(f"directory must be a path, not {type(directory).__name__}.")
    if isinstance(every, bool) or not isinstance(every, numbers.Integral) or every < 1:
        raise BadValueError(f"every must be a whole number of steps from 1, not {every!r}.")
    statistics.labels([], by)
    view.tap.require_attached()
    home = Path(directory).expanduser().absolute()
    log = LogWriter(home)
    log.require_ours()
    outputs = Outputs(log, loggers_for(to, view.tap, home))
    view.tap.require_steps("watch()")
    options = _Options(int(every), by, bool(histograms), bool(ratios))
    _make_way(home, view, options)
    _watchers[os.path.realpath(home)] = watcher = _Watcher(view, outputs, options)
    return watcher.handle


class _Options(NamedTuple):
    every: int
    by: By
    histograms: bool
    ratios: bool


def _make_way(home: Path, view: View, options: _Options) -> None:
    """Two watches cannot share a log. One that is repeated replaces itself, and a later run continues the log."""
    key = os.path.realpath(home)
    if key in _watchers:
        gc.collect()  # The watch of a model that was discarded is no obstacle.
    if (other := _watchers.get(key)) is None or other.handle not in other.view.tap.callbacks.before_step:
        return
    if other.view.tap is view.tap and (other.view.chosen, other.options) == (view.chosen, options):
        other.handle.remove()
    elif other.view.tap is view.tap or not other.has_begun:
        raise BadValueError(
            f"another watch writes to {home}, and their steps would overwrite each other. Give this one a directory of "
            "its own, or call remove() on the handle of the other."
        )


class _Watcher:
    def __init__(self, view: View, outputs: Outputs, options: _Options) -> None:
        self.view, self.options, self.has_begun = view, options, False
        self._outputs, self._meter = outputs, Meter(view, options.histograms)
        self._request = f"watch(every={options.every}, histograms={options.histograms}, ratios={options.ratios})"
        self._clock: Clock | None = None
        self._due = 0
        """By the clock, the next step to record. While that cannot be done, each later step is tried."""
        self._gap = 0
        """How many steps were due since the last line, and could not be measured."""
        self._unwritten: Callable[[], None] | None = None
        callbacks = view.tap.callbacks
        self.handle = Handle(
            (callbacks.settled, self._backward_ended),
            (callbacks.announced, self._meter.step_announced),
            (callbacks.before_step, self._before_step),
            (callbacks.released, self._write_line),
        )

    def _is_due(self) -> bool:
        if (clock := self.view.tap.binding.clock) is not self._clock:  # A trainer has built a new engine.
            self._clock, self._due = clock, clock.steps
        return clock.steps >= self._due

    def _backward_ended(self) -> None:
        if self._is_due():
            self._meter.backward_ended()

    def _before_step(self) -> None:
        self.has_begun = True
        self._write_line()
        if not self.view.tap.is_bound:  # An earlier hook has detached.
            return
        try:
            line = self._measure() if self._is_due() else None
        except Exception as error:
            self._outputs.tell_of_gap(self.view.tap.step, error)
            return
        finally:
            self._meter.step_passed()
        if line:
            self._log(line)
            self._outputs.announce(line)

    def _measure(self) -> Line | None:
        """Collective. Returns nothing except on the first rank, and at a step that is to be recorded."""
        view, tap, (every, by, _, ratios) = self.view, self.view.tap, self.options
        binding, clock = tap.binding, tap.binding.clock
        first = binding.ranks.rank == 0
        with view.call(self._request, optional=True) as call:
            finish = self._meter.prepare(call, after_hooks=next(iter(tap.callbacks.before_step)) is not self.handle)
            entries = view.entries_in(binding.catalog)
            weights = Norms(call, view.of(tap.weights).read(call, entries), 2) if ratios else None
            labels = None if by is None else list(map(str, statistics.labels(entries, by)))
            # A checkpoint can leave ranks with different step counts. Going by the first rank's, they still meet.
            lead = format(_NO_LEAD + tap.step - clock.steps, f"0{_STEP_BITS}b")
            digits = call.share(first and digit == "1" for digit in lead)
        step = sum(digit << place for place, digit in enumerate(reversed(digits.resolve()))) - _NO_LEAD + clock.steps
        if step % every:
            self._gap += -((self._due - clock.steps) // every)
            self._due = clock.steps + every - step % every
            return None

        reading = finish()
        weight_norms = weights.finish() if weights else []
        gap, self._gap, self._due = self._gap + (clock.steps - self._due) // every, 0, clock.steps + every
        if not first:
            return None
        names = [entry.name for entry in entries]
        each = reading.table(names)
        rows = each if labels is None else reading.table(labels)
        record = _record(step, binding.engine, entries, each, rows)
        record.clip, record.gap = reading.clip if math.isfinite(record.norm) else 1.0, gap
        labels = labels or names
        return Line(record, rows, _ratios(rows, labels, weight_norms), _merged(labels, reading.histograms))

    def _log(self, line: Line) -> None:
        """A trainer clips after the hooks, so there the line waits until the step takes the gradient."""
        binding = self.view.tap.binding
        if not self.view.tap.trainer_steps or not math.isfinite(line.record.norm):
            self._outputs.log(binding, line)
            return
        before = self._meter.sample()

        def write_with_clip() -> None:
            with contextlib.suppress(Exception):
                line.record.clip *= before.factor_to(self._meter.sample())
            self._outputs.log(binding, line)

        self._unwritten = write_with_clip

    def _write_line(self) -> None:
        write, self._unwritten = self._unwritten, None
        if write:
            write()


def _record(step: int, engine: Engine[Slot], entries: Sequence[Entry], each: Stats, rows: Stats) -> Record:
    norms = [stat.norm for stat in rows.values()]
    total = statistics.total_norm(norms, 2)
    record = Record(step, total, tuple(rows), norms, rows is not each, engine.loss_scale())
    if not math.isfinite(total):
        ordered = _backward_order(engine, entries)
        record.nonfinite = tuple(entry.name for entry in ordered if not math.isfinite(each[entry.name].norm))
    idle = [(name, stat) for name, stat in each.items() if stat.zeros == stat.numel > 0]
    record.zero = tuple(name for name, stat in idle if not stat.absent)
    record.absent = tuple(name for name, stat in idle if stat.absent)
    return record


def _backward_order(engine: Engine[Slot], entries: Sequence[Entry]) -> list[Entry]:
    """As autograd reached them on this rank. Those of other ranks keep their places in the reversed model."""
    by_slot = {entry.slot: entry for entry in entries}
    arrived = (by_slot[slot] for slot in engine.backward.arrivals if slot in by_slot)
    return [next(arrived) if entry.slot in engine.backward.arrivals else entry for entry in reversed(entries)]


def _ratios(rows: Stats, labels: Sequence[str], weight_norms: Sequence[float]) -> dict[str, float]:
    """Weights that are all zeros, as a bias or LoRA's B is at first, have no ratio."""
    squares: defaultdict[str, float] = defaultdict(float)
    for label, norm in zip(labels, weight_norms, strict=False):
        squares[label] += norm * norm
    return {label: rows[label].norm / math.sqrt(square) for label, square in squares.items() if square}


def _merged(labels: Sequence[str], histograms: Sequence[Histogram]) -> dict[str, Histogram]:
    def added(left: Iterable[int], right: Iterable[int]) -> tuple[int, ...]:
        return tuple(a + b for a, b in zip(left, right, strict=True))

    merged: dict[str, Histogram] = {}
    for label, new in zip(labels, histograms, strict=False):
        if old := merged.get(label):
            negative, positive = added(old.negative, new.negative), added(old.positive, new.positive)
            new = Histogram(negative, old.zeros + new.zeros, positive, old.nonfinite + new.nonfinite)
        merged[label] = new
    return merged
