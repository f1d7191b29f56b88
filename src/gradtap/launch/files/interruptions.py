"""Telling the overlay's own calls of Python's functions from the script's, which can come in the middle of them."""

import contextlib
import functools
import gc
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class _Thread(threading.local):
    is_inside = was_inside = False


thread = _Thread()


@contextlib.contextmanager
def inside(is_inside: bool = True) -> Iterator[None]:
    """Meanwhile this thread gets the real files."""
    before, thread.is_inside = thread.is_inside, is_inside
    try:
        yield
    finally:
        thread.is_inside = before


def keep_interruptions_outside() -> None:
    """Signal handlers and finalizers run on whichever thread they interrupt, and may save a checkpoint."""
    set_handler, get_handler = signal.signal, signal.getsignal

    def setting(signalnum: int, handler: Any) -> Any:
        return _bare(set_handler(signalnum, _Handler(handler) if callable(handler) else handler))

    def getting(signalnum: int) -> Any:
        return _bare(get_handler(signalnum))

    vars(signal).update(signal=functools.wraps(set_handler)(setting), getsignal=functools.wraps(get_handler)(getting))
    gc.callbacks.append(_collecting)


class _Handler:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: object) -> Any:
        with inside(False):
            return self.handler(number, frame)


def _bare(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Handler) else handler


def _collecting(phase: str, _: object, thread: _Thread = thread) -> None:
    """It is also called as Python ends, when the module's names are gone."""
    if phase == "start":
        thread.was_inside, thread.is_inside = thread.is_inside, False
    else:
        thread.is_inside = thread.was_inside
