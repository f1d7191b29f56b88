"""The figures that a log may hold once a step, beside the total norm, as curves for the page."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from gradtap.logs.incidents import Source
from gradtap.logs.record import Record
from gradtap.report.thinning import spans_of
from gradtap.text import listed

NOISE_WINDOW = 50
SIGNAL_POINTS, FEWEST_POINTS = 2000, 100
"""The curves of one plot, and all the script's figures, share the first. None gets fewer than the second."""

_STEP, _VALUE = attrgetter("step"), attrgetter("value")


class Point(NamedTuple):
    step: int
    value: float
    words: str = ""
    stands_out: bool = False


class Curve(NamedTuple):
    points: list[Point]
    extremes: tuple[Callable[..., Point], ...] = (min, max)
    """What thinning keeps of each span."""
    name: str = ""


class Signals:
    """The curves that have something to show, by plot."""

    def __init__(self, records: Sequence[Record], spiking: Container[int]) -> None:
        """The `spiking` steps are left out of the noise scale, where one of them would outweigh a whole window."""
        plots = {
            "loss": [Curve([Point(record.step, record.loss) for record in records if record.loss is not None])],
            "lr": _learning_rates(records),
            "figures": _figures(records),
            "largest": [Curve(list(_largest(records)), (max,))],
            "noise": [Curve(list(_noise_scale(one for one in records if one.step not in spiking)), (max,))],
        }
        if any(record.clip != 1 and math.isfinite(record.clip) for record in records):
            known = (one for one in records if math.isfinite(one.norm) and math.isfinite(one.clip))
            plots["clip"] = [Curve([Point(record.step, record.clip) for record in known], (min,))]
        if len({record.loss_scale for record in records}) > 1:
            plots["lossScale"] = [Curve([Point(record.step, record.loss_scale) for record in records], (min,))]
        self._plots = {key: curves for key, curves in plots.items() if curves and curves[0].points}

    def __len__(self) -> int:
        return sum(map(len, self._plots.values()))

    def thinned(self, first: int, last: int, loss_points: int) -> dict[str, list[dict[str, Any]]]:
        """From one step to another."""
        found = {}
        for key, curves in self._plots.items():
            most = loss_points if key == "loss" else max(SIGNAL_POINTS // len(curves), FEWEST_POINTS)
            found[key] = [_thinned(curve, first, last, most) for curve in curves]
        return found


def _thinned(curve: Curve, first: int, last: int, most: int) -> dict[str, Any]:
    start, end = (bisect.bisect_left(curve.points, step, key=_STEP) for step in (first, last + 1))
    points = curve.points[start:end]
    kept = [point for point in points if math.isfinite(point.value)]
    stretches = itertools.groupby(points, lambda point: math.isfinite(point.value))
    broken = [next(some).step for is_finite, some in stretches if not is_finite]
    if len(kept) > most:
        spans = spans_of(kept, max(most // len(curve.extremes), 1))
        kept = sorted({extreme(span, key=_VALUE) for span in spans for extreme in curve.extremes})
    return {
        "name": curve.name,
        "steps": [point.step for point in kept],
        "values": [float(f"{point.value:.6g}") for point in kept],
        "words": [point.words for point in kept] if kept and kept[0].words else None,
        "standOut": [at for at, point in enumerate(kept) if point.stands_out],
        "broken": [span[0] for span in spans_of(broken, FEWEST_POINTS)],
    }


def _learning_rates(records: Sequence[Record]) -> list[Curve]:
    """Groups with one schedule, such as those with and without weight decay, share a curve."""
    groups = defaultdict(list)
    for group in range(max(len(record.lr) for record in records)):
        groups[tuple(Point(one.step, one.lr[group]) for one in records if group < len(one.lr))].append(group)
    return [
        Curve(list(points), name=f"group{'s' * (len(numbers) > 1)} {listed(numbers)}" * (len(groups) > 1))
        for points, numbers in groups.items()
    ]


def _figures(records: Sequence[Record]) -> list[Curve]:
    by_name = defaultdict(list)
    for record in records:
        for name, value in record.figures.items():
            by_name[name].append(Point(record.step, value))
    return [Curve(points, name=name) for name, points in by_name.items()]


def _largest(records: Sequence[Record]) -> Iterator[Point]:
    for record in records:
        if (largest := record.largest) and largest.usual > 0 and math.isfinite(largest.norm):
            source = Source(record.step, largest)
            yield Point(record.step, largest.norm / largest.usual, source.place, source.stands_out)


def _noise_scale(records: Iterator[Record]) -> Iterator[Point]:
    """One step's ratio is biased, and may be negative. So the two estimates are summed over a window first."""
    signals: deque[float] = deque(maxlen=NOISE_WINDOW)
    noises: deque[float] = deque(maxlen=NOISE_WINDOW)
    for record in records:
        if record.noise and math.isfinite(record.noise.signal) and math.isfinite(record.noise.noise):
            signals.append(record.noise.signal)
            noises.append(record.noise.noise)
            if (signal := sum(signals)) > 0 and (noise := sum(noises)) > 0:
                yield Point(record.step, noise / signal)
