"""`watch`: all ranks measure in one call a step, and the first rank alone writes and judges."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import os
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.engines.base import Engine
from gradtap.errors import BadValueError, GradtapWarning
from gradtap.layout.catalog import Entry
from gradtap.monitor.findings import Finding, Judge
from gradtap.monitor.log import LogWriter, format_step
from gradtap.monitor.loggers import PREFIX, Logger, loggers_for
from gradtap.monitor.record import Record
from gradtap.ops import statistics
from gradtap.ops.histograms import Histogram, Histograms
from gradtap.ops.statistics import By, Moments, Norms, Stats
from gradtap.step.tap import Binding, Handle

_STEP_BITS = 48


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

    All ranks must call it, at any moment; the first rank writes. It adds a `before_step` hook, so it sees the edits of
    the hooks that were added before it. An existing log is continued. If writing fails, it warns and training goes on.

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
    if view.of != "gradients":
        raise BadValueError(
            f"watch takes gradients, not {view.noun}. To set them against the weights, pass ratios=True."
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
    outputs = _Outputs(log, loggers_for(to, view.tap, home))
    return grads.before_step(_Watcher(view, outputs, int(every), by, bool(histograms), bool(ratios)))


class _Watcher:
    def __init__(self, view: View, outputs: _Outputs, every: int, by: By, histograms: bool, ratios: bool) -> None:
        self._view, self._outputs = view, outputs
        self._every, self._by, self._histograms, self._ratios = every, by, histograms, ratios
        self._binding: weakref.ref[Binding] | None = None
        self._due = 0

    def __call__(self, _: Gradients) -> None:
        view, tap = self._view, self._view.tap
        binding = tap.binding
        if self._binding and self._binding() is binding and binding.steps_seen < self._due:
            return
        first = binding.ranks.rank == 0
        with view.call(f"watch(every={self._every}, histograms={self._histograms}, ratios={self._ratios})") as call:
            gradients = view.read(call)
            entries, moments = gradients.entries, Moments(call, gradients)
            bins = Histograms(call, gradients) if self._histograms else None
            of_weights = dataclasses.replace(view, of="weights")
            weights = Norms(call, of_weights.read(call, entries), 2) if self._ratios else None
            labels = None if self._by is None else list(map(str, statistics.labels(entries, self._by)))
            # A checkpoint can leave ranks with different step counts. Going by the first rank's, they still meet.
            digits = call.share(first and digit == "1" for digit in format(tap.step, f"0{_STEP_BITS}b"))
        step = sum(digit << place for place, digit in enumerate(reversed(digits.resolve())))
        self._binding, self._due = weakref.ref(binding), binding.steps_seen + self._every - step % self._every
        if step % self._every:
            return

        table = moments.finish()
        counts = bins.finish() if bins else []
        weight_norms = weights.finish() if weights else []
        if first:
            names = [entry.name for entry in entries]
            each = table(names)
            rows = each if labels is None else table(labels)
            ratios = _ratios(rows, labels or names, weight_norms)
            record = _record(step, binding.engine, entries, each, rows)
            self._outputs.write(binding, record, rows, ratios, _merged(labels or names, counts))


def _record(step: int, engine: Engine, entries: Sequence[Entry], each: Stats, rows: Stats) -> Record:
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


def _backward_order(engine: Engine, entries: Sequence[Entry]) -> list[Entry]:
    """As autograd reached them on this rank. Those of other ranks keep their places in the reversed model."""
    by_slot = {entry.slot: entry for entry in entries}
    arrived = (by_slot[slot] for slot in engine.arrivals if slot in by_slot)
    return [next(arrived) if entry.slot in engine.arrivals else entry for entry in reversed(entries)]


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


class _Outputs:
    """The log, the loggers and the warnings. Each fails on its own, and is tried again at the next step."""

    def __init__(self, log: LogWriter, loggers: Sequence[Logger]) -> None:
        self._log, self._loggers, self._judge = log, loggers, Judge()
        self._occurrences: Counter[object] = Counter()

    def write(
        self, binding: Binding, record: Record, rows: Stats, ratios: dict[str, float], histograms: dict[str, Histogram]
    ) -> None:
        with self._excused(self._log, str(self._log.path), record.step):
            engine = binding.engine
            facts = {"engine": engine.name, "engine_version": engine.version, "world_size": binding.ranks.size}
            self._log.append(format_step(record, rows, ratios, histograms), facts)
        if self._loggers:
            figures = {f"{PREFIX}norm": record.norm}
            figures.update((f"{PREFIX}norm/{name}", stat.norm) for name, stat in rows.items())
            figures.update((f"{PREFIX}ratio/{name}", ratio) for name, ratio in ratios.items())
            tagged = {f"{PREFIX}histogram/{name}": histogram for name, histogram in histograms.items()}
            for logger in self._loggers:
                with self._excused(logger, logger.name, record.step):
                    logger.write(record.step, figures, tagged)
        for finding in self._judge.see(record):
            self._tell(finding)

    @contextlib.contextmanager
    def _excused(self, output: object, name: str, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._occurrences[output] += 1
            if math.log10(count := self._occurrences[output]).is_integer():
                lost = f", the {count:,}th that is lost" if count > 1 else ""
                _warn(
                    f"watch could not write step {step} to {name}{lost} ({type(error).__name__}: {error}). Training "
                    "goes on, and later steps are tried again."
                )

    def _tell(self, finding: Finding) -> None:
        self._occurrences[finding.kind] += 1
        count = self._occurrences[finding.kind]
        if finding.kind == "overflow":
            if count == 1:
                _warn(f"{finding} Later routine overflows go to the log alone.")
        elif count < 8:
            _warn(str(finding))
        elif count.bit_count() == 1:
            _warn(f"{finding} That makes {count} of this kind; the next warning comes at {2 * count}.")


def _warn(message: str) -> None:
    warnings.warn(message, GradtapWarning, stacklevel=2)
