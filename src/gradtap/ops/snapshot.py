"""Taking a snapshot."""

from __future__ import annotations

import torch

from gradtap.comm.call import Call
from gradtap.layout.pieces import Piece, is_reduced
from gradtap.ops.gather import Gather
from gradtap.sources.access import Access
from gradtap.sources.stored import Stored


class TakeSnapshot:
    """Makes a reduced, unscaled copy that takes one shard's memory."""

    @torch.inference_mode(False)  # A copy that was made in inference mode could not be edited outside it.
    def __init__(self, call: Call, access: Access, device: torch.device) -> None:
        self._gather, self._device = Gather(call, access), device
        self._stored = Stored(access.source, access.entries, device)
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
