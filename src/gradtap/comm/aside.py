"""The same ranks over connections of their own, for a thread that works beside the training.

Nothing here can pair with a collective of the engine's, whatever the order. It uses gloo even under NCCL, since two
threads that launch NCCL kernels in different orders on different ranks can deadlock.
"""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradtap.comm.ballots import Ballot, Verdict
from gradtap.comm.ranks import Ranks
from gradtap.errors import RankMismatchError

CONNECTING = timedelta(seconds=60)

# A rank that dies closes its connections, so this only has to outlast whatever a living one may be doing.
_PATIENCE = timedelta(days=1)


class RanksAside(Ranks):
    """Any thread may read its attributes. One thread alone calls `connect` and the rest.

    A ballot's `moment` is a JSON list, which grows from call to call. A rank may leave moments out.
    """

    piggybacks = False

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        super().__init__(group, device)
        self.device = device
        self._store = dist.distributed_c10d._get_process_group_store(group) if group and self.has_peers else None
        self._gloo: Any = None

    def connect(self, name: str) -> None:
        """`name` tells these connections from all others that the store has seen, and is alike on all ranks."""
        if self._store is not None:
            # A client of the store serves one request at a time, and this one may have to wait.
            store = self._store.clone() if hasattr(self._store, "clone") else self._store
            self._gloo = dist.ProcessGroupGloo(dist.PrefixStore(name, store), self.rank, self.size, CONNECTING)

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

    def all_gather_(self, rows: torch.Tensor) -> None:
        if self.has_peers:
            options, host = dist.distributed_c10d.AllgatherOptions(), rows.cpu()
            options.timeout = _PATIENCE
            self._gloo.allgather([list(host.unbind())], [host[self.rank].clone()], options).wait()
            rows.copy_(host)

    def broadcast_(self, parts: Sequence[tuple[int, torch.Tensor]]) -> None:
        for owner, part in parts:
            part.copy_(self.sum(part if owner == self.rank else torch.zeros_like(part)))

    def _all_reduce(self, tensor: torch.Tensor, op: Any) -> torch.Tensor:
        if self.has_peers:
            options, host = dist.AllreduceOptions(), tensor.cpu().contiguous()
            options.reduceOp, options.timeout = op, _PATIENCE
            self._gloo.allreduce([host], options).wait()
            return tensor.copy_(host)
        return tensor
