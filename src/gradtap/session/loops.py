"""When to attach to a plain loop, which says nothing: at a forward, a backward, a clipping or a step."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from gradtap.api.attach import attached
from gradtap.engines.events import Event
from gradtap.engines.hooks import is_wrapped
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.masters import masters_of
from gradtap.engines.pytorch.optimizers import inner_optimizers, parameters_of, trained_by
from gradtap.engines.pytorch.stepping import is_creating_state
from gradtap.engines.wrappers import WRAPPERS
from gradtap.errors import UnsupportedError
from gradtap.layout.names import derives_from
from gradtap.session import finding
from gradtap.session.attaching import Attacher
from gradtap.session.session import Session
from gradtap.session.unsynced import UnsyncedLosses
from gradtap.step.tap import Tap
from gradtap.step.turns import FIRST_STEPS, Turns, missed_backward


class Loops:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._scalers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        """Those that have scaled a loss since the last backward, in that order."""
        self._early: weakref.WeakSet[Tap] = weakref.WeakSet()
        """Those that were attached at a forward, until there is a backward."""
        self._transitions: weakref.WeakKeyDictionary[Tap, int] = weakref.WeakKeyDictionary()
        """Each tap's count of transitions after the last backward, to tell whether the next reaches it."""
        self._has_stepped: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        """Under an audit, for each optimizer that has lived through a backward: whether it has stepped since."""
        self._clipped: set[int] = set()
        """The ids of what the script has clipped since the last backward."""
        self._turns, self._unsynced = Turns(), UnsyncedLosses(session)
        self._attacher = Attacher(session, self._turns)

    def optimizer_made(self, optimizer: Any) -> None:
        self._attacher.optimizer_made(optimizer)

    def forward_begins(self, module: nn.Module) -> None:
        """An audit has to see the first backward, and under FSDP that takes hooks on its forward."""
        for key in list(self._session.optimizers):
            is_due = self._awaits_forward(self._session.optimizers.get(key), module)
            if is_due and (tap := self._attacher.attach(key, None, called=module)):
                self._early.add(tap)

    def _awaits_forward(self, optimizer: Any, module: nn.Module) -> bool:
        """A lazy module's parameters have no shape before its first forward."""
        if optimizer is None or optimizer in self._session.seen or any(map(is_lazy, parameters_of(optimizer))):
            return False
        return bool(finding.optimizers_of([module], [optimizer]) or masters_of(module, parameters_of(optimizer)))

    def give_up_inside(self, module: nn.Module) -> None:
        """A script may try its model out before it wraps it."""
        for tap in [tap for tap in self._early if tap.is_bound]:
            roots = tap.engine.roots() if isinstance(tap.engine, TorchEngine) else [tap.engine.model]
            is_wrapper = derives_from(module, *WRAPPERS) and not set(roots).isdisjoint(list(module.modules())[1:])
            if is_wrapper or tap.engine.structure.changes():
                self._session.seen.difference_update(
                    () if derives_from(module, "DeepSpeedEngine") else tap.engine.optimizers
                )
                self._session.monitoring.give_up(tap)

    def loss_scaled(self, scaler: Any, *_: object, **__: object) -> None:
        self._scalers[scaler] = None
        # A contribution is recorded with its backward's scale.
        if self._session.orders.attach_early and scaler.is_enabled():
            loops = self._session.loops()
            for tap in loops:
                if tap in self._early and isinstance(tap.engine, TorchEngine) and tap.engine.takes_scaler:
                    tap.engine.follow_scaler(scaler)
                elif len(loops) == 1:
                    _follow_new_scaler(tap, scaler)

    def backward_ended(self, losses: Sequence[Any], weights: Sequence[Any]) -> None:
        """A loop that has not been attached yet is attached here, where its first gradient has not been clipped."""
        scaler = self._scaler()
        self._scalers.clear()
        self._early.clear()
        self._clipped.clear()
        if self._session.orders.audit:
            self._has_stepped.update(
                {one: False for one in self._session.optimizers.values() if one not in self._has_stepped}
            )
        if self._follow_changes(scaler):
            gc.collect()  # An optimizer that the script has discarded was kept by its attachment.
        # This holds no optimizer, or the search could not tell which were discarded.
        for key in list(self._session.optimizers):
            if self._attacher.awaits_attaching(self._session.optimizers.get(key)):
                self._unsynced.hand_to(new := self._attacher.attach(key, scaler, after_backward=True))
                missed_backward(new, losses, weights)
            elif self._attacher.awaits_copying(self._session.optimizers.get(key)):
                missed_backward(self._attacher.attach(key, scaler), losses, weights)
        self._unsynced.backward_ended(losses, weights)
        for tap in self._session.loops():
            self._split(tap, scaler, losses, weights)
        self._transitions.update({tap: tap.lifecycle.transitions for tap in self._session.bound()})

    def _scaler(self) -> Any:
        return next((scaler for scaler in self._scalers if scaler.is_enabled()), None)

    def _follow_changes(self, scaler: Any) -> bool:
        """After a backward. True if some model has changed, and has a new optimizer."""
        has_successor = False
        for tap in self._session.loops():
            lifecycle, structure = tap.lifecycle, tap.engine.structure
            is_reached = self._transitions.get(tap) != lifecycle.transitions and lifecycle.is_settled
            if is_reached:
                has_changed = lifecycle.backwards <= 1 and bool(structure.changes())
            else:  # This backward was another model's, unless the optimizer has been given all new tensors.
                has_changed = bool(structure.outside())
            if has_changed:
                has_successor |= self._attacher.release(tap)
            elif is_reached and scaler:
                _follow_new_scaler(tap, scaler)
        return has_successor

    def clips(self, parameters: Sequence[torch.Tensor]) -> None:
        """The last moment to attach to gradients that no backward has brought, as those that a script assigns."""
        given = set(map(id, parameters))
        for key in list(self._session.optimizers):
            if self._awaits_clipping(self._session.optimizers.get(key), given):
                missed_backward(self._attacher.attach(key, self._scaler()))
        self._clipped |= given

    def _awaits_clipping(self, optimizer: Any, given: set[int]) -> bool:
        return self._attacher.awaits_attaching(optimizer) and not given.isdisjoint(trained_by([optimizer]))

    def _split(self, tap: Tap, scaler: Any, losses: Sequence[Any], weights: Sequence[Any]) -> None:
        """Optimizers that turn out to take turns each get an attachment of their own."""
        if not isinstance(engine := tap.engine, TorchEngine) or len(engine.optimizers) < 2 or tap in attached():
            return
        if sides := self._turns.split(tap):
            self._session.monitoring.give_up(tap)
            attachments = [self._attacher.attach(id(side[0]), scaler) for side in sides]
            missed_backward(attachments[bool(engine.stepping.stepped_alone)], losses, weights)
        elif self._turns.overlap(tap):
            self._session.monitoring.give_up(tap, FIRST_STEPS)
            raise UnsupportedError(
                "these optimizers take turns on parameters that they share, or under FSDP, so their steps cannot be "
                "told apart. Call gradtap.attach(module, optimizer) in the script, for each of them."
            )

    def scaler_steps(self, scaler: Any, optimizer: Any, *_: object, **__: object) -> None:
        """The optimizer itself would not hear of first steps that overflow."""
        self.optimizer_steps(optimizer, scaler)
        self.scaler_unscales(scaler, optimizer)

    def scaler_unscales(self, scaler: Any, optimizer: Any, *_: object, **__: object) -> None:
        """The first sign of a scaler where the script scales its loss by hand, or in a pipeline."""
        for tap in self._session.bound() if scaler.is_enabled() else ():
            if optimizer in tap.engine.optimizers:
                _follow_new_scaler(tap, scaler)

    def optimizer_steps(self, optimizer: Any, scaler: Any = None) -> None:
        """Attach to an optimizer whose gradients no backward has brought, or that was copied and not made."""
        if self._only_wraps(optimizer):
            return
        if self._has_stepped.get(optimizer) is False:
            self._has_stepped[optimizer] = True
            self._look_for_unstepped(optimizer)
        self._session.stepped.add(optimizer)
        self._unsynced.clear()
        self._attacher.optimizer_steps(optimizer)
        for tap in self._session.loops():
            if optimizer in tap.engine.optimizers and tap.engine.structure.outside():
                self._attacher.release(tap)
        if optimizer not in self._session.seen and not self._attacher.is_passing(optimizer) and not is_creating_state():
            self._session.optimizers[id(optimizer)] = optimizer
            if clipped := self._clipped & trained_by([optimizer]):  # Its next step is the first that can be right.
                self._clipped -= clipped
            else:
                self._attacher.attach(id(optimizer), scaler)

    def _only_wraps(self, optimizer: Any) -> bool:
        """One that skips torch's `__init__`, as timm's Lookahead does, shows only now. Its inner ones are followed."""
        if id(optimizer) in self._session.optimizers or optimizer in self._session.seen:
            return False
        inner = inner_optimizers(optimizer)
        return bool(inner) and all(one in self._session.seen for one in inner)

    def _look_for_unstepped(self, optimizer: Any) -> None:
        """An optimizer that was made before the model was wrapped may hold none of its parameters."""
        others = list(self._session.optimizers.values())
        if not self._attacher.is_followed(optimizer) and (found := finding.unstepped(optimizer, others)):
            self._session.seen.add(optimizer)
            (self._session.trial.found if self._session.trial else self._session.monitoring.tell_of)(found)


def _follow_new_scaler(tap: Tap, scaler: Any) -> None:
    if isinstance(tap.engine, TorchEngine) and tap.engine.takes_scaler and not is_wrapped(scaler, "step"):
        tap.engine.follow_scaler(scaler)
        tap.lifecycle.report(Event.SETTLED)
