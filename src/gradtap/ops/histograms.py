"""Counts by sign and power of two."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch

from gradtap.comm.call import Call
from gradtap.kernels.blocks import blocks, moved, scratch
from gradtap.layout.pieces import Piece
from gradtap.ops.metrics import MetricTable
from gradtap.ops.plain import plain
from gradtap.sources.access import Access

_LOWEST, _HIGHEST = -40, 16
_BINS = _HIGHEST - _LOWEST + 2


@dataclass(frozen=True, slots=True)
class Histogram:
    """`positive[i]` counts the values from `edges[i]` up to `edges[i + 1]`, and `negative[i]` their negatives."""

    edges: ClassVar[tuple[float, ...]] = (0.0, *(2.0**power for power in range(_LOWEST, _HIGHEST + 1)), math.inf)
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

    def __init__(self, call: Call, access: Access) -> None:
        self._access = access
        self._table = MetricTable(call, access, self._measure, sums=2 * _BINS + 2)

    def finish(self) -> list[Histogram]:
        rows = self._table.finish().T.long().tolist()
        return [
            Histogram(tuple(row[_BINS:-2]), entry.numel - sum(row[:-2]) - row[-1], tuple(row[:_BINS]), row[-1])
            for entry, row in zip(self._access.entries, rows, strict=True)
        ]

    def _measure(self, positions: list[int], pieces: list[Piece]) -> torch.Tensor:
        counts = torch.zeros(len(pieces), 2 * _BINS + 2, dtype=torch.float64, device=self._access.ranks.device)
        for at, piece, row in zip(positions, pieces, counts, strict=True):
            for block in blocks([piece.tensor]):
                row += moved(_count(block.flat(self._access.entries[at].dtype), piece.scale), row.device)
        return counts.T


def _count(values: torch.Tensor, scale: float) -> torch.Tensor:
    """The positive bins, the negative bins, the zeros and the values that are not finite."""
    numel, device = values.numel(), values.device
    if scale != 1:
        values = torch.div(values, scale, out=scratch(numel, values.dtype, device, 1))
    integer, mantissa, bias = (torch.int32, 23, 127) if values.dtype == torch.float32 else (torch.int64, 52, 1023)
    # The bin is the exponent field, which is far quicker to read than to search for.
    bins = torch.bitwise_right_shift(values.view(integer), mantissa, out=scratch(numel, integer, device, 2))
    bins.bitwise_and_(2 * bias + 1)
    nonfinite = bins == 2 * bias + 1
    bins.sub_(bias + _LOWEST - 1).clamp_(0, _BINS - 1).add_(values < 0, alpha=_BINS)
    bins.masked_fill_(values == 0, 2 * _BINS).masked_fill_(nonfinite, 2 * _BINS + 1)
    if values.is_cpu:
        return torch.bincount(bins, minlength=2 * _BINS + 2)
    # On an accelerator, bincount waits for the host to learn the largest bin.
    ones = torch.ones((), dtype=torch.int64, device=device).expand(numel)
    return ones.new_zeros(2 * _BINS + 2).index_add_(0, bins, ones)
