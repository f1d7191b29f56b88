"""The same ranks over connections of their own, for a thread that works beside the training.

Nothing here can pair with a collective of the engine's, whatever the order. It does not use NCCL, since two
threads that launch NCCL kernels in different orders on different ranks can deadlock.
"""

from __future__ import annotations

import ctypes
import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradtap.comm.proposals import Proposal, Verdict
from gradtap.comm.ranks import Ranks
from gradtap.comm.tree import Tree
from gradtap.errors import RankMismatchError
from gradtap.internals import C10d

_TEXT, _TENSOR, _MIXED = b"j", b"t", b"?"


class Moment(NamedTuple):
    """Of a call, by two clocks that grow from one to the next. A rank may leave moments out."""

    by_steps: Sequence[int]
    collectives: int
    since_collective: Sequence[int]
    gradients: int
    """How many the rank has stepped on or thrown away."""
    is_uneven: bool
    """Whether it is known that ranks may leave steps out."""

    def after(self, earlier: Moment) -> Moment:
        return self._replace(
            collectives=self.collectives - earlier.collectives, gradients=self.gradients - earlier.gradients
        )


class BackgroundRanks(Ranks):
    """Any thread may read its attributes. After `open`, one thread alone calls its methods.

    A proposal's `moment` is a `Moment` in JSON.
    """

    is_engines = False

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        super().__init__(group, device)
        self.device = device
        self._store = C10d.store_of(C10d.module())(group) if group and self.has_peers else None
        self._tree: Any = None
        self.is_open = False
        self._agreed = Moment((), 0, (), 0, False)
        self.are_uneven = False
        """Whether equal counts of steps no longer mean the same step. All ranks learn that in the same agreement."""

    def open(self, name: str) -> None:
        """`name` tells these connections from all others that the store has seen, and is alike on all ranks."""
        self.is_open = True
        if self._store is not None:
            self._tree = Tree(dist.PrefixStore(name, self._store), self.rank, self.size)

    def close(self) -> None:
        if self._tree:
            self._tree.close()

    def agree(self, proposal: Proposal, timeout: float) -> Verdict:
        """The ranks at the earliest moment give it up, and the others wait for their next call."""
        if not self.has_peers:
            return Verdict(proposal.masks, error=proposal.error)
        own = (moment := Moment(*json.loads(proposal.moment))).after(self._agreed)
        while True:
            votes = self.exchange([own, proposal.request, proposal.detail, proposal.error, proposal.masks])
            moments, requests, details, errors, masks = zip(*votes, strict=True)
            own_time, *times = self._times([Moment(*one) for one in (own, *moments)])
            if own_time == min(times):
                break
        if own_time != max(times):
            raise RankMismatchError(f"some ranks did not get to {proposal.request} at this step.")
        self._agreed = moment
        if error := next(filter(None, errors), ()):
            return Verdict(error=error)
        if len({*zip(requests, details, map(len, masks), strict=True)}) > 1:
            raise RankMismatchError(f"the ranks differ in what they pass to {proposal.request}.")
        joined = (functools.reduce(operator.or_, (int(mask, 16) for mask in some)) for some in zip(*masks, strict=True))
        return Verdict(list(map(hex, joined)))

    def _times(self, moments: Sequence[Moment]) -> list[tuple[int, ...]]:
        """A script's own messages may set positions apart, and a retried batch the gradients. A lost step does both."""
        steps, positions = (
            [tuple(one.by_steps) for one in moments],
            [(one.collectives, *one.since_collective) for one in moments],
        )
        are_apart = len(set(positions)) > 1 and len({one.gradients for one in moments}) > 1
        self.are_uneven |= any(one.is_uneven for one in moments) or (are_apart and len(set(steps)) == 1)
        return positions if self.are_uneven else steps

    def exchange(self, value: Any) -> list[Any]:
        lines = json.dumps(value).encode()
        return list(map(json.loads, (self._combine(_TEXT, lines, _distinct) if self.has_peers else lines).splitlines()))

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

        return tensor.copy_(unpacked(self._combine(_TENSOR, _packed(tensor), merge)).view(tensor.shape))

    def _combine(self, kind: bytes, data: bytes, merge: Callable[[Sequence[bytes]], bytes]) -> bytes:
        """A rank that fails in the middle of a call comes to the next agreement while the others still send tensors."""

        def merge_alike(parts: Sequence[bytes]) -> bytes:
            is_alike = all(part[:1] == kind for part in parts)
            return kind + merge([part[1:] for part in parts]) if is_alike else _MIXED

        while (result := self._tree.combine(kind + data, merge_alike)) == _MIXED:
            if kind == _TENSOR:
                raise RankMismatchError("another rank has failed in the middle of this step's measuring.")
        return bytes(result[1:])


def _packed(tensor: torch.Tensor) -> bytes:
    host = tensor.cpu().contiguous()
    return ctypes.string_at(host.data_ptr(), host.nbytes)


def _distinct(parts: Sequence[bytes]) -> bytes:
    return b"\n".join(dict.fromkeys(line for part in parts for line in part.splitlines()))
