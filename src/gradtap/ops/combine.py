"""Arithmetic between two sources. Where their pieces lie alike, which is the rule, no tensor moves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from gradtap.comm.call import Call
from gradtap.kernels import measure
from gradtap.kernels.blocks import in_step, numbers_on, scaled
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement
from gradtap.ops.edit import Edit, assign
from gradtap.ops.gather import Gather, whole_piece
from gradtap.sources.access import Access

Operation = Callable[[Piece, Piece | None], None]
"""Changes the first piece in place. The second holds the same elements, or is None for zeros."""


class Pair:
    """The same entries in two sources."""

    def __init__(self, call: Call, left: Access, right: Access) -> None:
        self._left, self._right = left, right
        self._edit, self._right_gather = Edit(call, left), Gather(call, right)
        self._unlike = call.share(
            entry.slot is not None and _place(left, at) != _place(right, at) for at, entry in enumerate(left.entries)
        )

    def products(self) -> tuple[float, float, float]:
        """a·b, a·a and b·b over all entries."""
        ranks, entries = self._left.ranks, self._left.entries
        totals = torch.zeros(3, dtype=torch.float64, device=ranks.device)

        def count(batch: Sequence[tuple[int, Piece | None, Piece | None]]) -> None:
            pairs = [(at, a or _zeros_like(b), b or _zeros_like(a)) for at, a, b in batch if a or b]
            mine = [(a, b) for at, a, b in pairs if entries[at].speaks_for(a.placement)]
            if mine:
                sums = measure.products([a.tensor for a, _ in mine], [b.tensor for _, b in mine], ranks.device)
                scales = [[a.scale * b.scale, a.scale**2, b.scale**2] for a, b in mine]
                totals.add_((sums / numbers_on(ranks.device, scales).T).sum(1))

        local, distant = self._split()
        count([(at, _first(self._left, at), _first(self._right, at)) for at in local])
        for batch in self._gathered(distant):
            count(batch)
        ab, aa, bb = ranks.sum(totals).tolist()
        return ab, aa, bb

    def apply(self, operation: Operation, *, creates: bool) -> None:
        """With `creates`, an entry that only the right side has a value for gets one on the left too."""
        left, right = self._left, self._right
        affected = [has or (creates and other) for has, other in zip(left.present, right.present, strict=True)]
        left.require_creatable(affected)
        local, distant = ([at for at in positions if affected[at]] for positions in self._split())
        others = {left.entries[at]: _first(right, at) for at in local}
        self._edit.in_place(local, lambda entry, piece: operation(piece, others[entry]))
        for batch in self._gathered(distant):
            values = {}
            for at, mine, other in batch:
                mine = mine or _zeros_like(other, writable=True)
                operation(mine, other)
                values[left.entries[at]] = mine.tensor
            assign(left.source, values)

    def _split(self) -> tuple[list[int], list[int]]:
        """The positions that can be worked on in place, and those that must be gathered."""
        reasons = zip(self._unlike.resolve(), self._left.unreduced, self._right.unreduced, strict=True)
        distant = list(map(any, reasons))
        return [at for at, far in enumerate(distant) if not far], [at for at, far in enumerate(distant) if far]

    def _gathered(self, positions: list[int]) -> Iterator[list[tuple[int, Piece | None, Piece | None]]]:
        def piece(whole: torch.Tensor | None) -> Piece | None:
            return None if whole is None else whole_piece(whole, self._left.ranks)

        both = zip(self._edit.gather.buckets(positions), self._right_gather.buckets(positions), strict=True)
        for (bucket, lefts), (_, rights) in both:
            yield list(zip(bucket, map(piece, lefts), map(piece, rights), strict=True))


def add(alpha: float) -> Operation:
    def operation(mine: Piece, other: Piece | None) -> None:
        if other:
            factor = alpha * mine.scale / other.scale
            for target, value in _views(mine, other):
                if target.dtype.itemsize >= 4 and value.dtype == target.dtype:
                    target.add_(value, alpha=factor)
                else:  # With `add_`, torch would round the factor to 16 bits, or allocate a converted copy.
                    target.copy_(scaled(target, 1, bank=1).add_(scaled(value, factor)))

    return operation


def multiply(mine: Piece, other: Piece | None) -> None:
    other = other or _zeros_like(mine)
    for target, value in _views(mine, other):
        target.mul_(value if other.scale == 1 else scaled(value, 1 / other.scale))


def copy(mine: Piece, other: Piece | None) -> None:
    other = other or _zeros_like(mine)
    for target, value in _views(mine, other):
        target.copy_(value if other.scale == mine.scale else scaled(value, mine.scale / other.scale))


def _views(mine: Piece, other: Piece) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for target, value in in_step(mine.tensor, other.tensor):
        yield target, value.to(target.device)


def _place(access: Access, at: int) -> Placement:
    """A DTensor's gradient need not lie as its parameter does."""
    return access.pieces[at][0].placement if access.pieces[at] else access.source.home(access.entries[at])


def _first(access: Access, at: int) -> Piece | None:
    return access.pieces[at][0] if access.pieces[at] else None


def _zeros_like(piece: Piece | None, *, writable: bool = False) -> Piece:
    assert piece is not None
    zeros = torch.zeros_like(piece.tensor) if writable else piece.tensor.new_zeros(()).expand_as(piece.tensor)
    return Piece(zeros, piece.placement)
