"""Launching the kernels on contiguous tensors of one device and dtype. The figures are those of torch's routes."""

from __future__ import annotations

import array
import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from gradtap.kernels.bins import BINS
from gradtap.kernels.blocks import Tensors, moved
from gradtap.kernels.fused import programs
from gradtap.kernels.scales import scales_on

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, torch.float64: tl.float64}

_MOST_COPIES, _ROOM_FOR_COPIES = 256, 1 << 20
"""Of a sketch, and in counters."""


def squares(tensors: Tensors) -> torch.Tensor:
    return _folded(programs.squares, _Table(tensors), sums=1)


def moments(tensors: Tensors) -> torch.Tensor:
    figures = _folded(programs.moments, _Table(tensors), sums=4, maxima=2)
    figures[4:].masked_fill_(figures[0].isnan(), -math.inf)
    return figures


def peaks(tensors: Tensors) -> torch.Tensor:
    figures = moments(tensors)
    return torch.stack([figures[4:].amax(0).clamp_(min=0), figures[0].isnan()])


def products(left: Tensors, right: Tensors) -> torch.Tensor:
    if list(map(torch.Tensor.numel, left)) != list(map(torch.Tensor.numel, right)):  # The kernel would read past them.
        raise ValueError("the tensors of a pair differ in size")
    table = _Table(left, map(torch.Tensor.data_ptr, right))
    return _folded(programs.products, table, _DTYPES[right[0].dtype], sums=3)


def histograms(tensors: Tensors, scales: Sequence[float]) -> torch.Tensor:
    table = _Table(tensors)
    counts = torch.zeros(len(tensors), programs.SLOTS.value, dtype=torch.float64, device=table.device)
    table.launch(programs.histograms, scales_on(table.device, scales), counts, table.dtype)
    return counts.T[: 2 * BINS + 2]


def add_sketches(
    totals: torch.Tensor,
    runs: Sequence[tuple[torch.Tensor, int, int, float, int]],
    signs: torch.Tensor,
    counters: torch.Tensor,
    height: int,
    width: int,
) -> None:
    """The arguments are the fields of `sketch.Run` and `sketch.Tables`."""
    tensors, starts, keys, scales, rows = zip(*runs, strict=True)
    area, bands = height * width, -(-width // programs.COLUMNS.value)
    tiles = (-(-(start % area + values.numel()) // area) for values, start in zip(tensors, starts, strict=True))
    table = _Table(tensors, starts, keys, rows, _bits(scales), shares=(bands * count for count in tiles))
    count = max(1, min(_MOST_COPIES, _ROOM_FOR_COPIES // totals.numel(), table.programs))
    copies = totals.new_zeros(len(totals), count, totals.shape[1])
    stretches = len(counters) - width + 1
    table.launch(
        programs.sketches, copies, count, totals.shape[1], signs, counters, height, width, stretches, table.dtype
    )
    totals += copies.sum(1)


class _Table:
    """What `programs` describes. `shares` says how many programs each tensor gets, if not one for each chunk."""

    def __init__(self, tensors: Tensors, *rows: Iterable[int], shares: Iterable[int] | None = None) -> None:
        self.count, self.device, self.dtype = len(tensors), tensors[0].device, _DTYPES[tensors[0].dtype]
        sizes, chunk = list(map(torch.Tensor.numel, tensors)), programs.CHUNK.value
        *firsts, self.programs = itertools.accumulate(shares or [-(-size // chunk) for size in sizes], initial=0)
        numbers = array.array("q", [*firsts, *map(torch.Tensor.data_ptr, tensors), *sizes, *itertools.chain(*rows)])
        self._numbers = moved(torch.frombuffer(numbers, dtype=torch.int64), self.device)

    def launch(self, kernel: Any, *arguments: object, grid: int = 0) -> None:
        on_gpu = self.device.type == "cuda"
        if on_gpu and not isinstance(kernel, triton.JITFunction):
            raise RuntimeError("TRITON_INTERPRET is set, and the interpreter cannot follow a GPU's addresses")
        if grid := grid or self.programs:
            with torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext():
                kernel[(grid,)](self._numbers, self.count, *arguments)


def _folded(kernel: Any, table: _Table, *arguments: object, sums: int, maxima: int = 0) -> torch.Tensor:
    """Runs a kernel that leaves figures of chunks, and returns those of the tensors."""
    partial = torch.empty(sums + maxima, max(table.programs, 1), dtype=torch.float64, device=table.device)
    figures = partial.new_empty(sums + maxima, table.count)
    table.launch(kernel, partial, table.dtype, *arguments)
    table.launch(programs.fold, partial, table.programs, figures, sums, maxima, grid=table.count)
    return figures


def _bits(numbers: Iterable[float]) -> Iterable[int]:
    return array.array("q", array.array("d", numbers).tobytes())
