"""Figures that travel with the agreement, where that is quicker than a collective after it."""

from __future__ import annotations

import base64
import ctypes
from collections.abc import Sequence

import torch

from gradtap.comm.ranks import Ranks

STORE_BYTES = 1 << 17
"""The most that the store is to send for one table. It sends every rank's to every rank, so only few ranks qualify."""


def can_piggyback(ranks: Ranks, figures: int) -> bool:
    """Not on an accelerator, which is to go on working while the ranks agree."""
    return ranks.has_peers and ranks.device.type == "cpu" and 0 < 8 * figures * ranks.size**2 <= STORE_BYTES


class Piggyback:
    """An fp64 table on the host, of one shape on all ranks."""

    def __init__(self, table: torch.Tensor) -> None:
        table = table.contiguous()
        self.text = base64.b64encode(ctypes.string_at(table.data_ptr(), table.nbytes)).decode()
        self.received: Sequence[str] = ()
        """After the agreement, each rank's text."""
        self._shape = table.shape

    def tables(self) -> torch.Tensor:
        """Each rank's table, along the first dimension."""
        data = bytearray().join(map(base64.b64decode, self.received))
        return torch.frombuffer(data, dtype=torch.float64).view(-1, *self._shape)
