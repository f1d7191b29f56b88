"""Attaching to trainers, engines and schedules. They begin at a call that all ranks make, so it can be collective."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import nn

from gradtap.api.attach import connect, link_of
from gradtap.engines.pytorch.pipeline import stages_of
from gradtap.inject import finding, known, notes, presence
from gradtap.internals import Schedule
from gradtap.step.tap import Tap
from gradtap.trainers import link_for
from gradtap.trainers.fabric import follow_direct_steps

_megatron_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def trainer_starts(trainer: Any, *_: object, **__: object) -> None:
    if not known.is_new(trainer):
        return
    # An audit must know of the script's own edits, so it shares the script's attachment.
    kind, theirs = link_for(trainer), link_of(trainer) if known.orders().audit else None
    assert kind is not None
    tap = theirs.tap if theirs else Tap(known.TIMEOUT)
    link = theirs or kind(trainer, tap, functools.partial(connect, tap))
    bind = link.bind

    def bind_and_take_on() -> None:
        if theirs:
            bind()
        with notes.excused():
            presence.require_all()
            if not theirs:
                bind()
            known.take_on(tap)

    link.bind = bind_and_take_on  # type: ignore[method-assign]
    if not theirs:
        link.install()


def fit_loop_starts(loop: Any) -> None:
    """Unlike `fit`, this runs in the workers that ddp_spawn starts, too."""
    trainer_starts(loop.trainer)


def deepspeed_made(_: None, engine: Any, *__: object, **___: object) -> None:
    known.seen.update(filter(None, [engine.optimizer, engine.basic_optimizer]))


def deepspeed_trains(engine: Any, *_: object, **__: object) -> None:
    if known.is_new(engine) and not any(tap.engine.model is engine for tap in known.bound()):
        deepspeed_made(None, engine)
        follow_direct_steps(_connect(engine, None))


def boosted(result: tuple[Any, ...], *_: object, **__: object) -> None:
    model, optimizer = result[:2]
    if optimizer is not None:
        known.seen.add(optimizer.optim)
        _connect(model, optimizer)


def megatron_optimizer_made(optimizer: Any, *_: object, **__: object) -> None:
    _megatron_optimizers[id(optimizer)] = optimizer


def megatron_trains(*_: object, model: Any = None, forward_only: bool = False, **__: object) -> None:
    """A schedule begins. All stages get here before any of them waits for another."""
    chunks = model if isinstance(model, list) else [model]
    if forward_only or chunks[0] in known.seen:
        return
    optimizer = finding.megatron_optimizer(list(_megatron_optimizers.values()))
    if optimizer is not None and known.is_new(optimizer):
        known.seen.update(chunks)
        _connect(chunks, optimizer)


def megatron_forward(chunk: Any, *_: object, **__: object) -> None:
    """For a loop that uses no schedule."""
    if torch.is_grad_enabled():
        megatron_trains(model=chunk)


def schedule_steps(schedule: Any, *_: object, **__: object) -> None:
    if schedule in known.seen or not Schedule.has_backward(schedule):
        return
    modules = nn.ModuleList(stage.submod for stage in stages_of(schedule))
    optimizers = finding.optimizers_of(modules, list(known.optimizers.values()))
    known.seen.update([schedule, *optimizers])
    _connect(schedule, finding.outermost(optimizers))


def _connect(model: Any, optimizer: Any) -> Tap:
    presence.require_all()
    known.take_on(tap := connect(Tap(known.TIMEOUT), model, optimizer))
    known.seen.update(filter(None, tap.engine.torch_optimizers()))
    return tap
