"""Pieces that gradtap owns."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence

import torch

from gradtap.comm.call import Access, Call
from gradtap.errors import UnknownNameError
from gradtap.layout.catalog import Entry
from gradtap.layout.pieces import Piece, Pieces, Source, is_reduced
from gradtap.layout.placement import Placement
from gradtap.ops.gather import Gather


class Stored(Source):
    """A copy of some entries of another source, laid out as they are there. It knows them by name."""

    def __init__(self, source: Source, entries: Sequence[Entry], device: torch.device) -> None:
        self.kind, self._device = source.kind, device
        self.origin: Callable[[], object] = lambda: None
        """The model that it was taken of, so that it can be used with a later attachment to the same one."""
        self.values: dict[str, Pieces] = dict.fromkeys((entry.name for entry in entries), ())
        self._homes = {entry.name: source.home(entry) for entry in entries if entry.slot}

    @classmethod
    def verbatim(cls, source: Source, entries: Sequence[Entry], device: torch.device) -> Stored:
        """The pieces as they are, in their own dtype and scale. Needs no communication."""
        stored = cls(source, entries, device)
        for entry, pieces in zip(entries, source.pieces(entries), strict=True):
            stored.values[entry.name] = [dataclasses.replace(piece, values=piece.tensor.clone()) for piece in pieces]
        return stored

    def require_readable(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if entry.name not in self.values:
                raise UnknownNameError(
                    f"the snapshot does not hold {entry.name!r}. Use select(...) to narrow the call to what it holds."
                )

    def pieces(self, entries: Sequence[Entry]) -> list[Pieces]:
        return [self.values[entry.name] for entry in entries]

    def home(self, entry: Entry) -> Placement:
        return self._homes[entry.name]

    @torch.inference_mode(False)
    def open(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if not self.values[entry.name]:
                home = self.home(entry)
                zeros = torch.zeros(home.local_shape, dtype=entry.dtype, device=self._device)
                self.values[entry.name] = [Piece(zeros, home)]


class TakeSnapshot:
    """Makes a reduced, unscaled copy that takes one shard's memory."""

    @torch.inference_mode(False)  # or the copy could not be edited outside that mode
    def __init__(self, call: Call, access: Access, device: torch.device, model: object) -> None:
        self._gather, self._device = Gather(call, access), device
        self._stored = Stored(access.source, access.entries, device)
        self._stored.origin = weakref.ref(model)
        for entry, pieces in zip(access.entries, access.pieces, strict=True):
            if pieces and is_reduced(pieces):
                self._stored.values[entry.name] = [Piece(pieces[0].unscaled(entry.dtype), pieces[0].placement)]

    @torch.inference_mode(False)
    def finish(self) -> Stored:
        access = self._gather.access
        for bucket, wholes in self._gather.buckets([at for at, wait in enumerate(access.unreduced) if wait]):
            for entry, whole in zip(map(access.entries.__getitem__, bucket), wholes, strict=True):
                if entry.slot and whole is not None:
                    home = self._stored.home(entry)
                    self._stored.values[entry.name] = [Piece(home.take(whole).to(self._device), home)]
        return self._stored
