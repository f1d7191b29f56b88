"""From a step's readings to its line in the log."""

from __future__ import annotations

import math
import statistics as python_statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from gradtap.layout.catalog import Entry, Slot
from gradtap.logs.record import Largest, Record
from gradtap.monitors.watch_extras import Extras
from gradtap.monitors.watch_outputs import Line
from gradtap.ops.contributions import Contributions
from gradtap.ops.histograms import Histogram
from gradtap.ops.statistics import total_norm
from gradtap.record.step import StepRecord


def make_line(measured: StepRecord, labels: Sequence[str] | None, *, with_ratios: bool) -> Line:
    """`labels` has each entry's group, if they are grouped."""
    reading, step, loss_scale, arrivals = measured.gradient, measured.step, measured.loss_scale, measured.arrivals
    assert reading is not None
    entries, weight_norms = reading.entries, measured.weight_norms if with_ratios else ()
    names = [entry.name for entry in entries]
    each = reading.table(names)
    rows = each if labels is None else reading.table(labels)
    norms = [stat.norm for stat in rows.values()]
    record = Record(step, total_norm(norms, 2), tuple(rows), norms, rows is not each, loss_scale)
    if math.isfinite(record.norm):
        record.clip, record.rescaled = reading.clip, reading.rescaled
    else:
        ordered = _backward_order(entries, arrivals)
        record.nonfinite = tuple(entry.name for entry in ordered if not math.isfinite(each[entry.name].norm))
    idle = [(name, stat) for name, stat in each.items() if stat.zeros == stat.numel > 0]
    record.absent = tuple(name for name, stat in idle if stat.absent)
    record.experts = {name: some for name, some in reading.experts.items() if any(some)}
    dead = (f"{name}[{at}]" for name, some in record.experts.items() for at, norm in enumerate(some) if norm == 0)
    record.zero = (*(name for name, stat in idle if not stat.absent), *dead)
    labels = labels or names
    # Weights that are all zeros, as a bias or LoRA's B is at first, have no ratio.
    ratios = {label: rows[label].norm / norm for label, norm in joined(labels, weight_norms).items() if norm}
    return Line(record, rows, ratios, _merged(labels, reading.histograms))


def add_extras(
    record: Record, extras: Extras, labels: Sequence[str], weight_norms: Sequence[float], batch_size: float | None
) -> None:
    figures = {name: float(value) for name, value in extras.figures.items()}
    record.rescaled = 1.0 if "loss" in figures else record.rescaled
    record.loss, record.lr, record.figures = figures.pop("loss", extras.loss), list(map(float, extras.rates)), figures
    record.activations, record.origin = extras.activations, extras.origin
    record.resumed_at, record.ahead = extras.resumed_at, extras.ahead
    if tallied := extras.contributions:
        record.largest = largest_of(tallied.rows)
        if batch_size and math.isfinite(record.norm) and len(tallied.rows) > 1:
            record.noise = tallied.noise_scale(record.norm, batch_size)
    if extras.second_moments:
        sums = (stat.mean * stat.numel for stat in extras.second_moments(labels).values())
        expected = (math.sqrt(total / extras.bias_correction) if total > 0 else 0.0 for total in sums)
        record.surprises = quotients(record.norms, expected)
    if len(extras.update_norms) == len(labels):
        record.updates = quotients(joined(labels, extras.update_norms).values(), joined(labels, weight_norms).values())


def joined(labels: Sequence[str], norms: Sequence[float]) -> dict[str, float]:
    """From the norm of each entry to that of each row."""
    squares: defaultdict[str, float] = defaultdict(float)
    for label, norm in zip(labels, norms, strict=False):
        squares[label] += norm * norm
    return {label: math.sqrt(square) for label, square in squares.items()}


def quotients(above: Iterable[float], below: Iterable[float]) -> list[float]:
    return [a / b if b else math.nan for a, b in zip(above, below, strict=True)]


def largest_of(rows: Contributions) -> Largest | None:
    """A NaN spreads to later micro-batches in some engines, so the earliest one counts."""
    if len(rows) < 2:
        return None
    broken = sorted((row for row in rows if not math.isfinite(row.norm)), key=lambda row: row.micro_batch)
    chosen = broken[0] if broken else max(rows, key=lambda row: row.norm)
    others = [row.norm for row in rows if row is not chosen and math.isfinite(row.norm)]
    return Largest(chosen.rank, chosen.micro_batch, chosen.norm, python_statistics.median(others or [math.nan]))


def _backward_order(entries: Sequence[Entry], arrivals: Collection[Slot]) -> list[Entry]:
    """As autograd reached them on this rank. Those of other ranks keep their places in the reversed model."""
    by_slot, reached = {entry.slot: entry for entry in entries}, set(arrivals)
    arrived = (by_slot[slot] for slot in arrivals if slot in by_slot)
    return [next(arrived) if entry.slot in reached else entry for entry in reversed(entries)]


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
