"""Figures that travel with the agreement, where that is quicker than a collective after it."""

from __future__ import annotations

import base64
import ctypes
from collections.abc import Sequence

import torch

from gradtap.comm.ranks import Ranks

STORE_BYTES = 1 << 17
"""The most that the store is to send for one table. It sends every rank's to every rank, so only few ranks qualify."""


class Piggyback:
    """An fp64 table of one shape on all ranks. It is offered to a call, which takes it along if that pays."""

    def __init__(self, table: torch.Tensor) -> None:
        self._table, self._shape = table, table.shape
        self.received: Sequence[str] = ()
        """After the agreement, each rank's text; or nothing, if it was not taken along."""

    def pays(self, ranks: Ranks) -> bool:
        """Not on an accelerator, which is to go on working while the ranks agree."""
        nbytes = 8 * self._table.numel() * ranks.size**2
        return ranks.has_peers and ranks.is_engines and ranks.device.type == "cpu" and 0 < nbytes <= STORE_BYTES

    def text(self) -> str:
        table = self._table.contiguous()
        return base64.b64encode(ctypes.string_at(table.data_ptr(), table.nbytes)).decode()

    def combined(self, sums: int) -> torch.Tensor:
        """The first rows added up over the ranks, and the maxima of the others."""
        tables = self.tables()
        return torch.cat([tables[:, :sums].sum(0), tables[:, sums:].amax(0)])

    def tables(self) -> torch.Tensor:
        """Each rank's table, along the first dimension."""
        data = bytearray().join(map(base64.b64decode, self.received))
        return torch.frombuffer(data, dtype=torch.float64).view(-1, *self._shape)
