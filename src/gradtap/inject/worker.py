"""Inside a process under `gradtap run`: attach to whatever begins to train. Nothing here may stop the training."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradtap.api.attach import confirm, connect, connect_alone
from gradtap.api.gradients import Gradients
from gradtap.engines.backward import inside_backward
from gradtap.engines.events import Event, Phase
from gradtap.engines.hooks import is_wrapped
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.optimizers import parameters_of
from gradtap.errors import GradtapError, UnsupportedError
from gradtap.inject import finding
from gradtap.monitor.watcher import watch
from gradtap.step.tap import Tap
from gradtap.trainers import link_for
from gradtap.trainers.fabric import follow_direct_steps

# The environment variables. DeepSpeed's launcher takes those that begin with PYTHON along to other nodes.
DIRECTORY, EVERY, NOTES = "PYTHON_GRADTAP_WATCH", "PYTHON_GRADTAP_EVERY", "PYTHON_GRADTAP_NOTES"

# Empty files in the directory NOTES, which tell the command how it went.
WATCHED, FAILED = "watched", "failed"

_TIMEOUT = 120.0

# Finding an optimizer's model walks the heap, and some programs make an optimizer for every batch.
_MOST_SEARCHES = 8


@dataclass
class _Log:
    """Where one model is logged, whatever optimizers come and go."""

    directory: Path
    steps: int = 0
    announced: bool = False


_seen: weakref.WeakSet[object] = weakref.WeakSet()
"""The trainers, engines and optimizers that have been dealt with, for better or worse."""
_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By id, in the order in which they were made."""
_scalers: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those that have scaled a loss since the last backward."""
_taps: weakref.WeakSet[Tap] = weakref.WeakSet()
_transitions: weakref.WeakKeyDictionary[Tap, int] = weakref.WeakKeyDictionary()
"""Each tap's count of transitions after the last backward, which shows whether the next one has reached its model."""
_logs: weakref.WeakKeyDictionary[nn.Module, _Log] = weakref.WeakKeyDictionary()
_searches, _models = itertools.count(), itertools.count(1)
_complained: set[str] = set()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def handle(event: str, /, *args: Any, **kwargs: Any) -> None:
    if DIRECTORY in os.environ:
        with _excused():
            _EVENTS[event](*args, **kwargs)


def _trainer_starts(trainer: Any, *_: object, **__: object) -> None:
    if not _is_new(trainer):
        return
    kind, tap = link_for(trainer), Tap(_TIMEOUT)
    assert kind is not None
    link = kind(trainer, tap, functools.partial(connect, tap))
    bind = link.bind

    def bind_and_watch() -> None:
        with _excused():
            bind()
            if tap not in _taps:
                _watch(tap)

    link.bind = bind_and_watch  # type: ignore[method-assign]
    link.install()


def _fit_loop_starts(loop: Any) -> None:
    """Unlike `fit`, this runs in the workers that ddp_spawn starts, too."""
    _trainer_starts(loop.trainer)


def _engine_trains(engine: Any, *_: object, **__: object) -> None:
    if _is_new(engine) and not any(tap.engine.model is engine for tap in _bound()):
        _seen.update(filter(None, [engine.optimizer, engine.basic_optimizer]))
        tap = connect(Tap(_TIMEOUT), engine, None)
        follow_direct_steps(tap)
        _watch(tap)


def _optimizer_made(optimizer: Any, *_: object, **__: object) -> None:
    _optimizers[id(optimizer)] = optimizer


def _loss_scaled(scaler: Any, *_: object, **__: object) -> None:
    _scalers.add(scaler)


def _backward_ended() -> None:
    """A plain loop is attached here, where its first gradient has not been clipped yet."""
    if inside_backward():
        return
    scaler = next((scaler for scaler in _scalers if scaler.is_enabled()), None)
    _scalers.clear()
    for tap in filter(_is_plain_loop, _bound()):
        lifecycle = tap.lifecycle
        if _transitions.get(tap) == lifecycle.transitions or not lifecycle.is_settled:
            continue  # This backward was another model's.
        if lifecycle.backwards == 1 and tap.engine.structure.changes():
            _seen.difference_update(finding.optimizers_of(tap.engine.model, list(_optimizers.values())))
            tap.detach()  # It is attached again below, as it is now.
        elif scaler:
            _follow_new_scaler(tap, scaler)
    for key in list(_optimizers):  # This holds no optimizer, or the search could not tell which ones were discarded.
        if _awaits_attaching(_optimizers.get(key)) and (new := _attach(key, scaler)):
            new.lifecycle.report(Event.BACKWARD_BEGAN)
            new.lifecycle.report(Event.BACKWARD_ENDED)
    _transitions.update({tap: tap.lifecycle.transitions for tap in _bound()})


def _awaits_attaching(optimizer: Any) -> bool:
    if optimizer is None or optimizer in _seen:
        return False
    return any(parameter.grad is not None for parameter in parameters_of(optimizer))


def _follow_new_scaler(tap: Tap, scaler: Any) -> None:
    if isinstance(tap.engine, TorchEngine) and tap.engine.takes_scaler and not is_wrapped(scaler, "step"):
        tap.engine.follow_scaler(scaler)
        tap.lifecycle.report(Event.SETTLED)


def _scaler_steps(scaler: Any, optimizer: Any, *_: object, **__: object) -> None:
    """The optimizer itself would not hear of first steps that overflow."""
    _optimizer_steps(optimizer, scaler)
    for tap in _bound() if scaler.is_enabled() else ():
        if optimizer in tap.engine.optimizers:  # The script scales its loss by hand.
            _follow_new_scaler(tap, scaler)


def _optimizer_steps(optimizer: Any, scaler: Any = None) -> None:
    """Attach to an optimizer whose gradients no backward has brought, or that was copied and not made."""
    if optimizer not in _seen and not _is_creating_state():
        _optimizer_made(optimizer)
        _attach(id(optimizer), scaler)


def _attach(key: int, scaler: Any) -> Tap | None:
    """Attach to an optimizer's model and all its optimizers, unless a trainer or an engine has the model already."""
    if (optimizer := _optimizers.get(key)) is None:
        return None
    _seen.add(optimizer)
    if any(_is_part_of(tap, optimizer) for tap in _bound()):
        return None
    if next(_searches) >= _MOST_SEARCHES:
        raise UnsupportedError(f"only the first {_MOST_SEARCHES} optimizers of a process are looked at.")
    for tap in [tap for tap in _bound() if finding.optimizers_of(tap.engine.model, [optimizer])]:
        tap.detach()  # The model has a further optimizer now, or another one.
    model = finding.model_of(optimizer)
    optimizers = finding.optimizers_of(model, list(_optimizers.values()))
    _seen.update(optimizers)
    if outside := finding.count_outside(model, optimizers):
        _say(f"{outside} of the optimizer's parameters are outside {type(model).__name__}, and not logged.")
    connect_alone(tap := Tap(_TIMEOUT), model, finding.outermost(optimizers))
    if isinstance(tap.engine, TorchEngine):  # A scaler that this model's loss does not go through is another's.
        tap.engine.follow_scaler(scaler or torch.amp.GradScaler(enabled=False))
    _watch(tap, confirmed=False)
    return tap


def _is_plain_loop(tap: Tap) -> bool:
    return isinstance(tap.engine, TorchEngine) and not tap.trainer_steps


def _is_part_of(tap: Tap, optimizer: Any) -> bool:
    """Whether the optimizer is stepped by the trainer or the engine that the tap follows."""
    if _is_plain_loop(tap):
        return False
    return tap.lifecycle.phase is Phase.STEPPING or bool(finding.optimizers_of(tap.engine.model, [optimizer]))


_EVENTS: dict[str, Callable[..., None]] = {
    "trainer_starts": _trainer_starts,
    "fit_loop_starts": _fit_loop_starts,
    "engine_trains": _engine_trains,
    "optimizer_made": _optimizer_made,
    "loss_scaled": _loss_scaled,
    "backward_ended": _backward_ended,
    "scaler_steps": _scaler_steps,
    "optimizer_steps": _optimizer_steps,
}


def _is_new(candidate: object) -> bool:
    new = candidate not in _seen
    _seen.add(candidate)
    return new


def _bound() -> list[Tap]:
    return [tap for tap in _taps if tap.is_bound]


def _is_creating_state() -> bool:
    """Distributed checkpointing and older DeepSpeed take a step on zeros, which is no part of the training.

    https://github.com/pytorch/pytorch/issues/164929 and https://github.com/deepspeedai/DeepSpeed/pull/5104
    """
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
    return not callers.isdisjoint({"_init_optim_state", "initialize_optimizer_states"})


def _watch(tap: Tap, *, confirmed: bool = True) -> None:
    """Each further model gets a directory of its own."""
    _taps.add(tap)
    if (log := _logs.get(tap.engine.model)) is None:
        number = next(_models)
        log = _logs[tap.engine.model] = _Log(Path(os.environ[DIRECTORY], f"model-{number}" if number > 1 else ""))
    tap.lifecycle.resume(log.steps)
    handle = watch(Gradients(tap), log.directory, int(os.environ.get(EVERY, "1")))
    record = tap.callbacks.before_step[handle]

    def record_quietly() -> None:
        nonlocal confirmed
        if not confirmed and not (confirmed := _confirm(tap, log)):
            return
        log.steps = tap.step + 1
        try:
            record()
        except Exception as error:  # The script may have turned the watch's warnings into errors.
            _complain(f"a step was not logged, and training goes on: {_reason(error)}")

    tap.callbacks.before_step[handle] = record_quietly
    if confirmed:
        _announce(tap, log)


def _confirm(tap: Tap, log: _Log) -> bool:
    """At the first step the ranks are together, and can finish attaching."""
    with _excused():
        confirm(tap)
        _announce(tap, log)
        return True
    tap.detach()
    return False


def _announce(tap: Tap, log: _Log) -> None:
    if not log.announced:
        log.announced = True
        _note(WATCHED)
        _say(f"watching {len(Gradients(tap))} parameters under {tap.engine.name}, in {log.directory}")


@contextlib.contextmanager
def _excused() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _note(FAILED)
        _complain(f"not watching, and training goes on: {_reason(error)}")


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, GradtapError) else f"{type(error).__name__}: {error}"


def _note(name: str) -> None:
    with contextlib.suppress(OSError, KeyError):  # on another node, the directory is not there
        Path(os.environ[NOTES], name).touch()


def _say(message: str) -> None:
    """Once a node."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    if rank == 0 or os.environ.get("LOCAL_RANK") == "0":
        print(f"gradtap run: {message}", file=sys.stderr)


def _complain(message: str) -> None:
    """A fault that comes back on every step must not drown the training's own output."""
    if message not in _complained and len(_complained) < 10:
        _complained.add(message)
        _say(message)
