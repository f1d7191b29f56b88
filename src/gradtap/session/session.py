"""What a worker knows of its orders and of the script."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.members import parameter_ids
from gradtap.engines.pytorch.optimizers import parameters_of
from gradtap.engines.wrappers import live_modules
from gradtap.launch.client import Command
from gradtap.launch.orders import Orders
from gradtap.layout.names import find_parameters
from gradtap.session import finding
from gradtap.session.calls import ModuleCalls
from gradtap.session.monitoring import Monitoring
from gradtap.session.notes import Notes
from gradtap.session.presence import Presence
from gradtap.session.trial import Trial
from gradtap.step.tap import Tap

TIMEOUT = 120.0


def is_plain_loop(tap: Tap) -> bool:
    return isinstance(tap.engine, TorchEngine) and not tap.trainer_steps


class Session:
    def __init__(self, command: Command) -> None:
        self.orders = Orders(**command.orders)
        self.notes, self.calls, self.presence = Notes(command, self.orders), ModuleCalls(), Presence()
        self.trial = (
            Trial(command, self.orders, self.notes, self.calls, self.never_stepped) if self.orders.trial else None
        )
        self.monitoring = Monitoring(self.orders, self.notes, self.presence, self.trial)
        self.seen: weakref.WeakSet[object] = weakref.WeakSet()
        """The trainers, engines and optimizers that have been dealt with, for better or worse."""
        self.stepped: weakref.WeakSet[object] = weakref.WeakSet()
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """By id, in the order in which they were made."""
        self._taps: weakref.WeakKeyDictionary[Tap, None] = weakref.WeakKeyDictionary()
        """In the order in which they came, which is the same on all ranks."""

    def is_new(self, candidate: object) -> bool:
        """True once."""
        new = candidate not in self.seen
        self.seen.add(candidate)
        return new

    def bound(self) -> list[Tap]:
        return [tap for tap in self._taps if tap.is_bound]

    def loops(self) -> list[Tap]:
        return list(filter(is_plain_loop, self.bound()))

    def never_stepped(self) -> list[str]:
        """The parameters of optimizers that have neither stepped nor seen a forward so far."""
        covered = {key for tap in self.bound() for module in tap.engine.all_modules for key in parameter_ids(module)}

        def waiting() -> dict[int, Any]:
            idle = (one for one in self.optimizers.values() if one not in self.seen and one not in self.stepped)
            return {id(p): p for one in idle for p in parameters_of(one) if p.requires_grad and id(p) not in covered}

        if not waiting():
            return []
        modules, wanted = live_modules(), waiting()  # That has collected the optimizers which were discarded.
        found = ([item.names[0] for item in find_parameters(one) if id(item.parameter) in wanted] for one in modules)
        # A Parameter that no module holds has most likely been replaced, as sharding does.
        bare = [finding.name_of(tensor) for tensor in wanted.values() if not isinstance(tensor, nn.Parameter)]
        return max(found, key=len, default=[]) + bare

    def take_on(self, tap: Tap, *, confirmed: bool = True, name: str = "") -> None:
        """`confirmed` is False for a tap that `connect_alone` has bound. `name` is for one of several models."""
        if tap not in self._taps:
            self._taps[tap] = None
            self.monitoring.begin(tap, confirmed=confirmed, name=name)
