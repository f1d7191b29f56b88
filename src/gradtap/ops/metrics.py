"""Figures of each entry, from the elements that this rank counts. Over all ranks, each element counts once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import torch

from gradtap.comm.call import Call
from gradtap.kernels.blocks import numbers_on
from gradtap.layout.pieces import Piece, Pieces
from gradtap.ops.gather import Gather, whole_piece
from gradtap.sources.access import Access

Kernel = Callable[[list[int], list[Piece]], torch.Tensor]
"""Takes the positions of some entries and a reduced piece of each. Returns a column for each, on the ranks' device."""

Counted = list[tuple[int, Piece]]
"""The positions of some entries, each with the reduced piece that this rank counts."""


def counted_here(access: Access) -> Counted:
    """What is reduced already. Before the agreement, that is as far as this rank can tell."""
    return _spoken_for(access, zip(itertools.count(), access.pieces, access.unreduced))


def counted_gathered(access: Access) -> Iterator[Counted]:
    """The rest, a bucket at a time. It is collective, so all ranks must exhaust it, after the agreement."""
    for bucket, wholes in Gather(None, access).buckets([at for at, wait in enumerate(access.unreduced) if wait]):
        found = [(at, whole) for at, whole in zip(bucket, wholes, strict=True) if whole is not None]
        yield _spoken_for(access, ((at, [whole_piece(whole, access.ranks)], False) for at, whole in found))


def _spoken_for(access: Access, candidates: Iterable[tuple[int, Pieces, bool]]) -> Counted:
    """Each candidate is a position, this rank's pieces there, and whether they are unreduced."""
    entries = access.entries
    return [
        (at, some[0])
        for at, some, unreduced in candidates
        if some and not unreduced and (some[0].placement.replicas == 1 or entries[at].speaks_for(some[0].placement))
    ]


class MetricTable:
    """A table with a column for each entry: first `sums` rows that add up over the ranks, then rows of `maxima`.

    Make it inside `call`, or with None after it, and `finish` it afterwards. What is reduced is measured at once. So a
    rank that fails at it fails together with the others, and a GPU works while the ranks agree.
    """

    def __init__(self, call: Call | None, access: Access, kernel: Kernel, sums: int, maxima: int = 0) -> None:
        self._access, self._kernel, self._sums = access, kernel, sums
        self._blank = [0.0] * sums + [-math.inf] * maxima
        self._table: torch.Tensor | None = None
        self._count(counted_here(access))
        self._table = self._own()
        self._piggyback = call.piggyback(self._table) if call else None
        self.is_exchanged = False
        if call:
            call.exchanges.append(self._exchange)

    def finish(self) -> torch.Tensor:
        """The table of all ranks together. What any rank has not reduced yet is gathered for it."""
        if any(unreduced := self._access.unreduced):
            self._count_gathered([at for at, wait in enumerate(unreduced) if wait])
        elif self._piggyback and self._piggyback.received:
            return self._piggyback.combined(self._sums)
        if not self.is_exchanged:
            self._reduce()
        return self._own()

    def _exchange(self) -> None:
        """Ahead of `finish`, where nothing has to be gathered."""
        if not any(self._access.unreduced):
            if not (self._piggyback and self._piggyback.received):
                self._reduce()
            self.is_exchanged = True

    def _reduce(self) -> None:
        self._table = self._own()
        self._access.ranks.combine_(self._table, self._sums)

    def _own(self) -> torch.Tensor:
        return self._blanks(len(self._access.entries)) if self._table is None else self._table

    def _count_gathered(self, positions: list[int]) -> None:
        self._put(positions, self._blanks(len(positions)))
        for counted in counted_gathered(self._access):
            self._count(counted)

    def _count(self, counted: Counted) -> None:
        if positions := [at for at, _ in counted]:
            self._put(positions, self._kernel(positions, [piece for _, piece in counted]))

    def _put(self, positions: list[int], columns: torch.Tensor) -> None:
        if len(positions) == len(self._access.entries):
            self._table = columns.contiguous()
            return
        self._table = self._own()
        self._table[:, numbers_on(columns.device, positions, torch.int64)] = columns

    def _blanks(self, count: int) -> torch.Tensor:
        return numbers_on(self._access.ranks.device, self._blank)[:, None].repeat(1, count)
