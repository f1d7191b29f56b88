"""The base of `watch`, `guard` and `audit`."""

from __future__ import annotations

from typing import Any

from gradtap.api.view import View
from gradtap.catching import reason_of
from gradtap.comm.call import Call
from gradtap.findings.warning import warn
from gradtap.places import users_line
from gradtap.record.recorder import Recorder
from gradtap.record.step import Needs, StepRecord
from gradtap.step.callbacks import Callback, Callbacks, Handle


class Monitor(Handle):
    """All ranks make it and remove it alike. Its methods are called on the training thread, unless they say otherwise.

    Monitors of one selection that are added one after the other share a measurement and an agreement.
    """

    priority = 0
    """Of those, the lowest is given the record first."""
    in_background = False
    """Whether it looks at a record's figures only through `self.recorder.later`."""
    is_optional = True
    """False if the training depends on it, so that an error is raised, unless `Tap.excuses` it."""
    is_patient = False
    """Whether the ranks wait for each other as long as in any call, and not only for a few seconds."""
    request = "a monitor"
    """Its name and settings, for messages. The ranks must agree on it."""

    def __init__(self, view: View, *callbacks: tuple[Callbacks, Callback]) -> None:
        super().__init__(*callbacks)
        self.view, self._has_failed, self._line = view, False, users_line()
        self.turns: list[Any] = []
        """The monitors that have taken over from this one, for optimizers that take turns."""
        self.recorder = Recorder.of(view)
        self.recorder.add(self)

    @property
    def is_active(self) -> bool:
        return self in self.recorder.monitors and not self.view.tap.detached

    def remove(self) -> None:
        """End it. All ranks must call this, and may again."""
        super().remove()
        self.recorder.discard(self)
        for monitor in self.turns:
            monitor.remove()

    def give_way(self) -> None:
        """End it, since each of several optimizers gets one of its own."""
        self.remove()

    def needs(self) -> Needs | None:
        """What to measure of the coming step, or None to sit it out. It is asked several times in a step."""
        return Needs()

    def prepare(self, call: Call) -> None:
        """Add to the ranks' agreement on the step."""

    def on_step(self, record: StepRecord) -> None:
        """The gradient is measured, and the optimizer has yet to begin."""

    def on_release(self, record: StepRecord) -> None:
        """The hooks and a trainer's clipping are over. This must not communicate."""

    def on_failure(self, record: StepRecord, error: Exception) -> None:
        """The step could not be measured. In the background this comes on the other thread, after `on_step`."""
        if not self._has_failed:
            self._has_failed = True
            self.warn(f"{self.request} has missed step {record.step}, and training goes on: {reason_of(error)}")

    def warn(self, message: str) -> None:
        if self.view.tap.binding.ranks.rank == 0:
            warn(message, self._line)
