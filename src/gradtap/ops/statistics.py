"""Norms and statistics: every rank measures its own pieces, and only figures are exchanged."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple, dataclass, fields
from typing import Any

import torch

from gradtap import text
from gradtap.comm.call import Call
from gradtap.errors import BadValueError
from gradtap.kernels import measure
from gradtap.kernels.measure import MAX, SQUARES, SUM
from gradtap.kernels.scales import any_unread, scales_on
from gradtap.layout.catalog import Entry
from gradtap.layout.names import layer_of, module_of
from gradtap.layout.pieces import Piece
from gradtap.ops.metrics import MetricTable
from gradtap.ops.plain import Table, plain
from gradtap.sources.access import Access

By = str | int | Callable[[str], str] | None

UNCOUNTED = -1
"""In place of `Stat.nonfinite`, which a watch in the background may have no way to count. See `measure.moments`."""


class Norms:
    """The norm of each entry. Make it inside the call, and `finish` it afterwards."""

    def __init__(self, call: Call, access: Access, order: float) -> None:
        self._access, self._order, self._device = access, order, access.ranks.device
        self._table = (
            MetricTable(call, access, self._squares, 1) if order == 2 else MetricTable(call, access, self._peaks, 0, 2)
        )

    @property
    def is_exchanged(self) -> bool:
        return self._table.is_exchanged

    def finish(self) -> list[float]:
        table, order = self._table.finish(), self._order
        if order == 2:
            return list(map(math.sqrt, table.tolist()[0]))
        peaks = [math.nan if nan > 0 else max(peak, 0.0) for peak, nan in table.T.tolist()]
        if order == math.inf:
            return peaks
        # Powers are taken relative to the peak, or a high order would underflow even in fp64.
        units = [peak if 0 < peak < math.inf else 1.0 for peak in peaks]

        def powers(positions: list[int], pieces: list[Piece]) -> torch.Tensor:
            scaled = [units[at] * piece.scale for at, piece in zip(positions, pieces, strict=True)]
            return measure.powers(_tensors(pieces), scaled, order, self._device)[None]

        (roots,) = MetricTable(None, self._access, powers, 1).finish().pow(1 / order).tolist()
        return [unit * root for unit, root in zip(units, roots, strict=True)]

    def _squares(self, _: list[int], pieces: list[Piece]) -> torch.Tensor:
        return measure.squares(_tensors(pieces), self._device).div_(_scales(pieces, self._device) ** 2)[None]

    def _peaks(self, _: list[int], pieces: list[Piece]) -> torch.Tensor:
        return measure.peaks(_tensors(pieces), self._device).div_(_scales(pieces, self._device))


def total_norm(values: Sequence[float], order: float) -> float:
    """The norm of all entries together, from the norm of each."""
    if any(map(math.isnan, values)):
        return math.nan
    peak = max(values, default=0.0)
    if order == math.inf or peak in (0, math.inf):
        return peak
    return float(peak * math.fsum((value / peak) ** order for value in values) ** (1 / order))


@dataclass(frozen=True, slots=True)
class Stat:
    """Figures of one parameter, or of several as one vector. As in torch, a NaN among the values spreads to them."""

    numel: int
    norm: float
    mean: float
    std: float
    """With Bessel's correction, as `torch.std`; 0.0 for a single value."""
    min: float
    max: float
    zeros: int
    nonfinite: int
    absent: int
    """How many of the zeros stand for a gradient that the engine does not have."""

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dumps`."""
        return plain(asdict(self))


class Stats(Table[Stat]):
    """A `Stat` by name. Prints as a table."""

    def __repr__(self) -> str:
        rows = [["name", *(field.name for field in fields(Stat))]]
        for name, stat in self.items():
            rows.append([str(name), *(f"{x:,}" if isinstance(x, int) else f"{x:.3e}" for x in astuple(stat))])
        return text.table(rows if any(stat.absent for stat in self.values()) else [row[:-1] for row in rows])


def labels(entries: Sequence[Entry], by: By) -> list[str]:
    """The row of the table that each entry counts in."""
    if by is None:
        return [entry.name for entry in entries]
    if by == "layer":
        return [layer_of(entry.name) for entry in entries]
    if by == "group":
        return [entry.group or "not in the optimizer" for entry in entries]
    if isinstance(by, int) and not isinstance(by, bool) and by > 0:
        return [module_of(entry.name, by) for entry in entries]
    if callable(by):
        return [by(entry.name) for entry in entries]
    raise BadValueError(f"by={by!r} is not known. Pass 'layer', 'group', a depth from 1, or a function of the name.")


class Moments:
    """The sums and extremes of each entry. Make it inside the call, and `finish` it afterwards."""

    def __init__(self, call: Call | None, access: Access) -> None:
        self._access = access
        self._table = MetricTable(call, access, self._measure, sums=MAX, maxima=2)

    def _measure(self, _: list[int], pieces: list[Piece]) -> torch.Tensor:
        device = self._access.ranks.device
        found, scales = measure.moments(_tensors(pieces), device), _scales(pieces, device)
        if isinstance(scales, float) and scales == 1:
            return found
        found[SUM] /= scales
        found[SQUARES] /= scales**2
        found[MAX:] /= scales
        return found

    def finish(self) -> Callable[[Sequence[str]], Stats]:
        """What makes a table in which entry `i` counts in the row `names[i]`, with no more communication."""
        access, columns = self._access, self._table.finish().T.tolist()
        rows = [
            [entry.numel, 0, *column] if present else [entry.numel, entry.numel, 0.0, 0, 0.0, entry.numel, 0.0, 0.0]
            for entry, present, column in zip(access.entries, access.present, columns, strict=True)
        ]
        return functools.partial(_grouped, rows)


def _grouped(rows: Sequence[list[float]], names: Sequence[str]) -> Stats:
    merged: dict[str, list[float]] = {}
    for name, row in zip(names, rows, strict=True):
        if before := merged.get(name):
            row = [a + b for a, b in zip(before[:6], row, strict=False)] + list(map(max, before[6:], row[6:]))
        merged[name] = row
    return Stats({name: _stat(*row) for name, row in merged.items()})


def _stat(
    numel: float, absent: float, squares: float, bad: float, total: float, zeros: float, high: float, neg_low: float
) -> Stat:
    mean = total / max(numel, 1)
    spread = squares - total * mean
    std = 0.0 if spread < 0 else math.sqrt(spread / max(numel - 1, 1))
    low, high = (math.nan, math.nan) if math.isnan(squares) else (0.0 - neg_low, high) if numel else (0.0, 0.0)
    count = UNCOUNTED if math.isnan(bad) else int(bad)
    return Stat(int(numel), math.sqrt(squares), mean, std, low, high, int(zeros), count, int(absent))


def _tensors(pieces: Sequence[Piece]) -> list[torch.Tensor]:
    return [piece.values for piece in pieces]


def _scales(pieces: Sequence[Piece], device: torch.device) -> torch.Tensor | float:
    scales = [piece.scale for piece in pieces]
    if len(set(scales)) != 1:
        return scales_on(device, scales)
    return scales_on(device, scales[:1]) if any_unread(scales[:1]) else scales[0]
