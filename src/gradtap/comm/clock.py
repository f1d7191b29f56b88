"""Which step a rank is at, in a form that other ranks can compare with their own.

Two ranks count different steps for one of two reasons. One may be *behind*: it has yet to take a step that the other
has taken, and its call must not be paired with the other's. Or it has left steps out for good, as under torch's `Join`,
and the two are at the same point of the program. The counts alone cannot tell these apart, but the engine's collectives
can, since every rank takes part in each of them, even a rank that has joined. So a rank's *position* is the number of
collectives that it has begun, and the number of steps that it has taken since the last of them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch.distributed as dist

from gradtap.catching import catching
from gradtap.internals import C10d


class Time(NamedTuple):
    """A reading of one rank's clock."""

    label: str
    """The attachment. Readings of different attachments say nothing about each other."""
    steps: int
    collectives: int
    steps_since_collective: int

    @property
    def position(self) -> tuple[int, int]:
        return self.collectives, self.steps_since_collective

    def is_ahead_of(self, other: Time) -> bool:
        """Whether this rank has taken a step that the other has yet to take."""
        return self.steps > other.steps and self.position > other.position

    def has_reached(self, other: Time) -> bool:
        """Whether this rank has got at least as far as the other."""
        return self.position == other.position or (self.steps >= other.steps and self.position > other.position)


def are_in_step(times: Collection[Time]) -> bool:
    """Equal counts suffice, since a script's own messages between two ranks can set their positions apart."""
    if len({time.label for time in times}) > 1:
        return False
    return len({time.steps for time in times}) <= 1 or len({time.position for time in times}) == 1


class Clock:
    """Counts the steps of one attachment. All ranks make it at the same point, and it never communicates.

    `groups` are the process groups on which all ranks make equally many collectives. Gloo counts `send` and `recv`
    among them, so a pipeline passes none. Without any, a rank that has fewer steps is always taken to be behind.
    """

    def __init__(self, label: str, groups: Iterable[dist.ProcessGroup] = ()) -> None:
        self.label = label
        """Tells this model from others in messages and in the agreement."""
        self._origins: dict[dist.ProcessGroup, int] = {}
        for group in groups:
            with catching(kind=RuntimeError):  # Backends from outside torch do not count their collectives.
                self._origins[group] = _collectives(group)
        self.last_step = Time(label, 0, 0, 0)
        """The reading as this rank's last step ended."""
        self.missed = 0
        """How many steps this rank has learnt that others took without it."""
        self.steps = 0
        """The steps since attaching, with the missed ones."""

    def now(self) -> Time:
        last = self.last_step
        collectives = sum(_collectives(group) - origin for group, origin in self._origins.items())
        since = last.steps_since_collective if collectives == last.collectives else 0
        return Time(last.label, self.steps, collectives, since)

    def tick(self) -> None:
        """Count a step that has just ended."""
        self.steps += 1
        now = self.now()
        self.last_step = now._replace(steps_since_collective=now.steps_since_collective + 1)

    def catch_up(self, steps: int) -> None:
        """Take over the count of the rank that has taken the most steps."""
        if steps > self.steps:
            self.missed += steps - self.steps
            self.steps = steps


def _collectives(group: Any) -> int:
    """The host counts a collective when it starts it, so this does not wait for a device."""
    return int(C10d.count_collectives(group)())
