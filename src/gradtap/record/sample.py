"""A few thousand of the gradient's values: enough to tell whether it was scaled since, and by how much."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from gradtap.engines.pytorch.marks import write_counts
from gradtap.internals import Tensor
from gradtap.layout.catalog import Entry
from gradtap.sources.base import Source
from gradtap.sources.replicas import TENSORS, VALUES, spread_over

# How far the values may lie from one common factor, relative to their norm. Scaling rounds each of them once.
_ROUNDING, _ROUNDING_IN_16_BITS = 1e-4, 2e-2


def sampled(entries: Sequence[Entry]) -> list[Entry]:
    """The entries to take samples from, spread evenly from this rank's first to its last."""
    return spread_over([entry for entry in entries if entry.slot])


class Sample:
    """It has one shape on all ranks and is linear in the gradient, so the ranks' samples can be added up."""

    @torch.no_grad()
    def __init__(
        self, source: Source, entries: Sequence[Entry], device: torch.device, exposed: Sequence[Any] = ()
    ) -> None:
        """`exposed` are the same gradients as the script can reach them."""
        # A view of a wrapper's buffer shares its count with the others.
        self._writes = write_counts([None if one is None or Tensor.is_view(one)() else one for one in exposed])
        self._raw = torch.zeros(TENSORS, VALUES, dtype=torch.float64, device=device)
        self._scales = [1.0] * TENSORS
        self.is_coarse = False
        """Whether some of the values have only 16 bits."""
        rows = self._raw.unbind()
        for at, pieces in enumerate(source.pieces(entries)):
            if pieces and (values := pieces[0].values).numel():
                while values.dim() > 1 and not values.is_contiguous():
                    values = values[0]
                count = min(values.numel(), VALUES)
                stride = values.numel() // count * (values.stride(0) if values.dim() == 1 else 1)
                (rows[at] if count == VALUES else rows[at][:count]).copy_(values.as_strided((count,), (stride,)))
                self._scales[at] = pieces[0].scale * pieces[0].placement.replicas
                self.is_coarse |= values.dtype.itemsize < 4

    @staticmethod
    def pair(before: Sample | None, after: Sample | None) -> torch.Tensor:
        """This rank's addend. It is zeros unless it has both."""
        if before and after:
            return torch.stack([before.values(), after.values()])
        return torch.zeros(2, TENSORS * VALUES, dtype=torch.float64, device="cpu")

    def values(self) -> torch.Tensor:
        """Without the loss scale, on the host."""
        scales = list(map(float, self._scales))
        return (self._raw.cpu() / torch.tensor(scales, dtype=torch.float64, device="cpu")[:, None]).view(-1)

    def factor_to(self, later: Sample) -> float:
        """What this rank's values were multiplied by, or NaN if that was no one factor."""
        return 1.0 if self.equals(later) else common_factor(self.values(), later.values(), coarse=self.is_coarse)

    def writes_since(self, earlier: Sample) -> int:
        return max(map(operator.sub, self._writes, earlier._writes), default=0)

    def equals(self, other: Sample) -> bool:
        if self._scales == other._scales and torch.equal(self._raw, other._raw):
            return True
        return torch.equal(self.values().nan_to_num(), other.values().nan_to_num())


def common_factor(before: torch.Tensor, after: torch.Tensor, *, coarse: bool) -> float:
    """The factor that turns `before` into `after`, by least squares. It is NaN if no one factor does."""
    factor = float(before.dot(after) / before.dot(before))
    misfit = float((after - factor * before).norm())
    is_common = misfit <= (_ROUNDING_IN_16_BITS if coarse else _ROUNDING) * float(after.norm())
    return factor if is_common else math.nan
