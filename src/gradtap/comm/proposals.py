"""What each rank says of its call, and the verdict that follows from what all have said.

Every rank reads the verdict, so apart from the payloads, which have a limit of their own, it must not grow with the
number of ranks.
"""

from __future__ import annotations

import functools
import json
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gradtap.comm.clock import Time, are_in_step
from gradtap.text import name_ranks, plural


class Proposal(NamedTuple):
    """What one rank is about to do."""

    request: str
    """The call and its arguments, in words."""
    moment: str
    """The attachment and the point within the step, in words."""
    detail: str = ""
    """A digest of whatever else must be the same on all ranks."""
    error: Sequence[str] = ()
    """The class name and message of what went wrong on this rank."""
    masks: Sequence[str] = ()
    """Hexadecimal bit masks, to be joined over the ranks with OR."""
    payloads: Sequence[str] = ()
    """Texts for all ranks to read."""
    time: Time | None = None
    """The step, as the attachment's clock tells it."""
    optional: bool = False
    """True for a monitor's call, which all ranks make at a fixed point of a step, and do without if it fails."""
    left_by: int | None = None
    """If the call reads what this rank's last step left, the number of collectives before that step ended."""

    @classmethod
    def parse(cls, text: str) -> Proposal:
        proposal = cls(*json.loads(text))
        return proposal._replace(time=Time(*proposal.time)) if proposal.time else proposal

    @property
    def when(self) -> str:
        return f"{self.moment}, {plural(self.time.steps, 'step')} after attaching" if self.time else self.moment


Votes = Sequence[tuple[Proposal, list[int]]]
"""The distinct proposals of a round, each with the ranks that cast it."""


class Verdict(NamedTuple):
    """The outcome of a round, which is the same on all ranks."""

    masks: Sequence[str] = ()
    mismatch: str = ""
    error: Sequence[str] = ()
    same_moment: bool = True
    absent: str = ""
    """If the round was aborted, the ranks that had not come, in words."""
    payloads: Sequence[Sequence[str]] = ()
    """For each of a proposal's payloads, that of every rank."""
    steps: int = 0
    """If the ranks made the same call, the most steps that any of them has counted."""
    only_optional: bool = False
    """Whether the round failed for the optional calls alone. The other calls go on into the next round."""
    given_up: Sequence[Time] = ()
    """For each attachment, the latest time at which a call was given up in this round."""

    @classmethod
    def parse(cls, text: bytes) -> Verdict:
        verdict = cls(*json.loads(text))
        return verdict._replace(given_up=[Time(*time) for time in verdict.given_up])


def judge(votes: Votes) -> Verdict:
    """The verdict of a round that all ranks were in."""
    proposals = [proposal for proposal, _ in votes]
    times = [proposal.time for proposal in proposals if proposal.time]
    same_moment = len({proposal.moment for proposal in proposals}) == 1 and are_in_step(times)
    if not same_moment or len({(proposal.request, proposal.optional) for proposal in proposals}) > 1:
        optional = [proposal for proposal in proposals if proposal.optional]
        return Verdict(
            mismatch=_tell_apart(votes),
            same_moment=same_moment,
            only_optional=bool(optional),
            given_up=_latest(optional),
        )
    return _join(votes)._replace(steps=max((time.steps for time in times), default=0))


def abort(votes: Votes, absent: str, *, only_optional: bool) -> Verdict:
    """The verdict of a round in which a rank has run out of time."""
    failed = (proposal for proposal, _ in votes if proposal.optional or not only_optional)
    return Verdict(absent=absent, only_optional=only_optional, given_up=_latest(failed))


def _join(votes: Votes) -> Verdict:
    """The verdict on proposals that are all for the same call."""
    for proposal, _ in votes:
        if proposal.error:
            failed = [rank for other, ranks in votes if other.error == proposal.error for rank in ranks]
            return Verdict(error=(proposal.error[0], f"on {name_ranks(failed)}: {proposal.error[1]}"))
    if _last_steps_differ(votes):
        return Verdict(
            mismatch=f"{votes[0][0].request} would read what each rank's last step left, and some ranks have left out "
            "the last steps of the others, as happens under Join. Make the call after the next backward."
        )
    if len(camps := _regroup(votes, lambda proposal: proposal.detail)) > 1:
        mend = "broadcast what was computed from local data or drawn at random."
        if votes[0][0].request == "attach()":
            mend = "a pipeline is given as its schedule, and ranks with a model of their own pass group=."
        return Verdict(
            mismatch=f"{votes[0][0].request} was given different parameters or values on "
            f"{' and on '.join(name_ranks(ranks) for _, ranks in camps[:4])}. All ranks must pass the same ones: {mend}"
        )
    columns = zip(*(proposal.masks for proposal, _ in votes), strict=True)
    masks = [hex(functools.reduce(operator.or_, (int(mask, 16) for mask in column))) for column in columns]
    # By rank, not by arrival, so that sums of them round alike in every run.
    carried = sorted((rank, proposal.payloads) for proposal, ranks in votes if proposal.payloads for rank in ranks)
    return Verdict(masks, payloads=list(zip(*(texts for _, texts in carried), strict=True)))


def _tell_apart(votes: Votes) -> str:
    """Different requests come first, since an error on some ranks usually follows from them."""
    asked = _regroup(votes, lambda proposal: f"{proposal.request} ({proposal.when})")
    told = "; ".join(f"{name_ranks(ranks)}: {request}" for request, ranks in asked[:4])
    failures = "".join(f"\nOn {name_ranks(ranks)}: {proposal.error[1]}" for proposal, ranks in votes if proposal.error)
    return (
        f"the ranks made different calls. {told}. All ranks must make the same calls, with the same arguments, at the "
        f"same point of the step.{failures[:2000]}"
    )


def _last_steps_differ(votes: Votes) -> bool:
    """The counts of collectives can be compared only among ranks that agree on the present one."""
    present = {proposal.time.collectives for proposal, _ in votes if proposal.time}
    return len(present) == 1 and len({proposal.left_by for proposal, _ in votes}) > 1


def _latest(proposals: Iterable[Proposal]) -> list[Time]:
    times = sorted(
        (proposal.time for proposal in proposals if proposal.time), key=lambda time: (time.position, time.steps)
    )
    return list({time.label: time for time in times}.values())


def _regroup(votes: Votes, key: Callable[[Proposal], str]) -> list[tuple[str, list[int]]]:
    groups: dict[str, list[int]] = defaultdict(list)
    for proposal, ranks in votes:
        groups[key(proposal)] += ranks
    return sorted(groups.items(), key=lambda group: min(group[1]))
