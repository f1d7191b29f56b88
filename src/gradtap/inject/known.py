"""What a worker knows of the script's optimizers, and what it has attached to."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from gradtap.inject import duties
from gradtap.inject.orders import Orders
from gradtap.step.tap import Tap

TIMEOUT = 120.0

seen: weakref.WeakSet[object] = weakref.WeakSet()
"""The trainers, engines and optimizers that have been dealt with, for better or worse."""
optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By id, in the order in which they were made."""
orders = functools.cache(Orders.received)

_taps: weakref.WeakSet[Tap] = weakref.WeakSet()


def is_new(candidate: object) -> bool:
    """True once."""
    new = candidate not in seen
    seen.add(candidate)
    return new


def bound() -> list[Tap]:
    return [tap for tap in _taps if tap.is_bound]


def take_on(tap: Tap, *, confirmed: bool = True) -> None:
    if tap not in _taps:
        _taps.add(tap)
        duties.take_on(tap, confirmed=confirmed)
