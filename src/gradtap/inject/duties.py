"""What is done with an attachment inside someone else's script: watching, auditing and saving, as ordered."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from gradtap.api.attach import confirm
from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.inject import capture, notes, presence, trial
from gradtap.inject.orders import Orders
from gradtap.inject.recording import Recorder
from gradtap.monitor.watcher import watch
from gradtap.step.callbacks import Callback, Handle
from gradtap.step.keep import Kept
from gradtap.step.tap import Tap
from gradtap.verify.audit.auditor import Audit
from gradtap.verify.comparison import Finding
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


_models: weakref.WeakKeyDictionary[nn.Module, _Model] = weakref.WeakKeyDictionary()
_numbers: list[_Model] = []


def take_on(tap: Tap, *, confirmed: bool = True) -> None:
    """`confirmed` is False for a tap that `connect_alone` has bound."""
    if (model := _models.get(tap.engine.model)) is None:
        _numbers.append(model := _models.setdefault(tap.engine.model, _Model(len(_numbers) + 1)))
    tap.lifecycle.resume(model.steps)
    orders, hooks = Orders.received(), dict(tap.callbacks.before_step)
    if confirmed:
        _announce(tap, model)
    else:
        handle: Handle = Handle((tap.callbacks.before_step, lambda: _confirm(tap, model, handle)))
    Handle((tap.callbacks.released, lambda: setattr(model, "steps", tap.step + 1)))
    if orders.save:
        _save(tap, model, orders)
    if orders.record and model.number == 1:
        Recorder(tap, orders)
    if orders.watch:
        watch(Gradients(tap), model.folder(orders.watch), orders.every, background=True)
    if orders.audit:
        _audit(tap, model, orders)
    for own, hook in list(tap.callbacks.before_step.items()):
        if own not in hooks:
            tap.callbacks.before_step[own] = _quietly(hook)
    for theirs in hooks if orders.attach_early else ():  # What the script's own hooks do counts as its clipping.
        tap.callbacks.before_step[theirs] = tap.callbacks.before_step.pop(theirs)


def give_up(tap: Tap) -> None:
    """For a tap that was attached too early, before the model was wrapped."""
    if _numbers and _models.pop(tap.engine.model, None) is _numbers[-1]:
        _numbers.pop()
    tap.detach()


def tell_of(finding: Finding) -> None:
    notes.note(notes.FINDINGS)
    notes.say(f"the audit found {finding}")


def _quietly(hook: Callback) -> Callback:
    def run() -> None:
        try:
            hook()
        except Exception as error:  # Saving makes calls that may fail.
            notes.complain(f"a step was not recorded, and training goes on: {notes.reason_of(error)}")

    return run


def _save(tap: Tap, model: _Model, orders: Orders) -> None:
    def write(captured: capture.Captured[Kept]) -> None:
        model.saved += 1
        if model.saved == orders.steps:
            saving.handle.remove()
        capture.save(tap, captured.taken, captured.divisor, step_path(model.folder(orders.save), tap.step))

    if model.saved < orders.steps:
        saving = capture.Capture(tap, lambda: capture.copy_of(tap), write)


def _audit(tap: Tap, model: _Model, orders: Orders) -> None:
    view = View(tap, tap.gradients)
    if orders.trial:
        audit = Audit(view, 1, patient=True, tell=lambda finding: None)
        Handle((tap.callbacks.concluded, lambda: trial.step_ended(model.number, tap, audit)))
    else:
        Audit(view, orders.every, tell=tell_of)


def _confirm(tap: Tap, model: _Model, handle: Handle) -> None:
    """At the first step the ranks are together, and can finish attaching."""
    handle.remove()
    with notes.excused():
        presence.require_all()
        confirm(tap)
        _announce(tap, model)
        return
    tap.detach()


def _announce(tap: Tap, model: _Model) -> None:
    if not model.announced:
        model.announced, orders = True, Orders.received()
        notes.note(notes.ATTACHED)
        verb = "watching" if orders.watch else "auditing" if orders.audit else "saving the gradients of"
        place = f", in {model.folder(orders.watch or orders.save)}" * bool(orders.watch or orders.save)
        notes.say(f"{verb} {len(Gradients(tap))} parameters under {tap.engine.name}{place}")
