"""The state machine of a training step. It alone changes the phase, counts steps, skips them and holds what is kept."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch

from gradtap import cuda, text
from gradtap.comm.clock import Clock
from gradtap.engines.base import Engine
from gradtap.engines.events import WITHOUT_GRADIENT, Event, Phase
from gradtap.errors import GradtapWarning
from gradtap.layout.catalog import Slot
from gradtap.places import stack_level
from gradtap.sources.base import Source
from gradtap.sources.updates import Updates
from gradtap.step.callbacks import StepCallbacks

T = TypeVar("T")

_WITH_GRADIENT = (Phase.GRADIENT, Phase.INTERRUPTED)
_CLIPPING = (Event.CLIPPING_BEGAN, Event.PARTIAL_CLIPPING_BEGAN)
_IN_STEP = (Phase.READY, Phase.STEPPING)

_CAPTURED_STEP = (
    "the optimizer's step is being captured in a CUDA graph. A replay runs no Python, so gradtap's hooks and monitors "
    "will miss those steps. Capture forward and backward alone, and step outside the graph."
)

# For each event, the phase that it leads to from each phase. In a phase that is not listed, the event is ignored.
TRANSITIONS: dict[Event, dict[Phase, Phase]] = {
    # From inside a step, a backward means that a trainer left the step out, or that the step raised.
    Event.BACKWARD_BEGAN: dict.fromkeys((*WITHOUT_GRADIENT, *_WITH_GRADIENT, *_IN_STEP), Phase.BACKWARD),
    Event.BACKWARD_ENDED: dict.fromkeys((Phase.BACKWARD, Phase.INTERRUPTED, Phase.CLOSING), Phase.GRADIENT),
    Event.BACKWARD_FAILED: dict.fromkeys((Phase.BACKWARD, Phase.CLOSING), Phase.INTERRUPTED),
    Event.GRADIENT_FOUND: dict.fromkeys(WITHOUT_GRADIENT, Phase.GRADIENT),
    Event.BACKWARD_INFERRED: dict.fromkeys((*WITHOUT_GRADIENT, Phase.INTERRUPTED), Phase.GRADIENT),
    **{event: {Phase.GRADIENT: Phase.GRADIENT} for event in _CLIPPING},
    Event.LEFTOVER_FOUND: {Phase.IDLE: Phase.UNPROVEN},
    Event.SETTLED: {Phase.GRADIENT: Phase.GRADIENT},
    Event.CLEARED: dict.fromkeys(_WITH_GRADIENT, Phase.CLEARED),
    Event.LOADED: dict.fromkeys(WITHOUT_GRADIENT, Phase.IDLE),
    # A step that follows no backward runs no `before_step` hook.
    Event.STEP_ANNOUNCED: dict.fromkeys(WITHOUT_GRADIENT, Phase.READY)
    | dict.fromkeys((*_WITH_GRADIENT, Phase.CLEARED), Phase.BEFORE_STEP),
    Event.HOOKS_FAILED: {Phase.BEFORE_STEP: Phase.GRADIENT, Phase.READY: Phase.STEPPED},
    Event.HOOKS_RAN: {Phase.BEFORE_STEP: Phase.READY},
    Event.STEP_BEGAN: {Phase.READY: Phase.STEPPING},
    Event.STEP_ENDED: dict.fromkeys(_IN_STEP, Phase.STEPPED),
    Event.STEP_ABANDONED: {Phase.STEPPING: Phase.CLOSING},
    Event.DETACHED: dict.fromkeys(Phase, Phase.DETACHED),
}


class Owner(Protocol):
    """The attachment, which knows the ranks and the user's wishes."""

    callbacks: StepCallbacks
    updates: Updates

    def copy_kept(self) -> Source | None:
        """A copy of the gradients that are to stay readable after this step."""

    def check_reduction(self) -> None:
        """Warn if the ranks are about to step on different gradients."""

    def all_ranks_failed(self, error: Exception) -> bool:
        """Whether the `before_step` hooks of all other ranks have raised too."""


class Lifecycle:
    """Listens to one engine. `Listener` in engines/events.py describes the methods that adapters call."""

    def __init__(self, engine: Engine[Slot], owner: Owner) -> None:
        self._engine, self._owner, self._callbacks = engine, owner, owner.callbacks
        self._phase = Phase.IDLE
        self.transitions = 0
        """Counts the events after which the gradient may be another."""
        self.kept: Source | None = None
        self.backwards = 0
        """How many backwards have ended since the last step. A pipeline's schedule counts as one."""
        self.is_settled = False
        """Whether nothing but the script's own code has touched the gradient since the `settled` observers saw it."""
        self.is_clipped_alike = True
        """Whether the clip functions that it has called since have scaled all gradients by one factor."""
        self.clock = Clock("attaching")
        """Counts the steps since attaching. Unlike `steps`, it is alike on all ranks whatever checkpoints they load."""
        self._steps = self._counted = self._this_step = self._resumed_at = self._ahead = 0
        self._counter: Callable[[], int] | None = None
        self._skip, self._in_after_backward = "", False
        self._failure: Exception | None = None
        self._warned: set[str] = set()

    @property
    def phase(self) -> Phase:
        return self._phase

    def report(self, event: Event) -> None:
        before = self._phase
        if event in _CLIPPING and before is Phase.STEPPING:
            self._callbacks.clipping_in_step.run()
        if (after := TRANSITIONS[event].get(before)) is None or (cuda.is_capturing() and after is not Phase.DETACHED):
            return
        if event in _CLIPPING:
            self.is_clipped_alike &= event is Event.CLIPPING_BEGAN
            self._callbacks.clipping.run()
            return
        self.transitions += event is not Event.STEP_ANNOUNCED
        try:
            if before is Phase.CLOSING and event is Event.BACKWARD_ENDED:
                self._run_after_step()
        finally:
            self._phase = after if self._phase is before else self._phase  # a hook may have detached
        if after not in (*_IN_STEP, Phase.CLOSING, Phase.STEPPED):
            self.kept = None
        if event is not Event.STEP_ANNOUNCED:
            self.is_settled = event in (Event.BACKWARD_ENDED, Event.BACKWARD_INFERRED, Event.SETTLED)
            self.is_clipped_alike = True
        if before in _IN_STEP and after is Phase.BACKWARD:
            self._skip = ""
        if event is Event.CLEARED:
            self._callbacks.cleared.run()
            self._engine.backward.forget()
        elif event in (Event.STEP_ENDED, Event.STEP_ABANDONED):
            self._count_step()
        elif event is Event.BACKWARD_ENDED:
            self.backwards += 1
            self._callbacks.settled.run()
            self._run_after_backward()
        elif event in (Event.BACKWARD_INFERRED, Event.SETTLED):
            self._callbacks.settled.run()
        elif event is Event.HOOKS_RAN:
            self._callbacks.ready.run()
        elif event in (Event.STEP_BEGAN, Event.HOOKS_FAILED):
            self._callbacks.released.run()

    # The step

    def skip_step(self, reason: str = "skip_step") -> None:
        self._skip = self._skip or reason

    @property
    def skipped(self) -> str:
        """Why the coming step, or the one under way, is skipped, if it is."""
        return self._skip

    def prepare_step(self) -> None:
        """Run the `before_step` hooks, once a step. A trainer has this done before it clips."""
        if self._phase in (Phase.BEFORE_STEP, *_IN_STEP, Phase.DETACHED):
            return
        if cuda.is_capturing():
            warnings.warn(_CAPTURED_STEP, GradtapWarning, stacklevel=stack_level())
            return
        self._engine.backward.poll()
        if self._phase in (Phase.BACKWARD, Phase.CLOSING):  # the schedule takes the step itself, or is not known
            self.report(Event.BACKWARD_ENDED)
        self._this_step = self.steps - self._missed
        self.report(Event.STEP_ANNOUNCED)
        # A frozen stage of a pipeline cannot tell whether the others had a backward, so there the hooks always run.
        if self.phase is Phase.BEFORE_STEP or self._engine.pipelined:
            try:
                self._run_before_step()
            except BaseException:
                self.report(Event.HOOKS_FAILED)
                raise
            self.report(Event.HOOKS_RAN)
        if self.phase is Phase.READY and not self._skip:  # A trainer's clipping by value could hide an overflow.
            self._engine.commit_edits()

    def begin_step(self) -> bool:
        self.prepare_step()
        if self._phase is Phase.READY:
            self.report(Event.STEP_BEGAN)
            self._owner.updates.step_began()
            if self._skip:
                self._engine.drop_gradients()
        return not (self._skip and self._phase is Phase.STEPPING)

    def end_step(self) -> None:
        if self._phase in _IN_STEP:
            self.report(Event.STEP_ENDED)
            self._run_after_step()

    def run_step(self, step: Callable[[], T]) -> T | None:
        result = step() if self.begin_step() else None
        self.end_step()
        return result

    # Counting

    @property
    def steps(self) -> int:
        """An engine or a trainer counts a step at a moment of its own, so its count is adopted whenever it moves."""
        if self._counter and (count := self._counter()) != self._counted:
            self._steps = self._counted = count
        return self._steps + self._missed

    @property
    def _missed(self) -> int:
        """The steps that other ranks took after this one had run out of input. A trainer's own count stays its own."""
        return 0 if self._counter else self.clock.missed

    @property
    def has_counter(self) -> bool:
        """Whether the count is an engine's or a trainer's own, which its checkpoints should restore."""
        return self._counter is not None

    def count_steps_by(self, counter: Callable[[], int]) -> None:
        self._counter = counter
        self._steps = self._counted = counter()

    def go_on_from(self, steps: int) -> None:
        """Unless that is zero, or another count is followed."""
        if steps and not self._counter and steps != self.steps:
            self._ahead += steps - self.steps
            self._steps, self._resumed_at = steps - self._missed, 0

    def resume(self, steps: int) -> None:
        self.go_on_from(steps)
        if steps:
            self._resumed_at, self._ahead = steps, 0

    @property
    def resumed_at(self) -> int:
        """The count that was last taken from an optimizer's state, which leaves out skipped steps; or else 0."""
        return 0 if self._counter else self._resumed_at

    @property
    def ahead(self) -> int:
        """By how much `go_on_from` has moved the count away from the optimizer's."""
        return 0 if self._counter else self._ahead

    def _count_step(self) -> None:
        self._counted = self._counter() if self._counter else 0
        self._steps = self._this_step + 1
        self.clock.tick()
        self.backwards, self._skip = 0, ""
        self._engine.backward.forget()
        self._engine.step_ended()

    # The hooks

    def _run_after_backward(self) -> None:
        if self._callbacks.after_backward and not self._in_after_backward:  # a hook may run a backward of its own
            self._in_after_backward = True
            try:
                with torch.enable_grad():  # autograd has switched it off, if it is what reports the end
                    self._callbacks.after_backward.run()
            finally:
                self._in_after_backward = False

    def _run_before_step(self) -> None:
        self._callbacks.announced.run()
        try:
            self._callbacks.before_step.run()
        except Exception as error:
            if self._phase is Phase.DETACHED or self._owner.all_ranks_failed(error):
                raise
            # The other ranks are in the step's collectives by now. Leaving them there would be a hang, so this rank
            # steps with them and raises afterwards.
            self._failure = error
        if self._phase is not Phase.DETACHED:
            self._warn_of_withheld()
            if self._failure is None and not self._skip:
                self._owner.check_reduction()
            self.kept = self._owner.copy_kept()

    def _run_after_step(self) -> None:
        self._owner.updates.step_ended()
        failure, self._failure = self._failure, None
        self._callbacks.concluded.run()
        if failure is not None:
            raise failure
        self._callbacks.after_step.run()

    def _warn_of_withheld(self) -> None:
        if names := [slot.names[0] for slot in self._engine.undelivered() if slot.names[0] not in self._warned]:
            self._warned.update(names)
            warnings.warn(
                f"backward gave None for the gradient of {text.listed(names, 20)}, and nothing was delivered before "
                "the step, so the step does not see it. Unless the loss does not depend on it, hand the late gradient "
                "over with grads.deliver(...) or `with grads.delivering():`.",
                GradtapWarning,
                stacklevel=stack_level(),
            )
