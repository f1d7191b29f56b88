"""Attaching to a plain loop, which says nothing. The ranks may be apart, so they confirm it at the first step."""

from __future__ import annotations

import gc
import traceback
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from gradtap.api.attach import attached, connect_alone
from gradtap.engines.events import Event, Phase
from gradtap.engines.hooks import is_wrapped
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.masters import masters_of
from gradtap.engines.pytorch.members import Members, parameter_ids
from gradtap.engines.pytorch.optimizers import has_gradient, parameters_of, trained_by
from gradtap.engines.wrappers import WRAPPERS
from gradtap.errors import UnsupportedError
from gradtap.internals import Checkpoint, Fsdp1
from gradtap.layout.names import derives_from
from gradtap.session import finding
from gradtap.session.session import TIMEOUT, Session
from gradtap.step.tap import Tap
from gradtap.step.turns import FIRST_STEPS, Turns, missed_backward, name_of_turn

# Finding an optimizer's model walks the heap, and some programs make a model for every batch.
_MOST_SEARCHES = 16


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
        self._turns, self._searches = Turns(), 0
        self._bare: weakref.WeakSet[Any] = weakref.WeakSet()
        """Optimizers of tensors that backward reaches and no module holds. One batch's attack has such a one too."""
        self._without_masters: weakref.WeakSet[Any] = weakref.WeakSet()
        self._replaced: weakref.WeakSet[Any] = weakref.WeakSet()
        self._clipped: set[int] = set()
        """The ids of what the script has clipped since the last backward."""
        self._model_steps = 0
        self._made_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """For each optimizer that was never attached to, how many steps the models had taken when it was made."""

    def optimizer_made(self, optimizer: Any) -> None:
        self._made_at[optimizer] = self._model_steps

    def forward_begins(self, module: nn.Module) -> None:
        """An audit has to see the first backward, and under FSDP that takes hooks on its forward."""
        for key in list(self._session.optimizers):
            is_due = self._awaits_forward(self._session.optimizers.get(key), module)
            if is_due and (tap := self._attach(key, None, called=module)):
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
            loops = self._loops()
            for tap in loops:
                if tap in self._early and isinstance(tap.engine, TorchEngine) and tap.engine.takes_scaler:
                    tap.engine.follow_scaler(scaler)
                elif len(loops) == 1:
                    _follow_new_scaler(tap, scaler)

    def backward_ended(self, losses: Sequence[Any]) -> None:
        """A loop that has not been attached yet is attached here, where its first gradient has not been clipped."""
        scaler = next((scaler for scaler in self._scalers if scaler.is_enabled()), None)
        self._scalers.clear()
        self._early.clear()
        self._clipped.clear()
        if self._session.orders.audit:
            self._has_stepped.update(
                {one: False for one in self._session.optimizers.values() if one not in self._has_stepped}
            )
        if [tap for tap in self._loops() if self._detach_if_changed(tap, scaler)]:
            gc.collect()  # An optimizer that the script has discarded was kept by its attachment.
        # This holds no optimizer, or the search could not tell which were discarded.
        for key in list(self._session.optimizers):
            if self._awaits_attaching(self._session.optimizers.get(key)):
                missed_backward(self._attach(key, scaler, after_backward=True), losses)
            elif self._awaits_copying(self._session.optimizers.get(key)):
                missed_backward(self._attach(key, scaler), losses)
        for tap in self._loops():
            self._split(tap, scaler, losses)
        self._transitions.update({tap: tap.lifecycle.transitions for tap in self._session.bound()})

    def _loops(self) -> list[Tap]:
        return list(filter(_is_plain_loop, self._session.bound()))

    def _detach_if_changed(self, tap: Tap, scaler: Any) -> bool:
        """After a backward. The model is then attached again, as it is now."""
        lifecycle, structure = tap.lifecycle, tap.engine.structure
        if self._transitions.get(tap) == lifecycle.transitions or not lifecycle.is_settled:
            has_changed = bool(structure.outside())  # This backward was another model's, or all its tensors are new.
        elif not (has_changed := lifecycle.backwards <= 1 and bool(structure.changes())) and scaler:
            _follow_new_scaler(tap, scaler)
        if has_changed:
            self._release(tap)
        return has_changed

    def _release(self, tap: Tap) -> None:
        """An optimizer that holds what has left the model, and has a successor, must not bring stale gradients back."""
        modules, own = tap.engine.all_modules, tap.engine.optimizers
        if self._session.trial:
            self._session.notes.say(f"the audit begins anew, after the script's {tap.engine.structure.changes()}")
        new = [one for one in self._optimizers_of(modules) if one not in self._session.stepped]
        gone = {id(slot.parameter) for slot in tap.engine.slots}.difference(*map(parameter_ids, modules))
        self._replaced.update(one for one in own if new and one not in new and gone & trained_by([one]))
        self._session.seen.difference_update(
            one for one in (*own, *self._optimizers_of(modules)) if one not in self._replaced
        )
        tap.detach()

    def clips(self, parameters: Sequence[torch.Tensor]) -> None:
        """The last moment to attach to gradients that no backward has brought, as those that a script assigns."""
        given = set(map(id, parameters))
        for key in list(self._session.optimizers):
            if self._awaits_clipping(self._session.optimizers.get(key), given):
                missed_backward(self._attach(key, None))
        self._clipped |= given

    def _awaits_clipping(self, optimizer: Any, given: set[int]) -> bool:
        if optimizer is None or optimizer in self._session.seen or self._is_passing(optimizer):
            return False
        return not given.isdisjoint(trained_by([optimizer])) and has_gradient(optimizer)

    def _is_passing(self, optimizer: Any) -> bool:
        """Whether it is one of bare tensors that has yet to live through a model's step."""
        return optimizer in self._bare and self._made_at.get(optimizer) == self._model_steps

    def _awaits_attaching(self, optimizer: Any) -> bool:
        is_open = optimizer is not None and optimizer not in self._session.seen and not self._is_passing(optimizer)
        return is_open and has_gradient(optimizer)

    def _awaits_copying(self, optimizer: Any) -> bool:
        """Whether it holds master weights of a model that has a gradient. By its step, that may have been clipped."""
        if optimizer is None or self._made_at.get(optimizer) != 0:
            return False
        if any(optimizer in known for known in (self._session.seen, self._bare, self._without_masters)):
            return False
        if isinstance(model := finding.model_of_masters(optimizer), dict):
            self._without_masters.add(optimizer)
            return False
        return finding.has_any_gradient(model)

    def _optimizers_of(self, modules: Iterable[nn.Module]) -> list[Any]:
        return finding.optimizers_of(modules, list(self._session.optimizers.values()))

    def _split(self, tap: Tap, scaler: Any, losses: Sequence[Any]) -> None:
        """Optimizers that turn out to take turns each get an attachment of their own."""
        if not isinstance(engine := tap.engine, TorchEngine) or len(engine.optimizers) < 2 or tap in attached():
            return
        if sides := self._turns.split(tap):
            self._session.monitoring.give_up(tap)
            attachments = [self._attach(id(side[0]), scaler) for side in sides]
            missed_backward(attachments[bool(engine.stepping.stepped_alone)], losses)
        elif self._turns.overlap(tap):
            self._session.monitoring.give_up(tap, FIRST_STEPS)
            raise UnsupportedError(
                "these optimizers take turns on parameters that they share, or under FSDP, so their steps cannot be "
                "told apart. Call gradtap.attach(module, optimizer) in the script, for each of them."
            )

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
        self._session.stepped.add(optimizer)
        self._model_steps += optimizer not in self._bare
        if optimizer in self._replaced:  # It is in use after all.
            self._replaced.discard(optimizer)
            self._session.seen.discard(optimizer)
        for tap in self._loops():
            if optimizer in tap.engine.optimizers and tap.engine.structure.outside():
                self._release(tap)
        if optimizer not in self._session.seen and not self._is_passing(optimizer) and not _is_creating_state():
            self._session.optimizers[id(optimizer)] = optimizer
            if clipped := self._clipped & trained_by([optimizer]):  # Its next step is the first that can be right.
                self._clipped -= clipped
            else:
                self._attach(id(optimizer), scaler)

    def _look_for_unstepped(self, optimizer: Any) -> None:
        """An optimizer that was made before the model was wrapped may hold none of its parameters."""
        others = list(self._session.optimizers.values())
        if not self._is_followed(optimizer) and (found := finding.unstepped(optimizer, others)):
            self._session.seen.add(optimizer)
            (self._session.trial.found if self._session.trial else self._session.monitoring.tell_of)(found)

    def _attach(
        self, key: int, scaler: Any, *, after_backward: bool = False, called: nn.Module | None = None
    ) -> Tap | None:
        """Attach to an optimizer's model and all that step with it, unless a trainer or an engine has it."""
        if len(self._sharing([self._session.optimizers.get(key)])) > 1:
            gc.collect()  # One that the script has discarded may be gone on some ranks, and not yet on others.
        if (optimizer := self._session.optimizers.get(key)) is None:
            return None
        self._session.seen.add(optimizer)
        if self._is_followed(optimizer) or self._take_on_scripts_own(optimizer):
            return None
        together = self._reached_with(optimizer) if after_backward else [optimizer]
        model = self._model_of(optimizer, after_backward, called) if len(together) == 1 else finding.model_of(*together)
        if model == {} and self._waits_without_module(optimizer, after_backward):
            self._session.seen.discard(optimizer)
            return None
        return self._connect(optimizer, model, scaler)

    def _is_followed(self, optimizer: Any) -> bool:
        return any(_is_part_of(tap, optimizer) for tap in self._session.bound())

    def _take_on_scripts_own(self, optimizer: Any) -> bool:
        """An audit must know of the script's own edits, so it shares the script's attachment."""
        theirs = [tap for tap in attached() if optimizer in tap.engine.optimizers] if self._session.orders.audit else []
        if theirs:
            self._session.seen.update(theirs[0].engine.optimizers)
            self._session.take_on(theirs[0])
        return bool(theirs)

    def _waits_without_module(self, optimizer: Any, after_backward: bool) -> bool:
        """Beside a model, it is attached only at a step, once it has shown that it lasts."""
        if after_backward:
            is_new = optimizer not in self._bare
            self._bare.add(optimizer)
            others = self._session.optimizers.values()
            if self._model_steps or any(one not in self._bare for one in others) or self._has_model():
                return self._is_passing(optimizer)
            self._count_search(is_new)
            return False
        if optimizer not in self._bare:
            raise UnsupportedError(
                f"no module holds the parameters of this {type(optimizer).__name__}, and no backward reaches them. "
                "Master weights are followed only as one fp32 tensor for each 16-bit parameter."
            )
        return False

    def _reached_with(self, optimizer: Any) -> list[Any]:
        """The optimizers of one first backward make one step, until they show that they take turns."""
        found = [one for one in self._session.optimizers.values() if one is optimizer or self._awaits_attaching(one)]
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

    def _detach_from(self, optimizer: Any) -> bool:
        """The model has a further optimizer now, or another one."""
        trained, loops = trained_by([optimizer]), self._loops()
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
        self._count_search(not any(wanted & parameter_ids(model) for model in known))
        found = finding.model_of(optimizer)  # A module has no truth value: a compiled one raises, and some are empty.
        return finding.model_of_masters(optimizer, called) if found == {} and not after_backward else found

    def _count_search(self, is_new: bool) -> None:
        self._searches += is_new
        if self._searches > _MOST_SEARCHES:
            raise UnsupportedError(f"only the first {_MOST_SEARCHES} models of a process are looked for.")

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
    return tap.lifecycle.phase is Phase.STEPPING or bool(finding.optimizers_of(tap.engine.all_modules, [optimizer]))


def _is_creating_state() -> bool:
    """Distributed checkpointing, older DeepSpeed and Megatron take a step that is no part of the training.

    https://github.com/pytorch/pytorch/issues/164929 and https://github.com/deepspeedai/DeepSpeed/pull/5104
    """
    callers = [(frame.f_globals.get("__package__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)]
    return any(
        name in (Checkpoint.create_state.text, "initialize_optimizer_states")
        or ("dummy" in name and str(package).startswith("megatron.core.optimizer"))
        for package, name in callers
    )
