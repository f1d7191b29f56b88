"""The norm of each slice along a dimension: of each expert in a fused tensor, or each row of an embedding."""

from __future__ import annotations

import itertools

import torch

from gradtap.comm.call import Call
from gradtap.errors import BadValueError
from gradtap.kernels.slices import Sliced, slice_squares
from gradtap.layout.catalog import Entry
from gradtap.ops.metrics import Counted, counted_gathered, counted_here
from gradtap.sources.access import Access


class SliceNorms:
    """Make it inside `call`, which it may share with other operations, or with None after it; then `finish` it.

    `own` holds this rank's sums of squares of what is reduced, with the slices of all entries end to end. They add up
    over the ranks, so a caller with a collective of its own may send them along and pass the sum to `finish`.
    """

    def __init__(self, call: Call | None, access: Access, dim: int = 0) -> None:
        self._access = access
        self._dims = [_dimension(entry, dim) for entry in access.entries]
        self.counts = [(entry.shape or (1,))[at] for entry, at in zip(access.entries, self._dims, strict=True)]
        """How many slices each entry has."""
        self._firsts = list(itertools.accumulate(self.counts, initial=0))
        self.own = self._squares(counted_here(access))
        self._piggyback = call.piggyback(self.own) if call else None

    def finish(self, summed: torch.Tensor | None = None) -> torch.Tensor:
        """The norms of all entries' slices, end to end, in fp64. What any rank has not reduced yet is gathered."""
        access = self._access
        if any(access.unreduced):
            # This rank may have counted a piece that another rank has yet to add to.
            own = self._squares(counted_here(access))
            for counted in counted_gathered(access):
                own += self._squares(counted)
            summed = access.ranks.sum(own)
        elif summed is None and self._piggyback and self._piggyback.received:
            summed = self._piggyback.tables().sum(0)
        elif summed is None:
            summed = access.ranks.sum(self.own) if len(self.own) else self.own
        return summed.sqrt()

    def _squares(self, counted: Counted) -> torch.Tensor:
        terms = [Sliced(self._firsts[at], self._dims[at], piece) for at, piece in counted]
        return slice_squares(terms, self._firsts[-1], self._access.ranks.device)


def _dimension(entry: Entry, dim: int) -> int:
    dims = max(len(entry.shape), 1)
    if not -dims <= dim < dims:
        raise BadValueError(
            f"{entry.name!r} has the shape {entry.shape}, and so no dimension {dim}. Narrow the call with select(...)."
        )
    return dim % dims
