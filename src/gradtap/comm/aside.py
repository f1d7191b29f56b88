"""The same ranks over connections of their own, for a thread that works beside the training.

Nothing here can pair with a collective of the engine's, whatever the order. It does not use NCCL, since two
threads that launch NCCL kernels in different orders on different ranks can deadlock.
"""

from __future__ import annotations

import ctypes
import functools
import json
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradtap.comm.ballots import Ballot, Verdict
from gradtap.comm.ranks import Ranks
from gradtap.comm.tree import Tree
from gradtap.errors import RankMismatchError
from gradtap.internals import C10d


class RanksAside(Ranks):
    """Any thread may read its attributes. One thread alone calls its methods.

    A ballot's `moment` is a JSON list, which grows from call to call. A rank may leave moments out.
    """

    piggybacks = False

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        super().__init__(group, device)
        self.device = device
        self._store = C10d.store_of(C10d.module())(group) if group and self.has_peers else None
        self._tree: Any = None

    def open(self, name: str) -> None:
        """`name` tells these connections from all others that the store has seen, and is alike on all ranks."""
        if self._store is not None:
            self._tree = Tree(dist.PrefixStore(name, self._store), self.rank, self.size)

    def close(self) -> None:
        if self._tree:
            self._tree.close()

    def agree(self, ballot: Ballot, timeout: float) -> Verdict:
        """The ranks at the earliest moment give it up, and the others wait for their next call."""
        if not self.has_peers:
            return Verdict(ballot.masks, error=ballot.error)
        own = json.loads(ballot.moment)
        while True:
            votes = self.exchange([own, ballot.request, ballot.detail, ballot.error, ballot.masks])
            moments, requests, details, errors, masks = zip(*votes, strict=True)
            if own == min(moments):
                break
        if own != max(moments):
            raise RankMismatchError(f"some ranks did not get to {ballot.request} at this step.")
        if error := next(filter(None, errors), ()):
            return Verdict(error=error)
        if len({*zip(requests, details, map(len, masks), strict=True)}) > 1:
            raise RankMismatchError(f"the ranks differ in what they pass to {ballot.request}.")
        joined = (functools.reduce(operator.or_, (int(mask, 16) for mask in some)) for some in zip(*masks, strict=True))
        return Verdict(list(map(hex, joined)))

    def exchange(self, value: Any) -> list[Any]:
        lines = json.dumps(value).encode()
        return list(map(json.loads, (self._tree.combine(lines, _distinct) if self.has_peers else lines).splitlines()))

    def all_gather_(self, rows: torch.Tensor) -> None:
        rows[: self.rank].zero_()
        rows[self.rank + 1 :].zero_()
        self.sum(rows.view(-1).view(torch.uint8))

    def broadcast_(self, parts: Sequence[tuple[int, torch.Tensor]]) -> None:
        for owner, part in parts:
            part.copy_(self.sum(part if owner == self.rank else torch.zeros_like(part)))

    def _all_reduce(self, tensor: torch.Tensor, op: Any) -> torch.Tensor:
        if not self.has_peers or not tensor.numel():
            return tensor

        def unpacked(data: bytes) -> torch.Tensor:
            return torch.frombuffer(bytearray(data), dtype=tensor.dtype)

        def merge(parts: Sequence[bytes]) -> bytes:
            return _packed(
                functools.reduce(torch.add if op == dist.ReduceOp.SUM else torch.maximum, map(unpacked, parts))
            )

        return tensor.copy_(unpacked(self._tree.combine(_packed(tensor), merge)).view(tensor.shape))


def _packed(tensor: torch.Tensor) -> bytes:
    host = tensor.cpu().contiguous()
    return ctypes.string_at(host.data_ptr(), host.nbytes)


def _distinct(parts: Sequence[bytes]) -> bytes:
    return b"\n".join(dict.fromkeys(line for part in parts for line in part.splitlines()))
