"""Telling optimizers that take turns from those that make one step. Only the training shows it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from gradtap.engines.events import Event
from gradtap.engines.pytorch.ddp import Ddp
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.optimizers import has_gradient, trained_by
from gradtap.engines.pytorch.parts import Unwrapped
from gradtap.layout.names import common_module
from gradtap.step.tap import Tap

FIRST_STEPS = 4
"""Optimizers that relieve each other as soon as this take turns. Later, it is another phase of the training."""


class Turns:
    def __init__(self) -> None:
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._next = itertools.count()
        self._first_stepped: weakref.WeakKeyDictionary[Tap, set[int]] = weakref.WeakKeyDictionary()

    def with_(self, optimizer: Any, among: Sequence[Any]) -> list[Any]:
        """Those that step with it, as far as is known."""
        return [one for one in among if self._numbers.get(one) == self._numbers.get(optimizer)]

    def split(self, tap: Tap) -> list[list[Any]]:
        """After a backward: the two sides, if it has just shown. The first has stepped, or else has a gradient."""
        engine, lifecycle = tap.engine, tap.lifecycle
        if not isinstance(engine, TorchEngine) or len(engine.optimizers) < 2:
            return []
        if not all(isinstance(part, Ddp | Unwrapped) for part in engine.parts):
            return []
        if stepped := engine.stepping.stepped_alone:
            first = [one for one in engine.optimizers if one in stepped]
        elif not lifecycle.clock.steps and lifecycle.backwards == 1:
            # All ranks must decide alike, and before the reduction one may lack a gradient that the others have.
            first = [one for one in engine.optimizers if (has_gradient(one) if engine.synced else trained_by([one]))]
        else:
            return []
        others = [one for one in engine.optimizers if one not in first]
        if not first or not others or trained_by(first) & trained_by(others):
            return []
        for side in first, others:
            self._numbers.update(dict.fromkeys(side, next(self._next)))
        return [first, others]

    def overlap(self, tap: Tap) -> bool:
        """Where they cannot be split: whether they take turns all the same, on parameters that are partly the same."""
        assert isinstance(tap.engine, TorchEngine)
        if tap.lifecycle.clock.steps > FIRST_STEPS or not (stepped := trained_by(tap.engine.stepping.stepped_alone)):
            return False
        return self._first_stepped.setdefault(tap, stepped) != stepped


def name_of_turn(tap: Tap) -> str:
    names = [slot.names[0] for slot in tap.engine.slots]
    return common_module(names) or type(tap.engine.optimizers[0]).__name__.lower()


def missed_backward(tap: Tap | None, losses: Sequence[Any] = (), weights: Sequence[Any] = ()) -> None:
    """For an attachment that is made just after its first backward. `weights` are that one's `grad_tensors`."""
    if tap:
        tap.binding.contribution_log.missed_beginning()
        if isinstance(tap.engine, TorchEngine):
            tap.engine.missed_backward()
        if tap.engine.backward.losses:
            tap.engine.backward.losses.note(losses, weights)
        tap.lifecycle.report(Event.BACKWARD_BEGAN)
        tap.lifecycle.report(Event.BACKWARD_ENDED)
