"""The phases of a training step, the events that adapters report, and the listener that they report to.

Which event leads to which phase is decided in `step/lifecycle.py` alone.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Phase(enum.Enum):
    IDLE = enum.auto()
    """There has been no backward since attaching, and the engine's buffers hold nothing."""
    UNPROVEN = enum.auto()
    """There has been no backward since attaching. The buffers hold values, but they may be those of a finished step."""
    BACKWARD = enum.auto()
    """A backward, or a pipeline's schedule, is under way."""
    INTERRUPTED = enum.auto()
    """The last backward raised, so only some parameters have their part of it."""
    GRADIENT = enum.auto()
    """There is a gradient. The script's own code runs, and further micro-batches may follow."""
    CLEARED = enum.auto()
    """The script has thrown the gradient away without a step."""
    BEFORE_STEP = enum.auto()
    """The `before_step` hooks are running."""
    READY = enum.auto()
    """They have run. A trainer clips now."""
    STEPPING = enum.auto()
    """The optimizers are consuming the gradient, and may overwrite it as they do."""
    CLOSING = enum.auto()
    """A backward has begun although some optimizer never stepped. The step ends when that backward does."""
    STEPPED = enum.auto()
    """The step is over, whether it was applied, overflowed or was skipped."""
    DETACHED = enum.auto()
    """The engine is no longer followed."""


WITHOUT_GRADIENT = frozenset({Phase.IDLE, Phase.UNPROVEN, Phase.CLEARED, Phase.STEPPED})
"""The phases in which a gradient that no backward brought would be a new one."""


class Event(enum.Enum):
    # Adapters report these.
    BACKWARD_BEGAN = enum.auto()
    BACKWARD_ENDED = enum.auto()
    """Backward is over, and so is the engine's part in it."""
    BACKWARD_FAILED = enum.auto()
    GRADIENT_FOUND = enum.auto()
    """The buffers hold a fresh gradient that no hook saw coming, because it is older than they are or was assigned."""
    BACKWARD_INFERRED = enum.auto()
    """The script is about to clip a gradient whose backward no hook has seen to its end."""
    CLIPPING_BEGAN = enum.auto()
    """The script has called a function that is known to clip, and that scales all gradients by one factor."""
    PARTIAL_CLIPPING_BEGAN = enum.auto()
    """The same, for one that clips by value, or only some of the parameters."""
    LEFTOVER_FOUND = enum.auto()
    """At attaching, the buffers hold values that may be fresh or not."""
    SETTLED = enum.auto()
    """The engine, or a late delivery, has changed the gradient after backward. That is not the script's clipping."""
    CLEARED = enum.auto()
    LOADED = enum.auto()
    """A checkpoint was loaded."""
    STEP_ABANDONED = enum.auto()
    """A backward is beginning while some of the optimizers have stepped and others have not."""

    # These come about inside the listener's own methods.
    STEP_ANNOUNCED = enum.auto()
    HOOKS_FAILED = enum.auto()
    HOOKS_RAN = enum.auto()
    STEP_BEGAN = enum.auto()
    STEP_ENDED = enum.auto()
    DETACHED = enum.auto()


class Listener(Protocol):
    """Whom an adapter tells about the training loop. Adapters may look at the phase, and never set it."""

    @property
    def phase(self) -> Phase: ...

    @property
    def steps(self) -> int:
        """The number of finished steps."""

    def report(self, event: Event) -> None:
        """Tell of an event. One that means nothing in the present phase is ignored, so reporting twice is harmless."""

    def begin_step(self) -> bool:
        """The step is about to clip and consume the gradient. If this returns False, the step must not run."""

    def end_step(self) -> None:
        """The step is over, whether it was applied, overflowed or was skipped."""

    def run_step(self, step: Callable[[], T]) -> T | None:
        """Begin a step, call `step` unless it is to be skipped, and end it."""

    def count_steps_by(self, counter: Callable[[], int]) -> None:
        """Take the number of steps from an engine or a trainer that counts them and saves the count."""

    def resume(self, steps: int) -> None:
        """Continue from the number of steps that an optimizer's state records, unless it is zero."""
