"""What is done with an attachment inside someone else's script: watching, auditing and saving, as ordered."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from gradtap.api.attach import confirm
from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.findings.finding import Finding
from gradtap.launch.orders import ATTACHED, FINDINGS, Orders
from gradtap.monitors.auditing import Audit
from gradtap.monitors.watching import watch
from gradtap.session import capture
from gradtap.session.calls import ModuleCalls
from gradtap.session.notes import Notes
from gradtap.session.presence import Presence
from gradtap.session.recording import Recording
from gradtap.session.trial import Trial
from gradtap.step.callbacks import Handle
from gradtap.step.keep import Kept
from gradtap.step.tap import Tap
from gradtap.verify.files import step_path


@dataclass
class _Model:
    """What is known of one model, whatever optimizers come and go."""

    number: int
    steps: int = 0
    saved: int = 0
    announced: bool = False

    def folder(self, directory: str | Path) -> Path:
        """Each further model gets a directory of its own."""
        return Path(directory, f"model-{self.number}" if self.number > 1 else "")


class Monitoring:
    def __init__(
        self, orders: Orders, notes: Notes, calls: ModuleCalls, presence: Presence, trial: Trial | None
    ) -> None:
        self._orders, self._notes, self._calls, self._presence, self._trial = orders, notes, calls, presence, trial
        self.models: weakref.WeakKeyDictionary[nn.Module, _Model] = weakref.WeakKeyDictionary()
        self._count = 0

    def begin(self, tap: Tap, *, confirmed: bool) -> None:
        if (model := self.models.get(tap.engine.model)) is None:
            self._count += 1
            model = self.models[tap.engine.model] = _Model(self._count)
        tap.lifecycle.resume(model.steps)
        # Where the script's own attachment is shared, what its hooks do counts as its clipping.
        orders, hooks = self._orders, tap.callbacks.before_step
        theirs = {handle: hooks.pop(handle) for handle in list(hooks)}
        try:
            if confirmed:
                self._announce(tap, model)
            else:
                handle: Handle = Handle((hooks, lambda: self._confirm(tap, model, handle)))
            Handle((tap.callbacks.released, lambda: setattr(model, "steps", tap.step + 1)))
            if orders.save:
                self._save(tap, model)
            if orders.record and model.number == 1:
                Recording(tap, orders, self._notes, self._calls)
            if orders.watch:
                watch(Gradients(tap), model.folder(orders.watch), orders.every, background=True)
            if orders.audit:
                self._audit(tap, model)
        finally:
            hooks.update(theirs)

    def give_up(self, tap: Tap) -> None:
        """For a tap that was attached too early, before the model was wrapped."""
        if (model := self.models.pop(tap.engine.model, None)) and model.number == self._count:
            self._count -= 1
        tap.detach()

    def tell_of(self, finding: Finding) -> None:
        self._notes.send(FINDINGS)
        self._notes.say(f"the audit found {finding}")

    def _save(self, tap: Tap, model: _Model) -> None:
        def write(captured: capture.Captured[Kept]) -> None:
            model.saved += 1
            if model.saved == self._orders.steps:
                saving.remove()
            capture.save(tap, captured.taken, captured.divisor, step_path(model.folder(self._orders.save), tap.step))

        if model.saved < self._orders.steps:
            saving = capture.Capture(tap, self._notes, lambda: capture.copy_of(tap), write)

    def _audit(self, tap: Tap, model: _Model) -> None:
        view = View(tap, tap.gradients)
        if trial := self._trial:
            audit = Audit(view, 1, patient=True, tell=lambda finding: None)
            Handle((tap.callbacks.concluded, lambda: trial.step_ended(model.number, tap, audit)))
        else:
            Audit(view, self._orders.every, tell=self.tell_of)

    def _confirm(self, tap: Tap, model: _Model, handle: Handle) -> None:
        """At the first step the ranks are together, and can finish attaching."""
        handle.remove()
        with self._notes.attaching():
            self._presence.require_all()
            confirm(tap)
            self._announce(tap, model)
            return
        tap.detach()

    def _announce(self, tap: Tap, model: _Model) -> None:
        if not model.announced:
            model.announced, orders = True, self._orders
            self._notes.send(ATTACHED)
            verb = "watching" if orders.watch else "auditing" if orders.audit else "saving the gradients of"
            place = f", in {model.folder(orders.watch or orders.save)}" * bool(orders.watch or orders.save)
            self._notes.say(f"{verb} {len(Gradients(tap))} parameters under {tap.engine.name}{place}")
