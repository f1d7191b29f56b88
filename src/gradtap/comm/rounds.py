"""The keys that the agreement keeps in the c10d store.

A *round* has three keys. Each rank appends its proposal to `proposals` and increments `count`, and then waits for
`verdict`. One rank writes that: the last to arrive, or the first to run out of time, which *closes* the round by adding
a large number to `count`. No other rank needs the proposals, so the load on the store is linear in the ranks.

A *generation* is the rounds of one set of processes. The store can outlive those: torchrun's agent keeps it across
restarts, with whatever the last attempt had written when it died. The attempt's number is of no help, since each node
counts its own, and none counts a change of membership (https://github.com/pytorch/pytorch/issues/135712). So each rank
leaves a mark in the generation that it enters, and a rank that finds its mark there already begins the next one.
"""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from gradtap.catching import catching
from gradtap.comm.proposals import Proposal, Verdict, Votes

_CLOSED = 1 << 32
_MISSING = "?"


class Generation:
    """Enters the newest generation that no earlier process of this rank was in. `ranks` are global ranks."""

    def __init__(self, store: dist.Store, rank: int, ranks: Sequence[int]) -> None:
        # A restart can change the members, and a round that was full for the old ones is not for the new.
        members = hashlib.blake2b(json.dumps(list(ranks)).encode(), digest_size=4).hexdigest()
        self._store: Any = store
        self._newest = f"gradtap/{members}/generation"
        number = int(self._store.compare_set(self._newest, "", "1"))
        while store.add(f"gradtap/{members}/{number}/entered/{rank}", 1) > 1:
            number = int(self._store.compare_set(self._newest, str(number), str(number + 1)))
        self._number, self._size = number, len(ranks)
        self._rounds = dist.PrefixStore(f"gradtap/{members}/{number}", store)

    def is_superseded(self) -> bool:
        return int(_read(self._store, self._newest)) != self._number

    def round(self, number: int) -> Round:
        return Round(self._rounds, number, self._size)


class Round:
    """Each rank either votes in a round or passes it, once."""

    def __init__(self, store: dist.Store, number: int, size: int) -> None:
        self._store: Any = store
        self._size = size
        self._proposals, self._count, self._verdict = f"{number}/proposals", f"{number}/count", f"{number}/verdict"

    def vote(self, rank: int, proposal: Proposal) -> int | None:
        """This rank's place in the order of arrival, from 1. None if the round was closed before it came."""
        self._store.append(self._proposals, f"{rank} {json.dumps(proposal)}\n")
        count = int(self._store.add(self._count, 1))
        return count if count < _CLOSED else None

    def pass_by(self) -> None:
        """Count this rank in a round that was aborted without it."""
        self._store.add(self._count, 1)

    def close(self) -> bool:
        """Let no more ranks in. True if it falls to this rank to write the verdict."""
        return int(self._store.add(self._count, _CLOSED)) - _CLOSED < self._size

    def abandon(self, verdict: Verdict) -> None:
        """End the round from any state. The rank is counted in case it was not yet, and twice does no harm."""
        self._store.add(self._count, _CLOSED + 1)
        self.settle(verdict)

    def all_have_come(self) -> bool:
        """Whether every rank has voted in the round or passed it by now."""
        return int(self._store.add(self._count, 0)) % _CLOSED >= self._size

    def votes(self) -> Votes:
        voters = defaultdict(list)
        if (text := _read(self._store, self._proposals).decode()) != _MISSING:
            for line in text.splitlines():
                rank, body = line.split(" ", 1)
                voters[body].append(int(rank))
        return [(Proposal.parse(body), ranks) for body, ranks in voters.items()]

    def settle(self, verdict: Verdict) -> Verdict:
        """Write the verdict unless there is one, and return the one that holds."""
        settled = bytes(self._store.compare_set(self._verdict, "", json.dumps(verdict)))
        self._store.set(self._verdict, settled)  # Without libuv, torch 2.5's store wakes waiters only on `set`.
        return Verdict.parse(settled)

    def verdict(self) -> Verdict | None:
        """The verdict, if there is one yet."""
        return Verdict.parse(_read(self._store, self._verdict)) if self._store.check([self._verdict]) else None

    def wait(self, seconds: float) -> Verdict | None:
        """Block until there is a verdict, which holds back signals too."""
        with catching(kind=RuntimeError):  # This is a time-out, or a lost store, which raises again at next use.
            self._store.wait([self._verdict], timedelta(seconds=max(seconds, 0.001)))
            return Verdict.parse(_read(self._store, self._verdict))
        return None

    def delete_proposals(self) -> None:
        self._store.delete_key(self._proposals)

    def delete(self) -> None:
        for key in (self._proposals, self._count, self._verdict):
            self._store.delete_key(key)


def _read(store: Any, key: str) -> bytes:
    """`get` would take two round trips, as it waits first. This comparison never matches, and returns the value."""
    return bytes(store.compare_set(key, _MISSING, _MISSING))
