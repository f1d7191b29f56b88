"""Inside a process under `gradtap run`: attach to whatever begins to train. Nothing here may stop the training."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradtap.api.attach import connect
from gradtap.api.gradients import Gradients
from gradtap.engines.detect import WRAPPERS
from gradtap.errors import GradtapError, RankMismatchError, UnsupportedError
from gradtap.layout.names import derives_from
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

_seen: weakref.WeakSet[object] = weakref.WeakSet()
"""The trainers, engines and optimizers that have been dealt with, for better or worse."""
_taps: weakref.WeakSet[Tap] = weakref.WeakSet()
_searches, _models = itertools.count(), itertools.count(1)
_complained: set[str] = set()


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
    if _is_new(engine) and not any(tap.binding.engine.model is engine for tap in _bound()):
        _seen.update(filter(None, [engine.optimizer, engine.basic_optimizer]))
        tap = connect(Tap(_TIMEOUT), engine, None)
        follow_direct_steps(tap)
        _watch(tap)


def _scaler_steps(scaler: Any, optimizer: Any, *_: object, **__: object) -> None:
    """The optimizer itself would not hear of first steps that overflow."""
    _optimizer_steps(optimizer, scaler)


def _optimizer_steps(optimizer: Any, scaler: Any = None) -> None:
    if optimizer in _seen or _is_creating_state():
        return
    _seen.add(optimizer)
    # An optimizer that steps during another's step is part of that one.
    if any(tap.began or tap.binding.engine.optimizer is optimizer for tap in _bound()):
        return
    if next(_searches) >= _MOST_SEARCHES:
        raise UnsupportedError(f"only the first {_MOST_SEARCHES} optimizers of a process are looked at.")
    scaler = scaler or torch.amp.GradScaler(enabled=False)  # one that this step does not go through is another model's
    _watch(connect(Tap(_TIMEOUT), _model_of(optimizer), optimizer, scaler=scaler))


_EVENTS: dict[str, Callable[..., None]] = {
    "trainer_starts": _trainer_starts,
    "fit_loop_starts": _fit_loop_starts,
    "engine_trains": _engine_trains,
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
    """Distributed checkpointing and older DeepSpeed take a step on zeros, which is no part of the training."""
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
    return not callers.isdisjoint({"_init_optim_state", "initialize_optimizer_states"})


def _model_of(optimizer: Any) -> nn.Module:
    """The module with most of the optimizer's parameters: an engine's wrapper if there is one, and the outermost."""
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}

    def rank(module: nn.Module) -> tuple[int, bool, int]:
        held = sum(id(parameter) in stepped for parameter in module.parameters())
        return held, derives_from(module, *WRAPPERS, "FSDPModule"), len(list(module.modules()))

    gc.collect()
    modules = [found for found in gc.get_objects() if issubclass(type(found), nn.Module) and "_modules" in vars(found)]
    model: nn.Module | None = max(modules, key=rank, default=None)
    if model is None or not (held := rank(model)[0]):
        raise UnsupportedError(f"no module holds the parameters of this {type(optimizer).__name__}.")
    if held < len(stepped):
        _say(f"{len(stepped) - held} of the optimizer's parameters are outside {type(model).__name__}, and not logged.")
    return model


def _watch(tap: Tap) -> None:
    """Each further model, or optimizer, gets a directory of its own."""
    _taps.add(tap)
    grads, number = Gradients(tap), next(_models)
    directory = Path(os.environ[DIRECTORY], f"model-{number}" if number > 1 else "")
    handle = watch(grads, directory, int(os.environ.get(EVERY, "1")))
    record = tap.before_step[handle]

    def record_or_stop() -> None:
        try:
            record()
        except RankMismatchError as error:  # the other ranks may be there at the next step, but each wait costs
            handle.remove()
            _say(f"no longer watching, and training goes on: {error}")
        except Exception as error:
            _complain(f"a step was not logged, and training goes on: {_reason(error)}")

    tap.before_step[handle] = record_or_stop
    _note(WATCHED)
    _say(f"watching {len(grads)} parameters under {tap.binding.engine.name}, in {directory}")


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
