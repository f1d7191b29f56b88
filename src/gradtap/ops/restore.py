"""From a saved file into a source. Each rank reads its own part, and nothing moves between ranks."""

from __future__ import annotations

from gradtap.comm.call import Call
from gradtap.errors import BadValueError, UnknownNameError
from gradtap.kernels.blocks import scaled
from gradtap.kernels.positions import located
from gradtap.layout.catalog import Entry
from gradtap.layout.pieces import Piece
from gradtap.ops.edit import replace
from gradtap.ops.save import Saved
from gradtap.sources.access import Access


class Restore:
    """Make it inside the call, which checks names and shapes, and `finish` it afterwards."""

    def __init__(self, call: Call, access: Access, saved: Saved) -> None:
        self._access, self._saved = access, saved
        saved.require_unchanged()
        for entry in access.entries:
            if entry.name not in saved:
                raise UnknownNameError(
                    f"{saved.path} has no parameter called {entry.name!r}. Narrow this side with select(*saved)."
                )
            if (shape := saved.shape_of(entry.name)) not in (None, entry.shape):
                raise BadValueError(
                    f"{saved.path} holds {entry.name!r} in the shape {shape}, and the model has {entry.shape}. Leave "
                    "it out with select(...)."
                )
        self._stored = [saved.shape_of(entry.name) is not None for entry in access.entries]
        call.require_same((saved.metadata, self._stored))

    def finish(self) -> None:
        """What was saved as None counts as zeros, and stays None where it is None here too."""
        access = self._access
        access.require_creatable(self._stored)
        rows = zip(access.entries, access.present, self._stored, strict=True)
        replace(access.source, [entry for entry, here, there in rows if here or there], self._fill)

    def _fill(self, entry: Entry, piece: Piece) -> None:
        if self._saved.shape_of(entry.name) is None:
            piece.tensor.zero_()
            return
        factor = piece.scale / piece.placement.addends
        for mine, place in located(piece.values, piece.placement):
            values = self._saved.read_view(entry.name, place).to(mine.device)
            mine.copy_(values if factor == 1 else scaled(values, factor))
