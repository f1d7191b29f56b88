"""Ranks agree on a call through the c10d store, before any collective can pair with one of the engine's.

A round has three keys. Each rank appends its ballot to `ballots` and increments `count`. The last to arrive sets
`verdict`, which the others wait for. A rank that runs out of time sets a verdict that aborts the round instead;
`compare_set` decides which came first. Every rank passes through every round, and steps over those that were aborted
without it, so a lone call leaves no rank out of step.
A round that all were in shows that all have left the earlier ones. The first to arrive in the next deletes those, since
it has to wait anyway.
"""

from __future__ import annotations

import contextlib
import functools
import json
import operator
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from gradtap.errors import GradtapWarning, RankMismatchError
from gradtap.text import name_ranks

WARN_AFTER = 5.0
"""Seconds until a waiting rank says whom it is waiting for."""

_MEND = "gradtap's calls are collective: make the call on every rank, and put only the logging under `if rank == 0`."


class Ballot(NamedTuple):
    """What one rank is about to do."""

    request: str
    """The call and its arguments, in words."""
    moment: str
    """The attachment, the step and the backward count, in words."""
    detail: str = ""
    """A digest of whatever else must be the same on all ranks."""
    error: Sequence[str] = ()
    """The class name and message of what went wrong on this rank."""
    masks: Sequence[str] = ()
    """Hexadecimal bit masks, to be joined over the ranks with OR."""
    payloads: Sequence[str] = ()
    """Texts for all ranks to read."""


class Verdict(NamedTuple):
    """The outcome of a round, which is the same on all ranks."""

    masks: Sequence[str] = ()
    mismatch: str = ""
    error: Sequence[str] = ()
    same_moment: bool = True
    absent: Sequence[int] = ()
    """The ranks that had not come when the round was aborted. They step over it."""
    payloads: Sequence[Sequence[str]] = ()
    """For each of a ballot's payloads, that of every rank."""


class Channel:
    """One rank's end of the agreement among `ranks`, which are global ranks."""

    def __init__(self, store: dist.Store, rank: int, ranks: Sequence[int]) -> None:
        self._rank, self._ranks = rank, ranks
        # A store can outlive its process group, with the last round still in it.
        epoch = store.add(f"gradtap/epoch/{rank}", 1)
        self._store: Any = dist.PrefixStore(f"gradtap/{epoch}", store)
        self._round = 0
        self._complete = self._swept = 1
        """The last round that all ranks were in, and the first whose keys may still exist."""

    def agree(self, ballot: Ballot, timeout: float) -> Verdict:
        """Wait for all ranks' ballots. Raises `RankMismatchError` if some do not come within `timeout` seconds."""
        line = f"{self._rank} {json.dumps(ballot)}\n"
        try:
            while True:
                self._round += 1
                verdict = Verdict(*json.loads(self._vote(line) or self._await(ballot, timeout)))
                if self._rank not in verdict.absent:
                    break
        except RuntimeError as error:
            raise RankMismatchError(
                f"{ballot.request} cannot reach the other ranks: the process that hosts the c10d store has probably "
                f"exited ({str(error).splitlines()[0]})."
            ) from error
        if verdict.absent:
            raise RankMismatchError(
                f"{self._describe(ballot)} was not joined by {name_ranks(verdict.absent)} within {timeout:g} s. "
                f"{_MEND} If they were only slow, attach with a longer timeout=."
            )
        self._complete = self._round
        return verdict

    def _vote(self, line: str) -> bytes | None:
        """Cast the ballot. The last rank to do so gets the verdict at once."""
        self._store.append(self._key("ballots"), line)
        count = self._store.add(self._key("count"), 1)
        finished, self._swept = range(self._swept, self._complete), self._complete
        for old in finished if count == 1 else ():
            for name in ("ballots", "count", "verdict"):
                self._store.delete_key(f"{old}/{name}")
        return self._settle(judge(self._ballots())) if count == len(self._ranks) else None

    def _await(self, ballot: Ballot, timeout: float) -> bytes:
        deadline, key = time.monotonic() + timeout, self._key("verdict")
        with contextlib.suppress(RuntimeError):  # a time-out; a lost store raises again below
            self._store.wait([key], timedelta(seconds=max(min(WARN_AFTER, timeout), 0.001)))
            return self._read(key)
        try:
            if timeout > WARN_AFTER and (absent := self._absent()):
                warnings.warn(
                    f"{self._describe(ballot)} has waited {WARN_AFTER:g} s for {name_ranks(absent)}, and gives up "
                    f"after {timeout:g} s. {_MEND}",
                    GradtapWarning,
                    stacklevel=2,
                )
            # Polling leaves room for signals, which a blocking wait would hold back.
            while time.monotonic() < deadline and not self._store.check([key]):
                time.sleep(0.02)
        finally:
            absent = self._absent()
            verdict = self._settle(Verdict(absent=absent) if absent else judge(self._ballots()))
        return verdict

    def _describe(self, ballot: Ballot) -> str:
        return f"{ballot.request} on rank {self._rank} ({ballot.moment})"

    def _key(self, name: str) -> str:
        return f"{self._round}/{name}"

    def _read(self, key: str) -> bytes:
        """A key that exists. `get` would take two round trips, as it waits first; this comparison never matches."""
        return bytes(self._store.compare_set(key, "?", "?"))

    def _settle(self, verdict: Verdict) -> bytes:
        settled = bytes(self._store.compare_set(self._key("verdict"), "", json.dumps(verdict)))
        self._store.set(self._key("verdict"), settled)  # without libuv, torch 2.5's store wakes waiters only on `set`
        return settled

    def _ballots(self) -> list[tuple[Ballot, list[int]]]:
        """The distinct ballots so far, each with the ranks that cast it."""
        voters = defaultdict(list)
        for line in self._read(self._key("ballots")).decode().splitlines():
            rank, body = line.split(" ", 1)
            voters[body].append(int(rank))
        return [(Ballot(*json.loads(body)), ranks) for body, ranks in voters.items()]

    def _absent(self) -> list[int]:
        return sorted(set(self._ranks).difference(*(ranks for _, ranks in self._ballots())))


def judge(ballots: Sequence[tuple[Ballot, list[int]]]) -> Verdict:
    """Different requests come first, since an error on some ranks usually follows from them."""
    if len(asked := _regroup(ballots, "{0.request} ({0.moment})")) > 1:
        told = "; ".join(f"{name_ranks(ranks)}: {request}" for request, ranks in asked[:4])
        failures = "".join(f"\nOn {name_ranks(ranks)}: {ballot.error[1]}" for ballot, ranks in ballots if ballot.error)
        return Verdict(
            mismatch=f"the ranks made different calls. {told}. All ranks must make the same calls, with the same "
            f"arguments, at the same point of the step.{failures[:2000]}",
            same_moment=len({ballot.moment for ballot, _ in ballots}) == 1,
        )
    for ballot, _ in ballots:
        if ballot.error:
            failed = [rank for other, ranks in ballots if other.error == ballot.error for rank in ranks]
            return Verdict(error=(ballot.error[0], f"on {name_ranks(failed)}: {ballot.error[1]}"))
    if len(camps := _regroup(ballots, "{0.detail}")) > 1:
        return Verdict(
            mismatch=f"{ballots[0][0].request} was given different parameters or values on "
            f"{' and on '.join(name_ranks(ranks) for _, ranks in camps[:4])}. All ranks must pass the same ones: "
            "broadcast what was computed from local data or drawn at random."
        )
    columns = zip(*(ballot.masks for ballot, _ in ballots), strict=True)
    masks = [hex(functools.reduce(operator.or_, (int(mask, 16) for mask in column))) for column in columns]
    # By rank, not by arrival, so that sums of them round alike in every run.
    carried = sorted((rank, ballot.payloads) for ballot, ranks in ballots if ballot.payloads for rank in ranks)
    return Verdict(masks, payloads=list(zip(*(texts for _, texts in carried), strict=True)))


def _regroup(ballots: Sequence[tuple[Ballot, list[int]]], template: str) -> list[tuple[str, list[int]]]:
    groups: dict[str, list[int]] = defaultdict(list)
    for ballot, ranks in ballots:
        groups[template.format(ballot)] += ranks
    return sorted(groups.items(), key=lambda group: min(group[1]))
