"""One collective call: each rank prepares on its own, then all go on together or raise together."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterable
from types import TracebackType

import torch

from gradtap import errors
from gradtap.catching import not_caught
from gradtap.comm.clock import Clock
from gradtap.comm.piggyback import Piggyback
from gradtap.comm.proposals import Proposal
from gradtap.comm.ranks import Ranks
from gradtap.errors import GradtapError, RankMismatchError


class Flags:
    """One truth value for each item of a sequence. After the agreement it says whether any rank had it true."""

    def __init__(self, values: Iterable[bool]) -> None:
        self.set(values)

    def set(self, values: Iterable[bool]) -> None:
        listed = list(values)
        self._length = len(listed)
        # All true is sent as -1, so a proposal's size does not usually grow with the model.
        self.mask = -1 if all(listed) else int("".join("01"[value] for value in listed), 2) if any(listed) else 0

    def resolve(self) -> list[bool]:
        if self.mask in (0, -1):
            return [self.mask == -1] * self._length
        return [digit == "1" for digit in format(self.mask, f"0{self._length}b")]


class Call:
    """A `with` block for all that one rank can get wrong. Leaving it is the agreement.

    The block must not communicate. An exception in it, on any rank, is raised on all of them.
    With a `clock` the ranks must be at the same step, and one that has left steps out takes over the others' count.
    Such a call can be `optional`, as a monitor's is, which gives up soon and silently (see `agreement`).
    """

    def __init__(
        self,
        ranks: Ranks,
        request: str,
        moment: str,
        timeout: float,
        clock: Clock | None = None,
        *,
        optional: bool = False,
    ) -> None:
        self.ranks = ranks
        self._request, self._moment, self._timeout = request, moment, timeout
        self._clock, self._optional = clock, optional
        self._left_by: int | None = None
        self._detail = hashlib.blake2b(digest_size=8)
        self._flags: list[Flags] = []
        self._payloads: list[Piggyback] = []
        self._checks: list[Callable[[], None]] = []
        self._late: list[tuple[Flags, Callable[[], Iterable[bool]]]] = []
        self.exchanges: list[Callable[[], None]] = []
        """For each table of figures, what combines it over the ranks in place."""

    def require_same(self, value: object) -> None:
        """Make it a mismatch if `str(value)` differs between the ranks."""
        self._detail.update(f"{value}\n".encode(errors="replace"))

    def require_same_last_step(self) -> None:
        """Make it a mismatch if the ranks' last steps were not the same one, for a call that reads what it left."""
        self._left_by = self._clock.last_step.collectives if self._clock else None

    def share(self, values: Iterable[bool]) -> Flags:
        self._flags.append(Flags(values))
        return self._flags[-1]

    def share_later(self, values: Callable[[], Iterable[bool]]) -> Flags:
        """For values that wait for the device. They are worked out by the thread that leaves the block."""
        self._late.append((flags := self.share(()), values))
        return flags

    def exchange_tables(self) -> None:
        """After the agreement. It allocates nothing, so a rank that is short of memory fails only after the others."""
        with self.communicating():
            for exchange in self.exchanges:
                exchange()

    def communicating(self, does: bool = True) -> contextlib.AbstractContextManager[None]:
        """For a monitor's collectives after the agreement."""
        return not_caught() if does and self.ranks.has_peers and self.ranks.is_engines else contextlib.nullcontext()

    def from_first(self, number: int) -> Callable[[], int]:
        """Returns what gives the first rank's number, which has at most 64 bits and no sign, after the agreement."""
        digits = self.share(self.ranks.rank == 0 and digit == "1" for digit in format(number, "065b"))
        return lambda: digits.mask

    def piggyback(self, table: torch.Tensor) -> Piggyback:
        self._payloads.append(Piggyback(table))
        return self._payloads[-1]

    def once_agreed(self, check: Callable[[], None]) -> None:
        """Run `check` as the block is left without an error. It must go by shared flags, to raise on all or none."""
        self._checks.append(check)

    def include(self, part: Call) -> None:
        """Take over what was prepared earlier in another call, which is never agreed on by itself."""
        self.require_same(part._detail.hexdigest())
        self._flags += part._flags
        self._payloads += part._payloads
        self._late += part._late
        self._checks += part._checks
        self.exchanges += part.exchanges

    def __enter__(self) -> Call:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None and not isinstance(error, Exception):
            return  # an interrupt or an exit must not wait for anyone
        for flags, values in self._late if error is None else ():
            flags.set(values())
        masks = [hex(flags.mask) for flags in self._flags]
        payloads = [] if error else [payload for payload in self._payloads if payload.pays(self.ranks)]
        texts = [payload.text() for payload in payloads]
        proposal = Proposal(self._request, self._moment, self._detail.hexdigest(), describe_error(error), masks, texts)
        if self._clock:
            proposal = proposal._replace(time=self._clock.now(), optional=self._optional, left_by=self._left_by)
        try:
            verdict = self.ranks.agree(proposal, self._timeout)
            if self._clock:
                self._clock.catch_up(verdict.steps)
            if verdict.mismatch:
                raise RankMismatchError(verdict.mismatch)
        except RankMismatchError as mismatch:
            if error is not None and not isinstance(error, GradtapError):
                return  # the user's own exception matters more
            raise mismatch from error
        if error is not None:
            return
        if verdict.error:
            raise getattr(errors, verdict.error[0], GradtapError)(verdict.error[1])
        for flags, mask in zip(self._flags, verdict.masks, strict=True):
            flags.mask = int(mask, 16)
        for payload, received in zip(payloads, verdict.payloads, strict=True):
            payload.received = received
        for check in self._checks:
            check()


def describe_error(error: BaseException | None) -> tuple[str, ...]:
    """An exception in the form that a proposal carries to the other ranks."""
    if error is None:
        return ()
    if isinstance(error, GradtapError):
        return type(error).__name__, str(error)[:2000]
    return GradtapError.__name__, f"{type(error).__name__}: {error}"[:2000]
