"""Sums and extremes of local tensors: one fp64 figure for each, in bounded memory, with no host synchronisation.

On a CPU the rows are reduced in fp32, and the few tensors whose squares leave fp32's range are measured again in fp64.
On other devices finding those would be a synchronisation, so everything is measured in fp64 from the start.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch.linalg import vector_norm

from gradtap.core.blocks import ROW, Block, blocks, in_step, scratch

Tensors = Sequence[torch.Tensor]

SUM, SQUARES, ZEROS, NONFINITE, MAX, NEGATED_MIN = range(6)
"""The rows of what `moments` returns. Those before MAX add up, and the others combine by their maximum."""

_TINY_SQUARE = 1e-30
"""Above this mean square, what fp32 lost to underflow (1e-38 a value) cannot matter."""


def squares(tensors: Tensors, device: torch.device) -> torch.Tensor:
    """The sum of squares of each tensor."""

    def measure(some: Tensors, dtype: torch.dtype) -> torch.Tensor:
        figures = _Figures(len(some), 1, 0, device, lambda columns, _: [columns[0].square_()])
        for block in blocks(some, split=any(tensor.dtype != dtype for tensor in some)):
            figures.add(block, vector_norm(block.rows(dtype), dim=1))
        return figures.result()

    return _fast_or_exact(tensors, measure, squares_row=0)[0]


def moments(tensors: Tensors, device: torch.device) -> torch.Tensor:
    """A column for each tensor, with the rows SUM to NEGATED_MIN. A NaN shows in SQUARES, and not in the extremes."""

    def combine(columns: list[torch.Tensor], width: torch.Tensor) -> list[torch.Tensor]:
        mean, deviation, zeros, high, low, *nonfinite = columns
        # Squares are taken about each row's mean, so that a small spread survives beside a large mean.
        square = torch.where(deviation.isfinite(), mean.square() * width, 0) + deviation.square()
        extremes = [torch.where(extreme.isnan(), -math.inf, extreme) for extreme in (high, -low)]
        return [mean * width, square, zeros, *(nonfinite or [torch.zeros_like(zeros)]), *extremes]

    def measure(some: Tensors, dtype: torch.dtype) -> torch.Tensor:
        figures = _Figures(len(some), 4, 2, device, combine)
        for block in blocks(some):
            rows = block.rows(dtype)
            spare = scratch(rows.numel(), dtype, rows.device, 1).view_as(rows)
            mean = rows.mean(1, keepdim=True)
            centre = mean.nan_to_num(0, 0, 0) if dtype == torch.float64 else mean
            columns = [mean.view(-1), vector_norm(torch.sub(rows, centre, out=spare), dim=1)]
            columns += [torch.eq(rows, 0, out=spare).sum(1), rows.amax(1), rows.amin(1)]
            if dtype == torch.float64:  # the fast pass ends up here if it meets a value that is not finite
                columns.append(torch.sub(rows, rows, out=spare).ne_(0).sum(1))
            figures.add(block, *columns)
        return figures.result()

    return _fast_or_exact(tensors, measure, squares_row=SQUARES)


def peaks(tensors: Tensors, device: torch.device) -> torch.Tensor:
    """Two rows: the largest magnitude in each tensor, and 1 where it has a NaN."""

    def combine(columns: list[torch.Tensor], _: torch.Tensor) -> list[torch.Tensor]:
        peak = torch.maximum(columns[0], -columns[1])
        return [peak.nan_to_num(0, math.inf), peak.isnan().double()]

    figures = _Figures(len(tensors), 0, 2, device, combine)
    for block in blocks(tensors):
        rows = block.rows(block.parts[0].dtype)
        figures.add(block, rows.amax(1), rows.amin(1))
    return figures.result().clamp_(min=0)


def powers(tensors: Tensors, units: Sequence[float], order: float, device: torch.device) -> torch.Tensor:
    """The sum of `abs(x / unit) ** order` over each tensor."""
    figures = _Figures(len(tensors), 1, 0, device)
    for owner, (tensor, unit) in enumerate(zip(tensors, units, strict=True)):
        for block in blocks([tensor]):
            rows = block.rows(torch.float64)
            spare = scratch(rows.numel(), torch.float64, rows.device, 1).view_as(rows)
            figures.add(block._replace(owners=[owner]), torch.div(rows, unit, out=spare).abs_().pow_(order).sum(1))
    return figures.result()[0]


def products(left: Tensors, right: Tensors, device: torch.device) -> torch.Tensor:
    """Three rows: a·b, a·a and b·b for each pair of tensors."""
    sums = torch.zeros(len(left), 3, dtype=torch.float64, device=device)
    for total, first, second in zip(sums, left, right, strict=True):
        for parts in in_step(first, second):
            a, b = (part.to(first.device, torch.float64).reshape(-1) for part in parts)
            total += torch.stack([a @ b, a @ a, b @ b]).to(device)
    return sums.T


def fingerprints(tensors: Tensors) -> list[int]:
    """A 62-bit hash of each tensor's bits, which is the same on every device. This does synchronise."""
    hashes = []
    for tensor in tensors:
        total = torch.zeros((), dtype=torch.int64, device=tensor.device)
        weights = _hash_weights(tensor.device)
        bits = tensor.detach().reshape(-1)
        bits = bits.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}[bits.element_size()])
        for chunk in bits.split(len(weights)):
            wide = scratch(len(chunk), torch.int64, chunk.device, 0).copy_(chunk)
            total = total * weights[0] + wide.mul_(weights[: len(chunk)]).sum()
        hashes.append(total)
    if not hashes:
        return []
    return (torch.stack([total.to(hashes[0].device) for total in hashes]) >> 2).tolist()


@functools.cache
def _hash_weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)  # the user's random state must stay untouched
    return (torch.randint(-(2**62), 2**62, (1 << 17,), generator=generator, device="cpu") | 1).to(device)


def _fast_or_exact(
    tensors: Tensors, measure: Callable[[Tensors, torch.dtype], torch.Tensor], squares_row: int
) -> torch.Tensor:
    if not all(tensor.is_cpu and tensor.dtype != torch.float64 for tensor in tensors):
        return measure(tensors, torch.float64)
    figures = measure(tensors, torch.float32)
    doubtful = [
        index
        for index, (total, tensor) in enumerate(zip(figures[squares_row].tolist(), tensors, strict=True))
        if not _TINY_SQUARE * tensor.numel() <= total < math.inf and (total != 0 or tensor.count_nonzero())
    ]
    if doubtful:
        figures[:, doubtful] = measure([tensors[index] for index in doubtful], torch.float64)
    return figures


class _Figures:
    """Folds figures of rows into figures of tensors: `sums` that add up, then `maxima`.

    `combine` makes these from the columns given to `add` and the rows' widths. It runs on many blocks at once.
    """

    def __init__(
        self,
        count: int,
        sums: int,
        maxima: int,
        device: torch.device,
        combine: Callable[[list[torch.Tensor], torch.Tensor], list[torch.Tensor]] = lambda columns, _: columns,
    ) -> None:
        self._sums, self._combine = sums, combine
        self._totals = torch.zeros(sums + maxima, count, dtype=torch.float64, device=device)
        self._totals[sums:] = -math.inf
        self._columns: list[Sequence[torch.Tensor]] = []
        self._runs: list[tuple[int, int, int]] = []
        self._rows = 0

    def add(self, block: Block, *columns: torch.Tensor) -> None:
        if self._columns and (self._rows > 128 * ROW or columns[0].device != self._columns[0][0].device):
            self._fold()
        self._columns.append(columns)
        width = block.width
        self._runs += [(at, part.numel() // width, width) for at, part in zip(block.owners, block.parts, strict=True)]
        self._rows += columns[0].numel()

    def result(self) -> torch.Tensor:
        if self._columns:
            self._fold()
        return self._totals

    def _fold(self) -> None:
        device = self._totals.device
        owners, lengths, widths = torch.tensor(self._runs, device="cpu").T.contiguous().to(device, non_blocking=True)
        columns = [torch.cat(column).to(device, torch.float64) for column in zip(*self._columns, strict=True)]
        width = widths.repeat_interleave(lengths, output_size=self._rows)
        for row, (total, values) in enumerate(zip(self._totals, self._combine(columns, width), strict=True)):
            adds = row < self._sums
            runs = torch.segment_reduce(values, "sum" if adds else "max", lengths=lengths, unsafe=True)
            total.scatter_reduce_(0, owners, runs, "sum" if adds else "amax")
        self._columns, self._runs, self._rows = [], [], 0
