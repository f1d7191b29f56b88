"""Writes. A reduced value is edited where it lies; any other is gathered, edited and written back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from gradtap.comm.call import Call
from gradtap.kernels.blocks import in_step, moved, scaled
from gradtap.kernels.noise import add_noise
from gradtap.kernels.positions import key_of
from gradtap.layout.catalog import Entry
from gradtap.layout.pieces import Piece, Pieces
from gradtap.ops.gather import Gather, whole_piece
from gradtap.sources.access import Access
from gradtap.sources.base import Source

Change = Callable[[Entry, Piece], object]
"""Edits a piece in place, minding its scale and placement."""


class Edit:
    """Applies a change to every entry of an access that has a value."""

    def __init__(self, call: Call, access: Access) -> None:
        self.access, self.gather = access, Gather(call, access)
        copies = access.source.copies(access.entries)
        self._spread = call.share(
            any(copy.placement != pieces[0].placement for copy in some)
            for pieces, some in zip(access.pieces, copies, strict=True)
        )

    def apply(self, change: Change, *, linear: bool, creates: bool = False) -> None:
        """A `linear` change distributes over a sum, so it needs no reduction first. One that `creates` gives a value
        to the entries that have none, starting from zeros."""
        access = self.access
        if creates:
            access.require_creatable()
        affected = [has or creates for has in access.present]
        pending = [False] * len(affected) if linear else access.unreduced
        self.in_place([at for at, wanted in enumerate(affected) if wanted and not pending[at]], change)
        for bucket, wholes in self.gather.buckets([at for at, wait in enumerate(pending) if wait and affected[at]]):
            values = {}
            for entry, whole in zip(map(access.entries.__getitem__, bucket), wholes, strict=True):
                if whole is None:
                    whole = torch.zeros(entry.shape, dtype=entry.dtype, device=access.ranks.device)
                change(entry, whole_piece(whole, access.ranks))
                values[entry] = whole
            assign(access.source, values)

    def in_place(self, positions: Sequence[int], change: Change) -> None:
        """Change this rank's pieces of some entries, making them where there are none."""
        access, spread = self.access, self._spread.resolve()
        held = [access.entries[at] for at in positions if access.entries[at].slot]
        for entry, pieces, copies in writing(access.source, held):
            for piece in pieces:
                change(entry, piece)
            for copy in copies:
                if copy.placement == pieces[0].placement:
                    copy.tensor.copy_(pieces[0].tensor)
        # A working copy that holds more than this rank's master needs the other ranks' new values too.
        for bucket, wholes in self.gather.buckets([at for at in positions if spread[at]]):
            entries = [access.entries[at] for at in bucket]
            for copies, whole in zip(access.source.copies(entries), wholes, strict=True):
                for copy in copies:
                    assert whole is not None
                    store(copy, whole)


def writing(source: Source, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Pieces, Pieces]]:
    """Each entry with its writable pieces and their copies. The source is told before the first and after the last."""
    if entries:
        source.open(entries)
        yield from zip(entries, source.pieces(entries), source.copies(entries), strict=True)
        source.written(entries)


def apart_from(access: Access, values: Mapping[Entry, torch.Tensor]) -> dict[Entry, torch.Tensor]:
    """The values, with a copy for each that lies in the memory which is about to be written, as in a swap."""
    pieces = (piece for some in (*access.pieces, *access.source.copies(access.entries)) for piece in some)
    written = {_storage_of(piece.values) for piece in pieces} - {None}
    return {entry: value.clone() if _storage_of(value) in written else value for entry, value in values.items()}


def _storage_of(tensor: torch.Tensor) -> int | None:
    """A subclass may have none, as the result of a functional collective does."""
    return tensor.untyped_storage().data_ptr() if type(tensor) in (torch.Tensor, torch.nn.Parameter) else None


def assign(source: Source, values: Mapping[Entry, torch.Tensor]) -> None:
    """Replace values, given whole and alike on every rank. Nothing is communicated."""
    replace(source, values, lambda entry, piece: store(piece, values[entry]))


def replace(source: Source, entries: Iterable[Entry], fill: Change) -> None:
    """Replace values by what `fill` writes into each piece that holds them. Nothing is communicated."""
    for entry, pieces, copies in writing(source, [entry for entry in entries if entry.slot]):
        for piece in (*pieces[:1], *copies):
            fill(entry, piece)
        for piece in pieces[1:]:
            piece.tensor.zero_()


def store(piece: Piece, whole: torch.Tensor) -> None:
    """Give a piece its part of a full value."""
    factor = piece.scale / piece.placement.addends
    for pair in piece.placement.pairs(piece.tensor, whole):
        for mine, value in (pair,) if factor == 1 else in_step(*pair):
            mine.copy_(value if factor == 1 else scaled(value.to(mine.device), factor))


def zero(entry: Entry, piece: Piece) -> None:
    piece.tensor.zero_()


def scale(factors: Mapping[Entry, float]) -> Change:
    return lambda entry, piece: piece.tensor.mul_(factors[entry])


def clip_value(limit: float) -> Change:
    def change(entry: Entry, piece: Piece) -> None:
        bound = min(limit * piece.scale, torch.finfo(piece.tensor.dtype).max)
        piece.tensor.clamp_(-bound, bound)

    return change


def mask(masks: Mapping[Entry, torch.Tensor]) -> Change:
    def change(entry: Entry, piece: Piece) -> None:
        for pair in piece.placement.pairs(piece.tensor, masks[entry].expand(entry.shape)):
            for mine, keep in in_step(*pair):
                mine.masked_fill_(moved(keep.logical_not(), mine.device), 0)

    return change


def noise(std: float, seed: int) -> Change:
    return lambda entry, piece: add_noise(piece, std, key_of("noise", entry.name, seed))
