"""Which optimizers and modules of a plain loop make one attachment. The ranks confirm it at the first step."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from gradtap.api.attach import attached, connect_alone
from gradtap.engines.events import Phase
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.members import Members, parameter_ids
from gradtap.engines.pytorch.optimizers import has_gradient, parameters_of, trained_by
from gradtap.errors import UnsupportedError
from gradtap.internals import Fsdp1
from gradtap.session import finding
from gradtap.session.session import TIMEOUT, Session, is_plain_loop
from gradtap.step.tap import Tap
from gradtap.step.turns import Turns, name_of_turn

# Finding an optimizer's model walks the heap, and some programs make a model for every batch.
_MOST_MODELS = 16
_MOST_CHANGES = 8


class Attacher:
    def __init__(self, session: Session, turns: Turns) -> None:
        self._session, self._turns = session, turns
        self._bare: weakref.WeakSet[Any] = weakref.WeakSet()
        """Optimizers of tensors that backward reaches and no module holds. One batch's attack has such a one too."""
        self._has_looked_for_masters = False
        self._changes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """By optimizer, for how many steps running its model has changed."""
        self._replaced: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those that hold what has left their model, and have a successor."""
        self._model_steps = self._searches = self._bare_models = 0
        self._made_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """For each optimizer that was never attached to, how many steps the models had taken when it was made."""

    def optimizer_made(self, optimizer: Any) -> None:
        self._made_at[optimizer] = self._model_steps

    def optimizer_steps(self, optimizer: Any) -> None:
        self._model_steps += optimizer not in self._bare
        if optimizer in self._replaced:  # It is in use after all.
            self._replaced.discard(optimizer)
            self._session.seen.discard(optimizer)

    def is_passing(self, optimizer: Any) -> bool:
        """Whether it is one of bare tensors that has yet to live through a model's step."""
        return optimizer in self._bare and self._made_at.get(optimizer) == self._model_steps

    def awaits_attaching(self, optimizer: Any) -> bool:
        is_open = optimizer is not None and optimizer not in self._session.seen and not self.is_passing(optimizer)
        return is_open and has_gradient(optimizer)

    def awaits_copying(self, optimizer: Any) -> bool:
        """Whether it holds master weights of a model that has a gradient. By its step, that may have been clipped."""
        if optimizer is None or optimizer in self._session.seen or optimizer in self._bare:
            return False
        if self._has_looked_for_masters or len(self._session.optimizers) > 1:  # Each look walks the heap.
            return False
        self._has_looked_for_masters, model = True, finding.model_of_masters(optimizer)
        return not isinstance(model, dict) and finding.has_any_gradient(model)

    def attach(
        self, key: int, scaler: Any, *, after_backward: bool = False, called: nn.Module | None = None
    ) -> Tap | None:
        """Attach to an optimizer's model and all that step with it, unless a trainer or an engine has it."""
        if len(self._sharing([self._session.optimizers.get(key)])) > 1:
            gc.collect()  # One that the script has discarded may be gone on some ranks, and not yet on others.
        if (optimizer := self._session.optimizers.get(key)) is None:
            return None
        self._session.seen.add(optimizer)
        if self.is_followed(optimizer) or self._take_on_scripts_own(optimizer):
            return None
        together = self._reached_with(optimizer) if after_backward else [optimizer]
        model = (
            self._model_of(optimizer, after_backward, called)
            if len(together) == 1
            else finding.model_of(*together, names=self._session.orders.names)
        )
        if model == {} and self._waits_without_module(optimizer, after_backward):
            self._session.seen.discard(optimizer)
            return None
        return self._connect(optimizer, model, scaler)

    def release(self, tap: Tap) -> bool:
        """Detach from a model that has changed, to attach to it as it is now. True if it has a new optimizer."""
        modules, own, change = tap.engine.all_modules, tap.engine.optimizers, tap.engine.structure.changes()
        gone = {id(slot.parameter) for slot in tap.engine.slots}.difference(*map(parameter_ids, modules))
        self._changes[own[0]] = 1 + self._changes.get(own[0], 0) * (tap.lifecycle.clock.steps <= 1)
        tap.detach()
        if self._changes[own[0]] > _MOST_CHANGES:
            raise UnsupportedError(f"the script is {change} at every step. Write into the parameter that is there.")
        new = [one for one in self._optimizers_of(modules) if one not in self._session.stepped]
        self._replaced.update(one for one in own if new and one not in new and gone & trained_by([one]))
        self._session.seen.difference_update(
            one for one in (*own, *self._optimizers_of(modules)) if one not in self._replaced
        )
        return bool(new)

    def is_followed(self, optimizer: Any) -> bool:
        return any(_is_part_of(tap, optimizer) for tap in self._session.bound())

    def _take_on_scripts_own(self, optimizer: Any) -> bool:
        """An audit must know of the script's own edits, so it shares the script's attachment."""
        theirs = [tap for tap in attached() if optimizer in tap.engine.optimizers] if self._session.orders.audit else []
        if theirs:
            self._session.seen.update(theirs[0].engine.optimizers)
            self._session.take_on(theirs[0])
        return bool(theirs)

    def _waits_without_module(self, optimizer: Any, after_backward: bool) -> bool:
        """Beside a model, it is attached only once it has shown that it lasts."""
        if after_backward:
            is_new = optimizer not in self._bare
            self._bare.add(optimizer)
            others = self._session.optimizers.values()
            if self._model_steps or any(one not in self._bare for one in others) or self._has_model():
                return self.is_passing(optimizer)
            if is_new:
                self._bare_models += 1
                _require_room(self._bare_models)
            return False
        if optimizer not in self._bare:
            raise UnsupportedError(
                f"no module holds the parameters of this {type(optimizer).__name__}, and no backward reaches them. "
                "Master weights are followed only as one fp32 tensor for each 16-bit parameter."
            )
        return False

    def _reached_with(self, optimizer: Any) -> list[Any]:
        """The optimizers of one first backward make one step, until they show that they take turns."""
        found = [one for one in self._session.optimizers.values() if one is optimizer or self.awaits_attaching(one)]
        is_plain = all(
            type(p) is nn.Parameter and not Fsdp1.flattened.is_on(p) for one in found for p in parameters_of(one)
        )
        return found if is_plain else [optimizer]

    def _connect(self, optimizer: Any, model: nn.Module | dict[str, nn.Module], scaler: Any) -> Tap:
        modules = list(model.values()) if isinstance(model, dict) else [model]
        if self._detach_from(optimizer):
            gc.collect()  # An optimizer that the script has discarded was kept by its attachment.
        found = [optimizer, *(one for one in self._optimizers_of(modules) if not self._is_anothers(one, modules))]
        optimizers = [one for one in self._session.optimizers.values() if one in found]
        own = self._turns.with_(optimizer, optimizers)
        others = frozenset(id(p) for one in optimizers if one not in own for p in parameters_of(one))
        own += [one for one in self._sharing(own) if one not in own]
        for one in own:
            self._detach_from(one)
        self._session.seen.update(own)
        self._made_at.pop(optimizer, None)
        connect_alone(tap := Tap(TIMEOUT), model, finding.outermost(own), others - trained_by(own))
        if isinstance(tap.engine, TorchEngine):  # A scaler that this model's loss does not go through is another's.
            tap.engine.follow_scaler(scaler or torch.amp.GradScaler(enabled=False))
        self._session.take_on(tap, confirmed=False, name=self._name_of(tap, modules))
        return tap

    def _is_anothers(self, optimizer: Any, modules: Sequence[nn.Module]) -> bool:
        """As that of an earlier phase is, whose encoder has been frozen and given a new head."""
        trained = trained_by([optimizer])
        is_elsewhere = bool(trained) and all(trained.isdisjoint(parameter_ids(module)) for module in modules)
        return optimizer in self._replaced or (is_elsewhere and optimizer in self._session.stepped)

    def _sharing(self, optimizers: Sequence[Any]) -> list[Any]:
        trained = trained_by(optimizers)
        in_use = (one for one in self._session.optimizers.values() if one not in self._replaced)
        return [one for one in in_use if trained & trained_by([one])]

    def _optimizers_of(self, modules: Iterable[nn.Module]) -> list[Any]:
        return finding.optimizers_of(modules, list(self._session.optimizers.values()))

    def _detach_from(self, optimizer: Any) -> bool:
        """The model has a further optimizer now, or another one."""
        trained, loops = trained_by([optimizer]), self._session.loops()
        taps = [tap for tap in loops if not trained.isdisjoint(id(slot.parameter) for slot in tap.engine.slots)]
        for tap in taps:
            tap.detach()
        return bool(taps)

    def _model_of(
        self, optimizer: Any, after_backward: bool, called: nn.Module | None
    ) -> nn.Module | dict[str, nn.Module]:
        """A model that has been seen before is not searched for, however many optimizers it gets."""
        if optimizer in self._bare:
            return {}
        if not any(isinstance(p, nn.Parameter) for p in parameters_of(optimizer)):
            return {} if after_backward else finding.model_of_masters(optimizer, called)
        wanted = set(map(id, parameters_of(optimizer)))
        known = [model for model in self._session.monitoring.models if not isinstance(model, Members)]
        if (whole := next((model for model in known if wanted <= parameter_ids(model)), None)) is not None:
            return whole
        self._searches += not any(wanted & parameter_ids(model) for model in known)
        _require_room(self._searches)
        found = finding.model_of(optimizer, names=self._session.orders.names)
        # A module has no truth value: a compiled one raises, and some are empty.
        return finding.model_of_masters(optimizer, called) if found == {} and not after_backward else found

    def _has_model(self) -> bool:
        return any(one not in self._bare for tap in self._session.bound() for one in tap.engine.optimizers)

    def _name_of(self, tap: Tap, modules: Sequence[nn.Module]) -> str:
        """Nothing, unless the script has optimizers for other parameters too."""
        own = {id(slot.parameter) for slot in tap.engine.slots}
        if isinstance(tap.engine, TorchEngine) and tap.engine.scope.takes_turns:
            return name_of_turn(tap)
        others = [one for one in self._session.optimizers.values() if own.isdisjoint(map(id, parameters_of(one)))]
        if all(one in tap.engine.optimizers for one in others):  # Another's parameters may be frozen just now.
            return ""
        return finding.name_of(modules[0] if modules else tap.engine.slots[0].parameter)


def _require_room(models: int) -> None:
    if models > _MOST_MODELS:
        raise UnsupportedError(f"only the first {_MOST_MODELS} models of a process are looked for.")


def _is_part_of(tap: Tap, optimizer: Any) -> bool:
    """Whether the optimizer is stepped by the trainer or the engine that the tap follows."""
    if is_plain_loop(tap):
        return False
    return tap.lifecycle.phase is Phase.STEPPING or bool(finding.optimizers_of(tap.engine.all_modules, [optimizer]))
