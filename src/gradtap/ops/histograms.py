"""Counts by sign and power of two."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch

from gradtap.comm.call import Call
from gradtap.kernels.bins import BINS, HIGHEST, LOWEST
from gradtap.kernels.histogram import histograms
from gradtap.layout.pieces import Piece
from gradtap.ops.metrics import MetricTable
from gradtap.ops.plain import plain
from gradtap.sources.access import Access


@dataclass(frozen=True, slots=True)
class Histogram:
    """`positive[i]` counts the values from `edges[i]` up to `edges[i + 1]`, and `negative[i]` their negatives."""

    edges: ClassVar[tuple[float, ...]] = (0.0, *(2.0**power for power in range(LOWEST, HIGHEST + 1)), math.inf)
    """The same for every parameter and step: 0, the powers of two from 2^-40 to 2^16, and infinity."""

    negative: tuple[int, ...]
    zeros: int
    positive: tuple[int, ...]
    nonfinite: int

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dumps`, without the edges."""
        return plain(asdict(self))


class Histograms:
    """The histogram of each entry; one without a value counts as zeros. Make it inside the call, and `finish` after."""

    def __init__(self, call: Call | None, access: Access) -> None:
        self._access = access
        self._table = MetricTable(call, access, self._measure, sums=2 * BINS + 2)

    def finish(self) -> list[Histogram]:
        rows = self._table.finish().T.long().tolist()
        return [
            Histogram(tuple(row[BINS:-2]), entry.numel - sum(row[:-2]) - row[-1], tuple(row[:BINS]), row[-1])
            for entry, row in zip(self._access.entries, rows, strict=True)
        ]

    def _measure(self, _: list[int], pieces: list[Piece]) -> torch.Tensor:
        tensors, scales = [piece.values for piece in pieces], [piece.scale for piece in pieces]
        return histograms(tensors, scales, self._access.ranks.device)
