"""The sketch of a source. It is linear, so even what the ranks have not reduced yet is sketched where it lies."""

from __future__ import annotations

import torch

from gradtap.comm.call import Call
from gradtap.kernels.sketch import Term, sketches
from gradtap.sources.access import Access

MAX_SIZE = 1 << 24


class Sketch:
    """One sketch of all entries, or with `apart` a row for each. Make it inside the call, and then `finish` it."""

    def __init__(self, call: Call, access: Access, size: int, seed: int, *, apart: bool = False) -> None:
        call.require_same((size, seed))
        self._ranks = access.ranks
        terms = [
            Term(at if apart else 0, entry.name, piece)
            for at, (entry, pieces) in enumerate(zip(access.entries, access.pieces, strict=True))
            for piece in pieces
            if entry.speaks_for(piece.placement)
        ]
        self._own = sketches(terms, len(access.entries) if apart else 1, size, seed, self._ranks.device)

    def finish(self) -> torch.Tensor:
        return self._ranks.sum(self._own)
