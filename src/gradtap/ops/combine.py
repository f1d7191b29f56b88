"""Arithmetic between sources. Where their pieces lie alike, which is the rule, no tensor moves."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch

from gradtap.comm.call import Call
from gradtap.kernels import measure
from gradtap.kernels.blocks import in_step, numbers_on, scaled
from gradtap.kernels.products import products
from gradtap.layout.pieces import Piece
from gradtap.ops.edit import Edit, assign
from gradtap.ops.gather import Gather, whole_piece
from gradtap.sources.access import Access

Operation = Callable[..., None]
"""Changes its first piece in place. Each further one holds the same elements, or is None for zeros."""

_Batch = list[tuple[int, list[Piece | None]]]
"""The positions of some entries, each with a piece of every operand."""

_Kernel = Callable[[measure.Tensors, measure.Tensors, torch.device], torch.Tensor]


class Operands:
    """The same entries in several sources. The first is the one that an operation changes."""

    def __init__(self, call: Call, left: Access, *others: Access) -> None:
        self.entries = left.entries
        self._left, self._all = left, (left, *others)
        self._edit = Edit(call, left)
        self._gathers = [self._edit.gather, *(Gather(call, other) for other in others)]
        self._unlike = call.share(
            entry.slot is not None and any(left.place(at) != other.place(at) for other in others)
            for at, entry in enumerate(left.entries)
        )

    def total_products(self) -> tuple[float, float, float]:
        """a·b, a·a and b·b of two operands over all entries, computed in fp64."""
        ab, aa, bb = self._left.ranks.sum(self._own_products(measure.products, 3).sum(1)).tolist()
        return ab, aa, bb

    def products_by(self, labels: Sequence[str], *, squares: bool) -> dict[str, list[float]]:
        """a·b, and with `squares` a·a and b·b, for each label. Entry `i` counts under `labels[i]`."""
        own = self._own_products(lambda a, b, device: products(a, b, device, squares=squares), 3 if squares else 1)
        found: dict[str, list[float]] = {}
        for label, column in zip(labels, self._left.ranks.sum(own).T.tolist(), strict=True):
            found[label] = [a + b for a, b in zip(found[label], column, strict=True)] if label in found else column
        return found

    def apply(self, operation: Operation, *, creates: bool) -> None:
        """With `creates`, an entry that only another operand has a value for gets one on the left too."""
        left = self._left
        affected = list(map(any, zip(*(one.present for one in (self._all if creates else [left])), strict=True)))
        left.require_creatable(affected)
        local, distant = ([at for at in positions if affected[at]] for positions in self._split())
        others = {left.entries[at]: pieces[1:] for at, pieces in self._here(local)}
        self._edit.in_place(local, lambda entry, piece: operation(piece, *others[entry]))
        for batch in self._gathered(distant):
            values = {}
            for at, (mine, *rest) in batch:
                mine = mine or _zeros_like(next(filter(None, rest)), writable=True)
                operation(mine, *rest)
                values[left.entries[at]] = mine.tensor
            assign(left.source, values)

    def _own_products(self, kernel: _Kernel, rows: int) -> torch.Tensor:
        """A column for each entry, from the elements that this rank counts."""
        device, entries = self._left.ranks.device, self._left.entries
        table = torch.zeros(rows, len(entries), dtype=torch.float64, device=device)

        def count(batch: _Batch) -> None:
            pairs = [(at, a or _zeros_like(b), b or _zeros_like(a)) for at, (a, b) in batch if a or b]
            if mine := [(at, a, b) for at, a, b in pairs if entries[at].speaks_for(a.placement)]:
                sums = kernel([a.tensor for _, a, _ in mine], [b.tensor for _, _, b in mine], device)
                scales = numbers_on(device, [[a.scale * b.scale, a.scale**2, b.scale**2] for _, a, b in mine])
                table[:, numbers_on(device, [at for at, _, _ in mine], torch.int64)] = sums / scales.T[:rows]

        local, distant = self._split()
        count(self._here(local))
        for batch in self._gathered(distant):
            count(batch)
        return table

    def _split(self) -> tuple[list[int], list[int]]:
        """The positions that can be worked on in place, and those that must be gathered."""
        distant = list(map(any, zip(self._unlike.resolve(), *(one.unreduced for one in self._all), strict=True)))
        return [at for at, far in enumerate(distant) if not far], [at for at, far in enumerate(distant) if far]

    def _here(self, positions: list[int]) -> _Batch:
        return [(at, [one.pieces[at][0] if one.pieces[at] else None for one in self._all]) for at in positions]

    def _gathered(self, positions: list[int]) -> Iterator[_Batch]:
        def piece(whole: torch.Tensor | None) -> Piece | None:
            return None if whole is None else whole_piece(whole, self._left.ranks)

        for buckets in zip(*(gather.buckets(positions) for gather in self._gathers), strict=True):
            columns = zip(*(wholes for _, wholes in buckets), strict=True)
            yield [(at, list(map(piece, wholes))) for at, wholes in zip(buckets[0][0], columns, strict=True)]


def cosine(product: float, mine: float, theirs: float) -> float:
    """From a·b, a·a and b·b. It is 0.0 if either vector is zero."""
    return product / (math.sqrt(mine) * math.sqrt(theirs)) if mine and theirs else 0.0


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


def mask(mine: Piece, other: Piece | None) -> None:
    for target, keep in _views(mine, other or _zeros_like(mine)):
        target.masked_fill_(keep == 0, 0)


def _views(mine: Piece, other: Piece) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for target, value in in_step(mine.tensor, other.tensor):
        yield target, value.to(target.device)


def _zeros_like(piece: Piece | None, *, writable: bool = False) -> Piece:
    assert piece is not None
    zeros = torch.zeros_like(piece.tensor) if writable else piece.tensor.new_zeros(()).expand_as(piece.tensor)
    return Piece(zeros, piece.placement)
