"""Figures of each entry, from the elements that this rank counts. Over all ranks, each element counts once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

import torch

from gradtap.core.blocks import numbers_on
from gradtap.core.call import Access
from gradtap.core.pieces import Piece, Pieces
from gradtap.ops.gather import Gather, whole_piece

Kernel = Callable[[list[int], list[Piece]], torch.Tensor]
"""Takes the positions of some entries and a reduced piece of each. Returns a column for each, on the ranks' device."""


class Tally:
    """Make it inside the call, and `finish` it afterwards. `blank` is the column of an entry with nothing to count.

    What is reduced is measured at once. So a rank that fails at it fails together with the others, and a GPU works
    while the ranks agree.
    """

    def __init__(self, access: Access, kernel: Kernel, blank: Sequence[float]) -> None:
        self._access, self._kernel, self._blank = access, kernel, blank
        self._table: torch.Tensor | None = None
        self._count(zip(itertools.count(), access.pieces, access.unreduced))

    def finish(self) -> torch.Tensor:
        """This rank's table. What any rank has not reduced yet is gathered for it."""
        access = self._access
        if any(unreduced := access.unreduced):
            for bucket, wholes in Gather(None, access).buckets([at for at, wait in enumerate(unreduced) if wait]):
                self._put(bucket, self._blanks(len(bucket)))
                found = [(at, whole) for at, whole in zip(bucket, wholes, strict=True) if whole is not None]
                self._count((at, [whole_piece(whole, access.ranks)], False) for at, whole in found)
        return self._blanks(len(access.entries)) if self._table is None else self._table

    def _count(self, candidates: Iterable[tuple[int, Pieces, bool]]) -> None:
        """Each candidate is a position, this rank's pieces there, and whether they are unreduced."""
        positions, pieces, entries = [], [], self._access.entries
        for at, some, unreduced in candidates:
            if (
                some
                and not unreduced
                and (some[0].placement.replicas == 1 or entries[at].speaks_for(some[0].placement))
            ):
                positions.append(at)
                pieces.append(some[0])
        if positions:
            self._put(positions, self._kernel(positions, pieces))

    def _put(self, positions: list[int], columns: torch.Tensor) -> None:
        if len(positions) == len(self._access.entries):
            self._table = columns.contiguous()
            return
        if self._table is None:
            self._table = self._blanks(len(self._access.entries))
        self._table[:, numbers_on(columns.device, positions, torch.int64)] = columns

    def _blanks(self, count: int) -> torch.Tensor:
        return numbers_on(self._access.ranks.device, self._blank)[:, None].repeat(1, count)
