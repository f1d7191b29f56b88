"""Attaching to trainers, engines and schedules. They begin at a call that all ranks make, so it can be collective."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from gradtap.api.attach import connect, link_of
from gradtap.engines.deepspeed import has_optimizer
from gradtap.engines.pytorch.members import parameter_ids
from gradtap.engines.pytorch.optimizers import trained_by
from gradtap.engines.pytorch.pipeline import stages_of
from gradtap.internals import Schedule
from gradtap.layout.batches import tensors_in
from gradtap.session import finding
from gradtap.session.session import TIMEOUT, Session
from gradtap.step.tap import Tap
from gradtap.trace.events import Graph
from gradtap.trainers import link_for
from gradtap.trainers.fabric import follow_direct_steps

_MOST_MISSES = 16
"""Each look walks the graph. An engine that trains only later is attached at its own `backward` or `step`."""


class Frameworks:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._megatron_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._schedules: weakref.WeakKeyDictionary[Tap, weakref.ref[Any]] = weakref.WeakKeyDictionary()
        self._untrained: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """The DeepSpeed engines that were called and have yet to train, each with the backwards that have missed it."""

    def trainer_starts(self, trainer: Any, *_: object, **__: object) -> None:
        if not self._session.is_new(trainer):
            return
        # An audit must know of the script's own edits, so it shares the script's attachment.
        kind, theirs = link_for(trainer), link_of(trainer) if self._session.orders.audit else None
        assert kind is not None
        tap = theirs.tap if theirs else Tap(TIMEOUT)
        link = theirs or kind(trainer, tap, functools.partial(connect, tap))
        bind = link.bind

        def bind_and_take_on() -> None:
            if theirs:
                bind()
            with self._session.notes.attaching():
                self._session.presence.require_all()
                if not theirs:
                    bind()
                self._session.take_on(tap)

        link.bind = bind_and_take_on  # type: ignore[method-assign]
        if not theirs:
            link.install()

    def fit_loop_starts(self, loop: Any) -> None:
        """Unlike `fit`, this runs in the workers that ddp_spawn starts, too."""
        # With several optimizers, the module's own code is the loop, and they may take turns.
        if len(loop.trainer.optimizers) < 2:
            self.trainer_starts(loop.trainer)

    def deepspeed_made(self, _: None, engine: Any, *__: object, **___: object) -> None:
        self._session.seen.update(filter(None, [engine.optimizer, engine.basic_optimizer]))

    def deepspeed_called(self, engine: Any, *_: object, **__: object) -> None:
        if torch.is_grad_enabled() and engine not in self._session.seen and has_optimizer(engine):
            self._untrained.setdefault(engine, 0)

    def autograd_begins(self, tensors: Any) -> None:
        """For a script that calls `loss.backward()`. An engine that this reaches reduces, so all ranks are here."""
        waiting = [engine for engine, misses in self._untrained.items() if misses < _MOST_MISSES]
        reached = set(Graph(tensors_in([tensors]), False).leaves if waiting else ())
        for engine in waiting:
            self._untrained[engine] += 1
            if not reached.isdisjoint(parameter_ids(engine)):
                self.deepspeed_trains(engine)

    def deepspeed_trains(self, engine: Any, *_: object, **__: object) -> None:
        self._untrained.pop(engine, None)
        if self._session.is_new(engine) and not any(tap.engine.model is engine for tap in self._session.bound()):
            self.deepspeed_made(None, engine)
            follow_direct_steps(self._connect(engine, None))

    def boosted(self, result: tuple[Any, ...], *_: object, **__: object) -> None:
        model, optimizer = result[:2]
        if optimizer is not None:
            self._session.seen.add(optimizer.optim)
            self._connect(model, optimizer)

    def megatron_optimizer_made(self, optimizer: Any, *_: object, **__: object) -> None:
        self._megatron_optimizers[id(optimizer)] = optimizer

    def megatron_trains(self, *_: object, model: Any = None, forward_only: bool = False, **__: object) -> None:
        """A schedule begins. All stages get here before any of them waits for another."""
        chunks = model if isinstance(model, list) else [model]
        if forward_only or chunks[0] in self._session.seen:
            return
        optimizer = finding.megatron_optimizer(list(self._megatron_optimizers.values()))
        if optimizer is not None and self._session.is_new(optimizer):
            self._session.seen.update(chunks)
            self._connect(chunks, optimizer)

    def megatron_forward(self, chunk: Any, *_: object, **__: object) -> None:
        """For a loop that uses no schedule."""
        if torch.is_grad_enabled():
            self.megatron_trains(model=chunk)

    def schedule_steps(self, schedule: Any, *_: object, **__: object) -> None:
        """Another schedule takes the last one's place, and a new optimizer that of those with the same parameters."""
        if not Schedule.has_backward(schedule):
            return
        modules, known = [stage.submod for stage in stages_of(schedule)], list(self._session.optimizers.values())
        unseen = [one for one in known if one not in self._session.seen]
        new = finding.optimizers_of(modules, unseen) if unseen else []
        earlier = [tap for tap in self._schedules if tap.is_bound and modules[0] in tap.engine.all_modules]
        if schedule in self._session.seen and not new and all(self._schedules[tap]() is schedule for tap in earlier):
            return
        kept = [one for tap in earlier for one in tap.engine.optimizers if not trained_by([one]) & trained_by(new)]
        optimizers = [*kept, *new] if earlier else finding.optimizers_of(modules, known)
        for tap in earlier:
            tap.detach()
        self._session.seen.update([schedule, *optimizers])
        self._schedules[self._connect(schedule, finding.outermost(optimizers))] = weakref.ref(schedule)

    def _connect(self, model: Any, optimizer: Any) -> Tap:
        self._session.presence.require_all()
        self._session.take_on(tap := connect(Tap(TIMEOUT), model, optimizer))
        self._session.seen.update(filter(None, tap.engine.torch_optimizers()))
        return tap
