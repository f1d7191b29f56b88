"""Whether this thread may wait for the device. While a watch in the background launches its measuring, it may not."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator

_thread = threading.local()
_postponed: deque[Callable[[], object]] = deque()


@contextlib.contextmanager
def forbidden() -> Iterator[None]:
    before, _thread.is_forbidden = is_forbidden(), True
    try:
        yield
    finally:
        _thread.is_forbidden = before


def is_forbidden() -> bool:
    return getattr(_thread, "is_forbidden", False)


def postpone(action: Callable[[], object]) -> None:
    """Leave something that waits to the next thread that has to wait anyway."""
    _postponed.append(action)


def catch_up() -> None:
    """It never raises, since the ranks have just agreed to go on together."""
    while _postponed:
        with contextlib.suppress(Exception):
            _postponed.popleft()()
