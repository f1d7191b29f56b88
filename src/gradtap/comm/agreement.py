"""Ranks agree on a call through the c10d store, before any collective can pair with one of the engine's.

A call is a vote in the next round (see `rounds`). Every rank goes through every round, and passes those that were
aborted without it, so a lone call leaves no rank out of step. On its way it learns which calls the others have given
up, so that a late rank need not wait for them in its turn.

An *optional* call is a monitor's, and must not hold the training up. It waits briefly and never warns. It never makes
a call fail that is not optional. Once a rank has given it up, that step's optional calls fail at once on all ranks. And
once a rank has stayed away from one, later ones do not wait until that rank is heard from.

The first round of a generation that all ranks are in is only a *greeting*, since some of its proposals may be those of
dead processes. Whoever votes after it has read its verdict, which was written after this rank had voted, and so is
alive. Until all ranks have been in such a later round, the generation may still turn out to be a dead attempt's.

A round that all were in shows that all have left the earlier ones. The first to arrive in the next deletes those, since
it has to wait anyway.
"""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Mapping, Sequence

import torch.distributed as dist

from gradtap.catching import raise_interruption
from gradtap.comm.clock import Time
from gradtap.comm.proposals import Proposal, Verdict, Votes, abort, judge
from gradtap.comm.rounds import Generation, Round
from gradtap.errors import GradtapWarning, RankMismatchError
from gradtap.places import stack_level
from gradtap.text import name_ranks, plural

WARN_AFTER = 5.0
"""Seconds until a waiting rank says whom it is waiting for."""

OPTIONAL_TIMEOUT = 5.0
"""The most seconds that an optional call should be given."""

_GRACE = 2.0
"""Seconds for the rank that is to write a verdict. After them it may be dead, and any rank aborts the round."""

_POLLS_A_SECOND = 2000
"""How often all waiting ranks together ask the store, up to the size at which each asks once a second."""

_GREETING = Proposal("", "")
_UNKNOWN = "some ranks"
_MEND = "gradtap's calls are collective: make the call on every rank, and put only the logging under `if rank == 0`."


class _SupersededError(Exception):
    """Another rank has found that this generation is a dead attempt's."""


class Channel:
    """One rank's end of the agreement among `ranks`, which are global ranks."""

    def __init__(self, store: dist.Store, rank: int, ranks: Sequence[int]) -> None:
        self._store, self._rank, self._ranks = store, rank, ranks
        self._rounds: _Rounds | None = None

    def agree(self, proposal: Proposal, timeout: float) -> Verdict:
        """Wait for all ranks' proposals.

        Raises `RankMismatchError` if some do not come within `timeout` seconds, or are known to be past this call.
        """
        wait = _Wait(proposal, self._rank, timeout)
        try:
            while True:
                if self._rounds is None:
                    generation = Generation(self._store, self._rank, self._ranks)
                    self._rounds = _Rounds(generation, self._rank, self._ranks)
                try:
                    return self._rounds.agree(wait)
                except _SupersededError:
                    self._rounds = None
        except RuntimeError as error:
            raise_interruption(error)
            raise RankMismatchError(
                f"{proposal.request} cannot reach the other ranks: the process that hosts the c10d store has probably "
                f"exited ({str(error).splitlines()[0]})."
            ) from error


class _Wait:
    """One call's time limits, which run on through all the rounds that it votes in, and what it says at each."""

    def __init__(self, proposal: Proposal, rank: int, timeout: float) -> None:
        self.proposal, self._rank = proposal, rank
        self._timeout = timeout
        began = time.monotonic()
        self.deadline, self.warn_at = began + self._timeout, began + WARN_AFTER
        self.may_warn = timeout > WARN_AFTER and not proposal.optional

    def warn(self, absent: str) -> None:
        self.may_warn = False
        warnings.warn(
            f"{self._call()} has waited {WARN_AFTER:g} s for {absent}, and gives up after {self._timeout:g} s. {_MEND}",
            GradtapWarning,
            stacklevel=stack_level(),
        )

    def not_joined(self, absent: str) -> RankMismatchError:
        if self.proposal.optional:
            return RankMismatchError(f"{self._call()} was not joined by {absent} in time.")
        return RankMismatchError(
            f"{self._call()} was not joined by {absent} within {self._timeout:g} s. {_MEND} If they were only slow, "
            "attach with a longer timeout=."
        )

    def require_not_given_up(self, given_up: Mapping[str, Time]) -> None:
        """Within its own step, only an optional call is known to be lost. The others may yet repeat any other."""
        now = self.proposal.time
        if now is None or (latest := given_up.get(now.label)) is None:
            return
        if self.proposal.optional and latest.has_reached(now):
            raise RankMismatchError(f"{self._call()} comes too late: the ranks have given it up.")
        if latest.is_ahead_of(now):
            raise RankMismatchError(
                f"{self._call()} comes too late: other ranks are already {plural(latest.steps, 'step')} after "
                f"attaching. {_MEND} If this rank was only slow, attach with a longer timeout=."
            )

    def _call(self) -> str:
        return f"{self.proposal.request} on rank {self._rank} ({self.proposal.when})"


class _Rounds:
    """One rank's way through the rounds of a generation."""

    def __init__(self, generation: Generation, rank: int, ranks: Sequence[int]) -> None:
        self._generation, self._rank, self._ranks = generation, rank, ranks
        self._next = 1
        self._complete = self._swept = 1
        """The last round that all ranks were in, and the first whose keys may still exist."""
        self._greeted = self._confirmed = False
        """Whether all ranks have been in one round, and in a second."""
        self._after_abort = False
        """Whether the last round was aborted, so that the next ones may have been too."""
        self._given_up: dict[str, Time] = {}
        """For each attachment, the latest time at which a call was given up since the ranks last made one together."""
        self._unanswered: Round | None = None
        """The round in which an optional call ran out of time, for as long as some rank has not come to it."""

    def agree(self, wait: _Wait) -> Verdict:
        while True:
            self._pass_aborted()
            wait.require_not_given_up(self._given_up)
            greeted, current = self._greeted, self._generation.round(self._next)
            try:
                verdict, was_in = self._vote(current, wait.proposal if greeted else _GREETING, wait)
            except _SupersededError:
                raise  # The others in this round are to follow, not to fail.
            except BaseException:
                self._abandon(current)
                raise
            self._leave(current, verdict)
            if not was_in or (verdict.only_optional and not wait.proposal.optional):
                continue
            if verdict.absent:
                raise wait.not_joined(verdict.absent)
            if greeted:
                return verdict

    def _pass_aborted(self) -> None:
        """A round that has a verdict without this rank's vote can only have been aborted."""
        while self._after_abort and (verdict := (current := self._generation.round(self._next)).verdict()):
            current.pass_by()
            self._leave(current, verdict)

    def _leave(self, current: Round, verdict: Verdict) -> None:
        """Learn from the verdict, and go on to the next round."""
        self._after_abort = bool(verdict.absent)
        if not verdict.absent:
            self._complete, self._unanswered = self._next, None
            self._greeted, self._confirmed = True, self._greeted
            if not verdict.mismatch:
                self._given_up.clear()
        elif verdict.only_optional and self._unanswered is None:
            self._unanswered = current
        for new in verdict.given_up:
            if not (old := self._given_up.get(new.label)) or not old.has_reached(new):
                self._given_up[new.label] = new
        self._next += 1

    def _abandon(self, current: Round) -> None:
        """After an interrupt, or a warning that was made an error, the others must not count on this rank."""
        self._next += 1
        self._unanswered = None
        with contextlib.suppress(RuntimeError):
            current.abandon(Verdict(absent=name_ranks([self._rank])))

    def _vote(self, current: Round, proposal: Proposal, wait: _Wait) -> tuple[Verdict, bool]:
        """The round's verdict, and whether this rank was in time for it."""
        deadline = time.monotonic() if wait.proposal.optional and self._some_are_away() else wait.deadline
        finished, self._swept = range(self._swept, self._complete), self._complete
        place = current.vote(self._rank, proposal)
        if place == len(self._ranks):
            return current.settle(judge(current.votes())), True
        if place is None:
            verdict = self._await_writer(current)
            current.delete_proposals()
            return verdict, False
        for number in finished if place == 1 else ():
            self._generation.round(number).delete()
        return self._await(current, place, wait, deadline) or self._give_up(current, wait.proposal), True

    def _some_are_away(self) -> bool:
        if self._unanswered and self._unanswered.all_have_come():
            self._unanswered = None
        return self._unanswered is not None

    def _await(self, current: Round, place: int, wait: _Wait, deadline: float) -> Verdict | None:
        """The verdict, or None if there is none by the deadline."""
        until = min(wait.warn_at, deadline)
        left = until - time.monotonic()
        verdict = current.wait(left) if self._confirmed and left > 0 else self._poll(current, until)
        if verdict or time.monotonic() >= deadline:
            return verdict
        # To name the absent ranks takes all proposals, so two ranks speak for all: the one that has waited longest, and
        # the one whose output is most often read.
        if wait.may_warn and (place == 1 or self._rank == self._ranks[0]) and (absent := self._absent(current.votes())):
            wait.warn(absent)
        return self._poll(current, deadline)

    def _poll(self, current: Round, until: float) -> Verdict | None:
        """Unlike a blocking wait, this leaves room for signals, and notices a new generation."""
        longest = min(max(0.02, len(self._ranks) / _POLLS_A_SECOND), 1.0)
        pause = longest / 32
        while not (verdict := current.verdict()):
            if not self._confirmed and self._generation.is_superseded():
                raise _SupersededError
            if (left := until - time.monotonic()) <= 0:
                break
            time.sleep(min(pause, left))
            pause = min(2 * pause, longest)
        return verdict

    def _give_up(self, current: Round, proposal: Proposal) -> Verdict:
        if not current.close():
            return self._await_writer(current)
        votes = current.votes()
        verdict = current.settle(abort(votes, self._absent(votes) or _UNKNOWN, only_optional=proposal.optional))
        current.delete_proposals()  # They can be large, and aborted rounds stay until all ranks have met again.
        return verdict

    def _await_writer(self, current: Round) -> Verdict:
        return self._poll(current, time.monotonic() + _GRACE) or current.settle(Verdict(absent=_UNKNOWN))

    def _absent(self, votes: Votes) -> str:
        absent = set(self._ranks).difference(*(ranks for _, ranks in votes))
        return name_ranks(absent) if absent else ""
