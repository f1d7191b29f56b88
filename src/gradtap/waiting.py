"""Whether this thread may wait for the device. While a watch in the background launches its measuring, it may not."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

_thread = threading.local()


@contextlib.contextmanager
def forbidden() -> Iterator[None]:
    before, _thread.is_forbidden = is_forbidden(), True
    try:
        yield
    finally:
        _thread.is_forbidden = before


def is_forbidden() -> bool:
    return getattr(_thread, "is_forbidden", False)
