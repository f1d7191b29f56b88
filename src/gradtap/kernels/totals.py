"""From the figures of rows to those of tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from gradtap.kernels.blocks import Block, moved, numbers_on


class Totals:
    """Folds figures of rows into fp64 figures of tensors, many blocks at a time.

    `kinds` says how each column of `add` folds: "sum", "squares", "max" or "negated min".
    """

    def __init__(self, count: int, kinds: Sequence[str], device: torch.device) -> None:
        self._kinds = kinds
        self._totals = torch.zeros(len(kinds), count, dtype=torch.float64, device=device)
        for at, kind in enumerate(kinds):
            if kind in ("max", "negated min"):
                self._totals[at].fill_(-math.inf)
        self._columns: list[Sequence[torch.Tensor]] = []
        self._owners: list[int] = []
        self._lengths: list[int] = []
        self._rows = 0

    def add(self, block: Block, *columns: torch.Tensor) -> None:
        first = columns[0]
        limit = 1 << 16 if first.is_cpu else 1 << 18
        if self._columns and (self._rows > limit or first.get_device() != self._columns[0][0].get_device()):
            self._fold()
        rows = first.numel()
        self._columns.append(columns)
        self._owners += block.owners
        self._lengths += [rows] if len(block.owners) == 1 else block.rows
        self._rows += rows

    def result(self) -> torch.Tensor:
        if self._columns:
            self._fold()
        return self._totals

    def _fold(self) -> None:
        device = self._totals.device
        owners, lengths = numbers_on(device, self._owners + self._lengths, torch.int64).view(2, -1)
        for kind, total, column in zip(self._kinds, self._totals, zip(*self._columns, strict=True), strict=True):
            values, adds = moved(torch.hstack(column), device).double(), kind in ("sum", "squares")
            values = values.square_() if kind == "squares" else values.neg_() if kind == "negated min" else values
            runs = torch.segment_reduce(values, "sum" if adds else "max", lengths=lengths, unsafe=True)
            total.scatter_reduce_(0, owners, runs, "sum" if adds else "amax")
        self._columns, self._owners, self._lengths, self._rows = [], [], [], 0
