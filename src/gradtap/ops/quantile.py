"""The exact quantile of all magnitudes, found 16 bits at a time from counts that add up over the ranks."""

from __future__ import annotations

import math

import torch

from gradtap.comm.call import Call
from gradtap.errors import BadValueError
from gradtap.kernels.digits import DIGIT_BITS, DIGITS, INTEGERS, count_digits
from gradtap.layout.pieces import Piece
from gradtap.ops.metrics import Counted, counted_gathered, counted_here
from gradtap.sources.access import Access


class Quantile:
    """Make it inside the call, and `finish` it afterwards. That takes two all-reduces, or four for fp64."""

    def __init__(self, call: Call, access: Access, q: float, dtype: torch.dtype) -> None:
        if not 0 <= q <= 1:
            raise BadValueError(f"q must be from 0 to 1, not {q}. For the top 1%, pass 0.99.")
        self._access, self._dtype = access, dtype
        self._total = sum(entry.numel for entry in access.entries)
        if not self._total:
            raise BadValueError("there are no values to take a quantile of: no parameter is trainable and has any.")
        call.require_same(q)
        self._position = q * (self._total - 1)

    def finish(self) -> float:
        """As `torch.quantile`: between the two nearest magnitudes it interpolates, and a NaN spreads."""
        below, above = math.floor(self._position), math.ceil(self._position)
        places, prefixes = [below, above], [0, 0]  # For each of the two: its place among those with its known bits.
        access, width = self._access, 8 * self._dtype.itemsize
        absent = sum(entry.numel for entry, has in zip(access.entries, access.present, strict=True) if not has)
        for shift in range(width - DIGIT_BITS, -1, -DIGIT_BITS):
            distinct = sorted(set(prefixes))
            counts = self._count(shift, distinct)
            if shift + DIGIT_BITS == width and counts[0, DIGITS // 2 - 1]:
                return math.nan
            if distinct[0] == 0:
                counts[0, 0] += absent
            reached = counts.cumsum(1)
            for at, (place, prefix) in enumerate(zip(places, prefixes, strict=True)):
                row = reached[distinct.index(prefix)]
                digit = int(torch.searchsorted(row, place, right=True))
                places[at], prefixes[at] = place - (int(row[digit - 1]) if digit else 0), prefix << DIGIT_BITS | digit
        low, high = torch.tensor(prefixes, dtype=INTEGERS[self._dtype], device="cpu").view(self._dtype).tolist()
        return float(low if low == high else low + (high - low) * (self._position - below))

    def _count(self, shift: int, prefixes: list[int]) -> torch.Tensor:
        access = self._access

        def count(counted: Counted) -> torch.Tensor:
            pieces: list[Piece] = [piece for _, piece in counted]
            return count_digits(pieces, self._dtype, shift, prefixes, access.ranks.device)

        counts = count(counted_here(access))
        for counted in counted_gathered(access):
            counts += count(counted)
        return access.ranks.sum(counts).cpu()
