"""Values that gradtap owns: snapshots, and what `keep` holds."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

from gradtap.errors import BadValueError, UnknownNameError
from gradtap.layout.catalog import Catalog, Entry
from gradtap.layout.pieces import Piece, Pieces
from gradtap.layout.placement import Placement
from gradtap.sources.base import Origin, Source


class Stored(Source):
    """Room for a copy of some entries of another source, laid out as they are there.

    It knows its entries by name and remembers its origin, so it stays what it is while the training goes on.
    """

    noun = "snapshot"

    def __init__(self, source: Source, entries: Sequence[Entry], device: torch.device) -> None:
        self.kind, self._device = source.kind, device
        self._origin, self._model = source.origin(), weakref.ref(source.model())
        self.make_room(source, entries)

    def make_room(self, source: Source, entries: Sequence[Entry]) -> None:
        self.values: dict[str, Pieces] = dict.fromkeys((entry.name for entry in entries), ())
        self._shapes = {entry.name: entry.shape for entry in entries}
        self._homes = {entry.name: source.home(entry) for entry in entries if entry.slot}

    def origin(self) -> Origin:
        return self._origin

    def model(self) -> object:
        return self._model()

    def entries(self, catalog: Catalog) -> list[Entry]:
        return [entry for entry in catalog.entries if entry.name in self.values]

    def require_readable(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if entry.name not in self.values:
                raise UnknownNameError(
                    f"the snapshot does not hold {entry.name!r}. Use select(...) to narrow the call to what it holds."
                )
            if (shape := self._shapes[entry.name]) != entry.shape:
                raise BadValueError(
                    f"the snapshot holds {entry.name!r} in the shape {shape}, and the model now has {entry.shape}. "
                    "Leave it out with select(...), or take a new snapshot."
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
