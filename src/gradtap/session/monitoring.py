"""What is done with an attachment inside someone else's script: watching, auditing and saving, as ordered."""

from __future__ import annotations

import functools
import multiprocessing
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from gradtap.api.attach import confirm, described
from gradtap.api.gradients import Gradients
from gradtap.api.view import View
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.members import Members
from gradtap.errors import UnsupportedError
from gradtap.findings.finding import Finding
from gradtap.launch.orders import ATTACHED, FINDINGS, Orders
from gradtap.logs.format import FILE_NAME
from gradtap.logs.judge import Judge
from gradtap.monitors import guard_history
from gradtap.monitors.auditing import Audit
from gradtap.monitors.guarding import Guard, guard
from gradtap.monitors.watch_origins import Origins
from gradtap.monitors.watching import watch
from gradtap.record import capture
from gradtap.record.queue import at_exit
from gradtap.session.notes import Notes
from gradtap.session.presence import GRACE, Presence
from gradtap.session.trial import Trial
from gradtap.step.callbacks import Handle
from gradtap.step.keep import Kept
from gradtap.step.tap import Tap
from gradtap.text import as_file_name, listed, plural, unused
from gradtap.verify.files import step_path

_BESIDE_ANOTHER = 2.0
"""Seconds for which a model with no wrapper may keep the training of another waiting, once."""


@dataclass
class _Model:
    """What is known of one model, whatever optimizers come and go."""

    number: int
    name: str
    """That of its directory. A script's only model has none."""
    steps: int = 0
    steps_seen: int = 0
    """Unlike `steps`, without those before a resume."""
    saved: int = 0
    announced: bool = False
    is_log_new: bool = False
    optimizers: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    history: tuple[Judge, Origins] | None = None

    def count(self, tap: Tap) -> None:
        self.steps, self.steps_seen = tap.step + 1, self.steps_seen + 1

    def folder(self, directory: str | Path) -> Path:
        return Path(directory, self.name)


class Monitoring:
    def __init__(self, orders: Orders, notes: Notes, presence: Presence, trial: Trial | None) -> None:
        self._orders, self._notes, self._presence, self._trial = orders, notes, presence, trial
        self.models: weakref.WeakKeyDictionary[nn.Module, dict[frozenset[int], _Model]] = weakref.WeakKeyDictionary()
        """By module, and by the parameters in it that are left to other optimizers."""
        self._names: dict[int, str] = {}
        self._of_bare: weakref.WeakKeyDictionary[Any, dict[frozenset[int], _Model]] = weakref.WeakKeyDictionary()
        """The same by optimizer, where there is no module. A script may give it new tensors again and again."""
        self._yet_to_step: dict[int, list[str]] = {}
        """By model, the names of its parameters."""
        self.flattened_histories: dict[str, str] = {}
        """What a distributed checkpoint has held for guards that do not exist yet."""
        if not trial:
            at_exit(self._tell_of_missing_steps)

    def _model(self, tap: Tap, name: str) -> _Model:
        is_bare = isinstance(tap.engine.model, Members)  # With any module, the first of those would stand here.
        known = self._of_bare.setdefault(tap.engine.optimizers[0], {}) if is_bare else {}
        known, turn = self.models.setdefault(tap.engine.model, known), _turn_of(tap)
        if turn not in known:
            number = max(self._names, default=0) + 1
            if not name or (not turn and "" in self._names.values()):
                name = f"model-{number}" * (number > 1)
            name = self._names[number] = name and unused(as_file_name(name), self._names.values())
            known[turn] = model = _Model(number, name)
            model.is_log_new = not os.path.lexists(model.folder(self._orders.watch) / FILE_NAME)
        return known[turn]

    def begin(self, tap: Tap, *, confirmed: bool, name: str) -> None:
        model = self._model(tap, name)
        # A new optimizer with a count of its own was loaded from a checkpoint.
        if not tap.lifecycle.resumed_at or any(one in model.optimizers for one in tap.engine.optimizers):
            tap.lifecycle.go_on_from(model.steps)
        model.optimizers.update(tap.engine.optimizers)
        # Where the script's own attachment is shared, what its hooks do counts as its clipping.
        orders, hooks = self._orders, tap.callbacks.before_step
        theirs = {handle: hooks.pop(handle) for handle in list(hooks)}
        left_out = set(() if confirmed else _unstepped(tap))
        try:
            if confirmed:
                self._announce(tap, model)
            else:
                lacking = self._presence.mark_model(described(tap.engine)) if _has_no_wrapper(tap) else lambda _: ""
                handle: Handle = Handle((hooks, lambda: self._confirm(tap, model, handle, lacking, left_out)))
            Handle((tap.callbacks.released, lambda: model.count(tap)))
            if not model.steps_seen and tap.is_bound:
                self._await_step(tap, model)
            if orders.save:
                self._save(tap, model)
            grads = Gradients(View(tap, tap.gradients, is_unstepped=left_out.__contains__ if left_out else None))
            guarding = self._guard(tap, grads) if orders.guard else None
            if orders.watch:
                options = {"background": not _is_in_pool(), **orders.watch_options}
                watching = watch(grads, model.folder(orders.watch), orders.every, **options)
                watching.name_command(orders.command)
                watching.history = model.history = model.history or watching.history
            if orders.audit:
                self._audit(tap, model, guarding)
        finally:
            hooks.update(theirs)

    def give_up(self, tap: Tap, most_steps: int = 1) -> None:
        """For a tap that was attached too early: before the model was wrapped, or its optimizers took turns."""
        known, turn, is_first = self.models.get(tap.engine.model, {}), _turn_of(tap), tap.binding.ranks.rank == 0
        tap.detach()
        if (model := known.get(turn)) and model.steps_seen <= most_steps:
            del known[turn], self._names[model.number]
            if self._trial:
                self._trial.forget(model.number)
            if self._orders.watch and model.steps_seen and model.is_log_new and is_first:
                # Its steps are of all the parameters, where only some were stepped.
                (model.folder(self._orders.watch) / FILE_NAME).unlink(missing_ok=True)

    def tell_of(self, finding: Finding) -> None:
        self._notes.send(FINDINGS)
        self._notes.say(f"the audit found {finding}")

    def _await_step(self, tap: Tap, model: _Model) -> None:
        forget = functools.partial(self._yet_to_step.pop, model.number, None)
        self._yet_to_step[model.number] = [entry.name for entry in tap.binding.catalog.trainable]
        Handle((tap.callbacks.released, forget), (tap.callbacks.unbound, forget))

    def _tell_of_missing_steps(self) -> None:
        """Or the silence would pass for a clean audit of them."""
        waiting, self._yet_to_step = self._yet_to_step, {}
        for number, names in waiting.items():
            which = listed(names) + f" of {self._names[number]}" * bool(self._names[number])
            self._notes.say(f"left out {which}: their optimizer never took a step")

    def _guard(self, tap: Tap, grads: Gradients) -> Guard:
        if tap.is_bound and (text := guard_history.take_flattened(self.flattened_histories, set(grads.names))):
            tap.engine.torch_optimizers()[0].param_groups[0][guard_history.KEY] = text
        return guard(grads)

    def _save(self, tap: Tap, model: _Model) -> None:
        def write(captured: capture.Captured[Kept]) -> None:
            model.saved += 1
            if model.saved == self._orders.steps:
                saving.remove()
            capture.save(tap, captured.taken, captured.divisor, step_path(model.folder(self._orders.save), tap.step))

        if model.saved < self._orders.steps:
            saving = capture.Capture(tap, self._notes.not_recorded, lambda: capture.copy_of(tap), write)

    def _audit(self, tap: Tap, model: _Model, guarding: Guard | None) -> None:
        if self._trial:
            self._trial.follow(model.number, model.name, tap, guarding)
        else:
            Audit(View(tap, tap.gradients), self._orders.every, tell=self.tell_of)

    def _confirm(
        self, tap: Tap, model: _Model, handle: Handle, lacking: Callable[[float], str], left_out: set[str]
    ) -> None:
        """At the first step the ranks are together, and can finish attaching."""
        handle.remove()
        with self._notes.attaching():
            self._presence.require_all()
            if ranks := lacking(GRACE if self._trial or len(self._names) == 1 else _BESIDE_ANOTHER):
                raise UnsupportedError(
                    f"no wrapper manages {listed(Gradients(tap).names)}, and {ranks} did not train such a model at "
                    "that time. To watch one rank's own, call gradtap.attach(..., group=) in the script."
                )
            confirm(tap)
            left_out.intersection_update(*tap.binding.ranks.from_each(sorted(left_out)))  # Another rank may step them.
            self._announce(tap, model, [name for name in _unstepped(tap) if name in left_out])
            return
        tap.detach()

    def _announce(self, tap: Tap, model: _Model, left_out: Sequence[str] = ()) -> None:
        if not model.announced:
            model.announced, orders = True, self._orders
            self._notes.send(ATTACHED)
            verb = "watching" if orders.watch else "auditing" if orders.audit else "saving the gradients of"
            verb = verb if orders.watch or orders.audit or orders.save else "guarding"
            place = f", in {model.folder(orders.watch or orders.save)}" * bool(orders.watch or orders.save)
            self._notes.say(f"{verb} {plural(len(Gradients(tap)), 'parameter')} under {tap.engine.name}{place}")
            if (orders.watch or orders.guard) and not self._trial and left_out:
                self._notes.say(f"of those, the norm leaves out {listed(left_out)}, which its optimizers do not step")


def _unstepped(tap: Tap) -> list[str]:
    """A loop clears only what it steps, so the gradient of the others piles up, and keeps a NaN for good."""
    return [entry.name for entry in tap.catalog.trainable if not entry.held.group]


def _turn_of(tap: Tap) -> frozenset[int]:
    return tap.engine.scope.takes_turns if isinstance(tap.engine, TorchEngine) else frozenset()


def _has_no_wrapper(tap: Tap) -> bool:
    return isinstance(tap.engine, TorchEngine) and len(tap.engine.unwrapped()) == len(tap.catalog.trainable)


def _is_in_pool() -> bool:
    """A pool kills its workers once it has their results, with whatever is still to be written. Ranks must be alike."""
    return multiprocessing.current_process().daemon and not (dist.is_available() and dist.is_initialized())
