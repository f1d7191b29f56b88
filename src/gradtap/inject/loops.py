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
from gradtap.inject import duties, finding, known, notes, trial
from gradtap.internals import Checkpoint
from gradtap.layout.names import derives_from
from gradtap.step.tap import Tap

# Finding an optimizer's model walks the heap, and some programs make an optimizer for every batch.
_MOST_SEARCHES = 8

_scalers: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those that have scaled a loss since the last backward."""
_early: weakref.WeakSet[Tap] = weakref.WeakSet()
"""Those that were attached at a forward, until there is a backward."""
_transitions: weakref.WeakKeyDictionary[Tap, int] = weakref.WeakKeyDictionary()
"""Each tap's count of transitions after the last backward, which shows whether the next one has reached its model."""
_has_stepped: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""Under an audit, for each optimizer that has lived through a backward: whether it has stepped since."""
_searches = itertools.count()


def forward_begins(module: nn.Module) -> None:
    """An audit has to see the first backward, and under FSDP that takes hooks on its forward."""
    for key in list(known.optimizers):
        if _awaits_forward(known.optimizers.get(key), module) and (tap := _attach(key, None)):
            _early.add(tap)


def _awaits_forward(optimizer: Any, module: nn.Module) -> bool:
    return optimizer is not None and optimizer not in known.seen and bool(finding.optimizers_of(module, [optimizer]))


def give_up_inside(module: nn.Module) -> None:
    """A script may try its model out before it wraps it."""
    for tap in [tap for tap in _early if tap.is_bound]:
        model = tap.engine.model
        is_wrapper = module is not model and derives_from(module, *WRAPPERS) and model in module.modules()
        if is_wrapper or tap.engine.structure.changes():
            known.seen.difference_update(() if derives_from(module, "DeepSpeedEngine") else tap.engine.optimizers)
            duties.give_up(tap)


def loss_scaled(scaler: Any, *_: object, **__: object) -> None:
    _scalers.add(scaler)
    if known.orders().attach_early and scaler.is_enabled():  # A contribution is recorded with its backward's scale.
        loops = list(filter(_is_plain_loop, known.bound()))
        for tap in loops:
            if tap in _early and isinstance(tap.engine, TorchEngine) and tap.engine.takes_scaler:
                tap.engine.follow_scaler(scaler)
            elif len(loops) == 1:
                _follow_new_scaler(tap, scaler)


def backward_ended(*_: object, **__: object) -> None:
    """A loop that has not been attached yet is attached here, where its first gradient has not been clipped."""
    if inside_backward():
        return
    scaler = next((scaler for scaler in _scalers if scaler.is_enabled()), None)
    _scalers.clear()
    _early.clear()
    if known.orders().audit:
        _has_stepped.update({one: False for one in known.optimizers.values() if one not in _has_stepped})
    for tap in filter(_is_plain_loop, known.bound()):
        lifecycle = tap.lifecycle
        if _transitions.get(tap) == lifecycle.transitions or not lifecycle.is_settled:
            continue  # This backward was another model's.
        if lifecycle.backwards == 1 and tap.engine.structure.changes():
            known.seen.difference_update(finding.optimizers_of(tap.engine.model, list(known.optimizers.values())))
            tap.detach()  # It is attached again below, as it is now.
        elif scaler:
            _follow_new_scaler(tap, scaler)
    for key in list(known.optimizers):  # This holds no optimizer, or the search could not tell which were discarded.
        if _awaits_attaching(known.optimizers.get(key)) and (new := _attach(key, scaler)):
            new.lifecycle.report(Event.BACKWARD_BEGAN)
            new.lifecycle.report(Event.BACKWARD_ENDED)
    _transitions.update({tap: tap.lifecycle.transitions for tap in known.bound()})


def _awaits_attaching(optimizer: Any) -> bool:
    if optimizer is None or optimizer in known.seen:
        return False
    return any(parameter.grad is not None for parameter in parameters_of(optimizer))


def _follow_new_scaler(tap: Tap, scaler: Any) -> None:
    if isinstance(tap.engine, TorchEngine) and tap.engine.takes_scaler and not is_wrapped(scaler, "step"):
        tap.engine.follow_scaler(scaler)
        tap.lifecycle.report(Event.SETTLED)


def scaler_steps(scaler: Any, optimizer: Any, *_: object, **__: object) -> None:
    """The optimizer itself would not hear of first steps that overflow."""
    optimizer_steps(optimizer, scaler)
    for tap in known.bound() if scaler.is_enabled() else ():
        if optimizer in tap.engine.optimizers:  # The script scales its loss by hand.
            _follow_new_scaler(tap, scaler)


def optimizer_steps(optimizer: Any, scaler: Any = None) -> None:
    """Attach to an optimizer whose gradients no backward has brought, or that was copied and not made."""
    if _has_stepped.get(optimizer) is False:
        _has_stepped[optimizer] = True
        _look_for_unstepped(optimizer)
    if optimizer not in known.seen and not _is_creating_state():
        known.optimizers[id(optimizer)] = optimizer
        _attach(id(optimizer), scaler)


def _look_for_unstepped(optimizer: Any) -> None:
    """An optimizer that was made before the model was wrapped may hold none of its parameters."""
    is_followed = any(_is_part_of(tap, optimizer) for tap in known.bound())
    if not is_followed and (found := finding.unstepped(optimizer, list(known.optimizers.values()))):
        known.seen.add(optimizer)
        (trial.found if known.orders().trial else duties.tell_of)(found)


def _attach(key: int, scaler: Any) -> Tap | None:
    """Attach to an optimizer's model and all its optimizers, unless a trainer or an engine has the model already."""
    if (optimizer := known.optimizers.get(key)) is None:
        return None
    known.seen.add(optimizer)
    if any(_is_part_of(tap, optimizer) for tap in known.bound()):
        return None
    # An audit must know of the script's own edits, so it shares the script's attachment.
    if known.orders().audit and (theirs := [tap for tap in attached() if optimizer in tap.engine.optimizers]):
        known.seen.update(theirs[0].engine.optimizers)
        known.take_on(theirs[0])
        return None
    if next(_searches) >= _MOST_SEARCHES:
        raise UnsupportedError(f"only the first {_MOST_SEARCHES} optimizers of a process are looked at.")
    for tap in [tap for tap in known.bound() if finding.optimizers_of(tap.engine.model, [optimizer])]:
        tap.detach()  # The model has a further optimizer now, or another one.
    model = finding.model_of(optimizer)
    optimizers = finding.optimizers_of(model, list(known.optimizers.values()))
    known.seen.update(optimizers)
    if outside := finding.count_outside(model, optimizers):
        notes.say(f"{outside} of the optimizer's parameters are outside {type(model).__name__}, and not logged.")
    connect_alone(tap := Tap(known.TIMEOUT), model, finding.outermost(optimizers))
    if isinstance(tap.engine, TorchEngine):  # A scaler that this model's loss does not go through is another's.
        tap.engine.follow_scaler(scaler or torch.amp.GradScaler(enabled=False))
    known.take_on(tap, confirmed=False)
    return tap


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
