"""The figures that a log may hold once a step, beside the total norm, as curves for the page."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from gradtap.logs.incidents import Source
from gradtap.logs.record import Record
from gradtap.report.thinning import spans_of

NOISE_WINDOW = 50


class Point(NamedTuple):
    step: int
    value: float
    words: str = ""
    stands_out: bool = False


def signals_of(records: Sequence[Record], spiking: Container[int], most: int) -> dict[str, dict[str, Any]]:
    """The curves that have something to show, in at most `most` points each. Each keeps the extreme that matters.

    The `spiking` steps are left out of the noise scale, where one of them would outweigh a whole window.
    """
    found: dict[str, tuple[list[Point], Callable[..., Point]]] = {
        "largest": (list(_largest(records)), max),
        "noise": (list(_noise_scale(r for r in records if r.step not in spiking)), max),
    }
    if any(record.clip != 1 and math.isfinite(record.clip) for record in records):
        found["clip"] = [Point(record.step, record.clip) for record in records if math.isfinite(record.norm)], min
    if len({record.loss_scale for record in records}) > 1:
        found["lossScale"] = [Point(record.step, record.loss_scale) for record in records], min
    curves = {}
    for name, (points, extreme) in found.items():
        if usable := [point for point in points if math.isfinite(point.value)]:
            kept = [extreme(span, key=lambda point: point.value) for span in spans_of(usable, most)]
            curves[name] = {
                "steps": [point.step for point in kept],
                "values": [float(f"{point.value:.5g}") for point in kept],
                "words": [point.words for point in kept] if kept[0].words else None,
                "standOut": [at for at, point in enumerate(kept) if point.stands_out],
            }
    return curves


def _largest(records: Sequence[Record]) -> Iterator[Point]:
    for record in records:
        if (largest := record.largest) and largest.usual > 0:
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
