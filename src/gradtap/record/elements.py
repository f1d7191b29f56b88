"""The same few elements of each parameter, from any source and however the ranks hold it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from gradtap.kernels.positions import runs
from gradtap.layout.catalog import Entry
from gradtap.sources.base import Source

COUNT = 512


@torch.no_grad()
def elements(source: Source, entries: Sequence[Entry], device: torch.device) -> torch.Tensor:
    """This rank's addend to a row for each entry. A small one's row ends in zeros."""
    table = torch.zeros(len(entries), COUNT, dtype=torch.float64, device=device)
    for row, entry, pieces in zip(table, entries, source.pieces(entries), strict=True):
        # A stride that shares a factor with the shape would keep to a few columns.
        stride = next(
            n for n in itertools.count(max(-(-entry.numel // COUNT), 1)) if math.gcd(n, entry.numel or 1) == 1
        )
        for piece in pieces:
            for start, values in runs(piece.values, piece.placement):
                first = -(-start // stride)
                some = values[first * stride - start :: stride].to(device, torch.float64)
                row[first : first + len(some)] += some / (float(piece.scale) * piece.placement.replicas)
    return table
