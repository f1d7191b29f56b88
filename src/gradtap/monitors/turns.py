"""Monitoring optimizers that were attached together, and turn out to take turns, as a GAN's do."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from gradtap.api.attach import attached, confirm, connect_alone
from gradtap.api.view import View
from gradtap.catching import catching, reason_of
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.optimizers import parameters_of
from gradtap.findings.warning import warn
from gradtap.record.monitor import Monitor
from gradtap.step.callbacks import Handle
from gradtap.step.tap import Tap
from gradtap.step.turns import Turns, missed_backward, name_of_turn
from gradtap.text import unused

M = TypeVar("M", bound=Monitor)
Maker = Callable[[View, str], Monitor]


def for_each_turn(view: View, make: Callable[[View, str], M]) -> M:
    """`make` is given the view, and the name of the turn, which is empty for all of them together."""
    monitor = make(view, "")
    if view.tap.trainer_steps or view.tap in attached():  # `run` and `check` tell turns by themselves.
        _Splitter.of(view.tap).makers[monitor] = monitor, make
    return monitor


class _Splitter(Handle):
    """Gives each side an attachment of its own, and moves the monitors there."""

    def __init__(self, tap: Tap) -> None:
        self._tap, self._turns = tap, Turns()
        self.makers: dict[Monitor, tuple[Monitor, Maker]] = {}
        """By monitor: the one that the user holds, and what makes another like it."""
        super().__init__((tap.callbacks.settled, self._backward_ended))

    @classmethod
    def of(cls, tap: Tap) -> _Splitter:
        return next((one for one in tap.callbacks.settled if isinstance(one, cls)), None) or cls(tap)

    def _backward_ended(self) -> None:
        tap, engine = self._tap, self._tap.engine
        self.makers = {monitor: pair for monitor, pair in self.makers.items() if monitor.is_active}
        if not (sides := self._turns.split(tap) if self.makers else []):
            return
        assert isinstance(engine, TorchEngine)
        with catching(_give_up):
            for monitor in self.makers:
                monitor.give_way()
            names: list[str] = []
            losses = engine.backward.losses.values[-1:] if engine.backward.losses else ()
            for at, side in enumerate(sides):
                own = self._attach(engine, side)
                names.append(unused(name_of_turn(own), names))
                self._move_monitors(own, names[-1])
                missed_backward(own if at == bool(engine.stepping.stepped_alone) else None, losses)

    def _attach(self, engine: TorchEngine, optimizers: list[Any]) -> Tap:
        waiting = (one for one in engine.optimizers if one not in optimizers)
        others = engine.scope.takes_turns | {id(p) for one in waiting for p in parameters_of(one)}
        connect_alone(tap := Tap(self._tap.timeout), engine.given, optimizers, others, engine.scope.group)
        assert isinstance(tap.engine, TorchEngine)
        tap.engine.follow_scaler_of(engine)
        tap.trainer_log = self._tap.trainer_log

        def finish_attaching() -> None:
            first_step.remove()
            with catching(lambda error: _give_up(error, tap)):
                confirm(tap)

        first_step = Handle((tap.callbacks.before_step, finish_attaching))
        Handle((self._tap.callbacks.unbound, tap.detach))
        return tap

    def _move_monitors(self, tap: Tap, name: str) -> None:
        for monitor, (held, make) in self.makers.items():
            view = dataclasses.replace(monitor.view, tap=tap, source=tap.gradients)
            if view.selection is None or any(map(tap.catalog.get, view.selection)):
                held.turns.append(part := make(view, name))
                _Splitter.of(tap).makers[part] = held, make


def _give_up(error: Exception, tap: Tap | None = None) -> None:
    warn(f"optimizers that take turns are not monitored, and training goes on: {reason_of(error)}")
    if tap:
        tap.detach()
