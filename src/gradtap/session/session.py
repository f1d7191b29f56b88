"""What a worker knows of its orders and of the script."""

from __future__ import annotations

import weakref
from typing import Any

from gradtap.launch.client import Command
from gradtap.launch.orders import Orders
from gradtap.session.calls import ModuleCalls
from gradtap.session.monitoring import Monitoring
from gradtap.session.notes import Notes
from gradtap.session.presence import Presence
from gradtap.session.trial import Trial
from gradtap.step.tap import Tap

TIMEOUT = 120.0


class Session:
    def __init__(self, command: Command) -> None:
        self.orders = Orders(**command.orders)
        self.notes, self.calls, self.presence = Notes(command, self.orders), ModuleCalls(), Presence()
        self.trial = Trial(command, self.orders, self.notes) if self.orders.trial else None
        self.monitoring = Monitoring(self.orders, self.notes, self.calls, self.presence, self.trial)
        self.seen: weakref.WeakSet[object] = weakref.WeakSet()
        """The trainers, engines and optimizers that have been dealt with, for better or worse."""
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """By id, in the order in which they were made."""
        self._taps: weakref.WeakSet[Tap] = weakref.WeakSet()

    def is_new(self, candidate: object) -> bool:
        """True once."""
        new = candidate not in self.seen
        self.seen.add(candidate)
        return new

    def bound(self) -> list[Tap]:
        return [tap for tap in self._taps if tap.is_bound]

    def take_on(self, tap: Tap, *, confirmed: bool = True) -> None:
        """`confirmed` is False for a tap that `connect_alone` has bound."""
        if tap not in self._taps:
            self._taps.add(tap)
            self.monitoring.begin(tap, confirmed=confirmed)
