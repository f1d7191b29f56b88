"""Attaching to a plain loop, which says nothing. The ranks may be apart, so they confirm it at the first step."""

from __future__ import annotations

import itertools
import traceback
import weakref
from typing import Any

import torch
from torch import nn

from gradtap.api.attach import attached, connect_alone
from gradtap.engines.backward import inside_backward
from gradtap.engines.detect import WRAPPERS
from gradtap.engines.events import Event, Phase
from gradtap.engines.hooks import is_wrapped
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.optimizers import parameters_of
from gradtap.errors import UnsupportedError
from gradtap.internals import Checkpoint
from gradtap.layout.names import derives_from
from gradtap.session import finding
from gradtap.session.session import TIMEOUT, Session
from gradtap.step.tap import Tap

# Finding an optimizer's model walks the heap, and some programs make a model for every batch.
_MOST_SEARCHES = 8


class Loops:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those that have scaled a loss since the last backward."""
        self._early: weakref.WeakSet[Tap] = weakref.WeakSet()
        """Those that were attached at a forward, until there is a backward."""
        self._transitions: weakref.WeakKeyDictionary[Tap, int] = weakref.WeakKeyDictionary()
        """Each tap's count of transitions after the last backward, to tell whether the next reaches it."""
        self._has_stepped: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        """Under an audit, for each optimizer that has lived through a backward: whether it has stepped since."""
        self._searches = itertools.count()

    def forward_begins(self, module: nn.Module) -> None:
        """An audit has to see the first backward, and under FSDP that takes hooks on its forward."""
        for key in list(self._session.optimizers):
            if self._awaits_forward(self._session.optimizers.get(key), module) and (tap := self._attach(key, None)):
                self._early.add(tap)

    def _awaits_forward(self, optimizer: Any, module: nn.Module) -> bool:
        return (
            optimizer is not None
            and optimizer not in self._session.seen
            and bool(finding.optimizers_of(module, [optimizer]))
        )

    def give_up_inside(self, module: nn.Module) -> None:
        """A script may try its model out before it wraps it."""
        for tap in [tap for tap in self._early if tap.is_bound]:
            model = tap.engine.model
            is_wrapper = module is not model and derives_from(module, *WRAPPERS) and model in module.modules()
            if is_wrapper or tap.engine.structure.changes():
                self._session.seen.difference_update(
                    () if derives_from(module, "DeepSpeedEngine") else tap.engine.optimizers
                )
                self._session.monitoring.give_up(tap)

    def loss_scaled(self, scaler: Any, *_: object, **__: object) -> None:
        self._scalers.add(scaler)
        if (
            self._session.orders.attach_early and scaler.is_enabled()
        ):  # A contribution is recorded with its backward's scale.
            loops = list(filter(_is_plain_loop, self._session.bound()))
            for tap in loops:
                if tap in self._early and isinstance(tap.engine, TorchEngine) and tap.engine.takes_scaler:
                    tap.engine.follow_scaler(scaler)
                elif len(loops) == 1:
                    _follow_new_scaler(tap, scaler)

    def backward_ended(self, *_: object, **__: object) -> None:
        """A loop that has not been attached yet is attached here, where its first gradient has not been clipped."""
        if inside_backward():
            return
        scaler = next((scaler for scaler in self._scalers if scaler.is_enabled()), None)
        self._scalers.clear()
        self._early.clear()
        if self._session.orders.audit:
            self._has_stepped.update(
                {one: False for one in self._session.optimizers.values() if one not in self._has_stepped}
            )
        for tap in filter(_is_plain_loop, self._session.bound()):
            lifecycle = tap.lifecycle
            if self._transitions.get(tap) == lifecycle.transitions or not lifecycle.is_settled:
                continue  # This backward was another model's.
            if lifecycle.backwards == 1 and tap.engine.structure.changes():
                self._session.seen.difference_update(
                    finding.optimizers_of(tap.engine.model, list(self._session.optimizers.values()))
                )
                tap.detach()  # It is attached again below, as it is now.
            elif scaler:
                _follow_new_scaler(tap, scaler)
        for key in list(
            self._session.optimizers
        ):  # This holds no optimizer, or the search could not tell which were discarded.
            if self._awaits_attaching(self._session.optimizers.get(key)) and (new := self._attach(key, scaler)):
                new.lifecycle.report(Event.BACKWARD_BEGAN)
                new.lifecycle.report(Event.BACKWARD_ENDED)
        self._transitions.update({tap: tap.lifecycle.transitions for tap in self._session.bound()})

    def _awaits_attaching(self, optimizer: Any) -> bool:
        if optimizer is None or optimizer in self._session.seen:
            return False
        return any(parameter.grad is not None for parameter in parameters_of(optimizer))

    def scaler_steps(self, scaler: Any, optimizer: Any, *_: object, **__: object) -> None:
        """The optimizer itself would not hear of first steps that overflow."""
        self.optimizer_steps(optimizer, scaler)
        for tap in self._session.bound() if scaler.is_enabled() else ():
            if optimizer in tap.engine.optimizers:  # The script scales its loss by hand.
                _follow_new_scaler(tap, scaler)

    def optimizer_steps(self, optimizer: Any, scaler: Any = None) -> None:
        """Attach to an optimizer whose gradients no backward has brought, or that was copied and not made."""
        if self._has_stepped.get(optimizer) is False:
            self._has_stepped[optimizer] = True
            self._look_for_unstepped(optimizer)
        if optimizer not in self._session.seen and not _is_creating_state():
            self._session.optimizers[id(optimizer)] = optimizer
            self._attach(id(optimizer), scaler)

    def _look_for_unstepped(self, optimizer: Any) -> None:
        """An optimizer that was made before the model was wrapped may hold none of its parameters."""
        is_followed = any(_is_part_of(tap, optimizer) for tap in self._session.bound())
        if not is_followed and (found := finding.unstepped(optimizer, list(self._session.optimizers.values()))):
            self._session.seen.add(optimizer)
            (self._session.trial.found if self._session.trial else self._session.monitoring.tell_of)(found)

    def _attach(self, key: int, scaler: Any) -> Tap | None:
        """Attach to an optimizer's model and all its optimizers, unless a trainer or an engine has it."""
        if (optimizer := self._session.optimizers.get(key)) is None:
            return None
        self._session.seen.add(optimizer)
        if any(_is_part_of(tap, optimizer) for tap in self._session.bound()):
            return None
        # An audit must know of the script's own edits, so it shares the script's attachment.
        if self._session.orders.audit and (theirs := [tap for tap in attached() if optimizer in tap.engine.optimizers]):
            self._session.seen.update(theirs[0].engine.optimizers)
            self._session.take_on(theirs[0])
            return None
        # A model that has been seen before is not searched for, however many optimizers it gets.
        known_model = next(
            (one for one in self._session.monitoring.models if not finding.count_outside(one, [optimizer])), None
        )
        if known_model is None and next(self._searches) >= _MOST_SEARCHES:
            raise UnsupportedError(f"only the first {_MOST_SEARCHES} models of a process are looked for.")
        for tap in [tap for tap in self._session.bound() if finding.optimizers_of(tap.engine.model, [optimizer])]:
            tap.detach()  # The model has a further optimizer now, or another one.
        model = finding.model_of(optimizer) if known_model is None else known_model
        optimizers = finding.optimizers_of(model, list(self._session.optimizers.values()))
        self._session.seen.update(optimizers)
        if outside := finding.count_outside(model, optimizers):
            self._session.notes.say(
                f"{outside} of the optimizer's parameters are outside {type(model).__name__}, and not logged."
            )
        connect_alone(tap := Tap(TIMEOUT), model, finding.outermost(optimizers))
        if isinstance(tap.engine, TorchEngine):  # A scaler that this model's loss does not go through is another's.
            tap.engine.follow_scaler(scaler or torch.amp.GradScaler(enabled=False))
        self._session.take_on(tap, confirmed=False)
        return tap


def _follow_new_scaler(tap: Tap, scaler: Any) -> None:
    if isinstance(tap.engine, TorchEngine) and tap.engine.takes_scaler and not is_wrapped(scaler, "step"):
        tap.engine.follow_scaler(scaler)
        tap.lifecycle.report(Event.SETTLED)


def _is_plain_loop(tap: Tap) -> bool:
    return isinstance(tap.engine, TorchEngine) and not tap.trainer_steps


def _is_part_of(tap: Tap, optimizer: Any) -> bool:
    """Whether the optimizer is stepped by the trainer or the engine that the tap follows."""
    if _is_plain_loop(tap):
        return False
    return tap.lifecycle.phase is Phase.STEPPING or bool(finding.optimizers_of(tap.engine.model, [optimizer]))


def _is_creating_state() -> bool:
    """Distributed checkpointing and older DeepSpeed take a step on zeros, which is no part of the training.

    https://github.com/pytorch/pytorch/issues/164929 and https://github.com/deepspeedai/DeepSpeed/pull/5104
    """
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
    return not callers.isdisjoint({Checkpoint.create_state.text, "initialize_optimizer_states"})
