"""Which steps a watch records. A checkpoint can leave ranks with different counts, so all go by the first rank's."""

from __future__ import annotations

from collections.abc import Callable

from gradtap.comm.call import Call
from gradtap.comm.clock import Clock
from gradtap.step.tap import Tap

_NO_LEAD = 1 << 48
"""The first rank sends how far its step is ahead of the clock. This is added, since it may also be behind."""


class Schedule:
    def __init__(self, every: int) -> None:
        self._every = every
        self._clock: Clock | None = None
        self._due = 0
        """By the clock, the next step to record. While that cannot be done, each later step is tried."""
        self._gap = 0
        """How many steps were due since the last line, and could not be measured."""

    def is_due(self, tap: Tap) -> bool:
        if (clock := tap.binding.clock) is not self._clock:  # The ranks have only now finished attaching.
            self._clock, self._due = clock, clock.steps
        return clock.steps >= self._due

    def prepare(self, tap: Tap, call: Call) -> Callable[[], int | None]:
        """Returns what gives the step's number once the call is agreed, or None if it is not one to record."""
        clock, every = tap.binding.clock, self._every
        lead = call.from_first(_NO_LEAD + tap.step - clock.steps)

        def place() -> int | None:
            if (step := lead() - _NO_LEAD + clock.steps) % every == 0:
                return step
            self._gap += -((self._due - clock.steps) // every)
            self._due = clock.steps + every - step % every
            return None

        return place

    def recorded(self) -> int:
        """Returns the gap before this line."""
        assert self._clock is not None
        steps = self._clock.steps
        gap, self._gap, self._due = self._gap + (steps - self._due) // self._every, 0, steps + self._every
        return gap

    def missed(self) -> None:
        """A step could not be measured."""


class ScheduleAside(Schedule):
    """For a watch in the background, where the training thread learns the first rank's count only some steps later."""

    _shift = 0
    _has_begun = False

    def is_due(self, tap: Tap) -> bool:
        return not self._has_begun or (tap.step + self._shift) % self._every == 0

    def prepare(self, tap: Tap, call: Call) -> Callable[[], int | None]:
        own, first, self._has_begun = tap.step, call.from_first(tap.step), True

        def place() -> int | None:
            self._shift = first() - own
            return None if first() % self._every else first()

        return place

    def recorded(self) -> int:
        gap, self._gap = self._gap, 0
        return gap

    def missed(self) -> None:
        self._gap += 1
