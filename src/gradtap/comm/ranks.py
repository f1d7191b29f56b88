"""A group of ranks, and every collective that gradtap makes."""

from __future__ import annotations

import ctypes
import json
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradtap.comm.agreement import Channel
from gradtap.comm.proposals import Proposal, Verdict
from gradtap.internals import C10d
from gradtap.kernels.blocks import moved

# Attachments on one group share its channel, so that calls on different models meet and are told apart.
_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


class Ranks:
    """The ranks of `group`; with None, this process alone. `device` is where the model computes."""

    is_engines = True
    """Whether its collectives go over the engine's process group, and its agreements through the store."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group = group
        self.members: list[int] = [0] if group is None else dist.get_process_group_ranks(group)
        """The global rank of each member."""
        self.size = len(self.members)
        self.rank = 0 if group is None else dist.get_rank(group)
        self.backend = "" if group is None else str(dist.get_backend(group))
        self.device = torch.device("cpu") if self.backend == "gloo" else device
        """Where tensors must lie to be sent."""
        if self.backend == "nccl" and device.type != "cuda":
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.has_peers = self.size > 1 and self.backend != "fake"
        """False also for torch's fake process group, which stands for ranks that do not exist."""

    def agree(self, proposal: Proposal, timeout: float) -> Verdict:
        if self.group is None or not self.has_peers:
            return Verdict(proposal.masks, error=proposal.error)
        if self.group not in _channels:
            store = C10d.store_of(C10d.module())(self.group)
            _channels[self.group] = Channel(store, self.members[self.rank], self.members)
        return _channels[self.group].agree(proposal, timeout)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks, on their device. May reuse `tensor`."""
        return self._all_reduce(tensor, dist.ReduceOp.SUM)

    def max(self, tensor: torch.Tensor) -> torch.Tensor:
        """Like `sum`. Backends differ on NaN, so pass none."""
        return self._all_reduce(tensor, dist.ReduceOp.MAX)

    def all_gather_(self, rows: torch.Tensor) -> None:
        """Fill in the other ranks' rows of a contiguous tensor with one row for each rank."""
        if self.size > 1:
            # NCCL gathers in place; other backends make no such promise.
            mine = rows[self.rank] if self.device.type == "cuda" else rows[self.rank].clone()
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            gather(rows.view(-1), mine, group=self.group)

    def broadcast_(self, parts: Sequence[tuple[int, torch.Tensor]]) -> None:
        """Send each tensor from the rank that it is paired with to all others. The transfers overlap."""
        if self.size > 1:
            works = [dist.broadcast(part, self.members[owner], self.group, async_op=True) for owner, part in parts]
            for work in filter(None, works):
                work.wait()

    def combine_(self, table: torch.Tensor, sums: int) -> None:
        """In place: the first rows become their sums over the ranks, and the others their maxima."""
        for rows, reduce in (table[:sums], self.sum), (table[sums:], self.max):
            if len(rows) and (reduced := reduce(rows)) is not rows:
                rows.copy_(reduced)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON value; equal values come once."""
        data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        width = int(self.max(torch.tensor([len(data)])))
        rows = torch.full((self.size, width), ord(" "), dtype=torch.uint8, device=self.device)
        rows[self.rank, : len(data)] = data
        self.all_gather_(rows)
        received = rows.cpu() if self.has_peers else data[None]
        return list(map(json.loads, dict.fromkeys(ctypes.string_at(row.data_ptr(), len(row)) for row in received)))

    def from_each(self, value: Any) -> list[Any]:
        """Every rank's JSON value, by rank."""
        return [theirs for _, theirs in self.exchange((self.rank, value))]

    def exchange_pairwise(self, values: Sequence[Any]) -> list[Any]:
        """Send each rank the JSON value at its index, and return what each has sent to this one."""
        texts = [json.dumps(value).encode() for value in values]
        if self.size == 1:
            return [json.loads(texts[0])]
        sent = list(map(len, texts))
        sizes = torch.empty(self.size, dtype=torch.int64, device=self.device)
        dist.all_to_all_single(sizes, torch.tensor(sent, device=self.device), group=self.group)
        coming = sizes.tolist()
        data = torch.frombuffer(bytearray().join(texts), dtype=torch.uint8).to(self.device)
        received = data.new_empty(sum(coming))
        dist.all_to_all_single(received, data, coming, sent, group=self.group)
        return [json.loads(ctypes.string_at(part.data_ptr(), len(part))) for part in received.cpu().split(coming)]

    def transfer(
        self, sends: Mapping[int, torch.Tensor] | None = None, receives: Mapping[int, torch.Tensor] | None = None
    ) -> None:
        """Send tensors to some ranks and fill others from some, all at once. Only those ranks take part."""
        operations = [
            dist.P2POp(operation, tensor, self.members[peer], self.group)
            for operation, some in ((dist.isend, sends), (dist.irecv, receives))
            for peer, tensor in (some or {}).items()
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()

    def _all_reduce(self, tensor: torch.Tensor, op: Any) -> torch.Tensor:
        if self.size > 1:
            tensor = moved(tensor, self.device)
            dist.all_reduce(tensor, op, self.group)
        return tensor
