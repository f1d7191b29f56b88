"""Telling the overlay's own calls of Python's functions from the script's, which can come in the middle of them."""

import contextlib
import functools
import gc
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class _Thread(threading.local):
    is_inside = False


thread = _Thread()


@contextlib.contextmanager
def inside(is_inside: bool = True) -> Iterator[None]:
    """Meanwhile this thread gets the real files, so no finalizer of the script's may run on it."""
    before, was_collecting = thread.is_inside, gc.isenabled()
    try:
        if was_collecting and is_inside:
            gc.disable()
        thread.is_inside = is_inside
        yield
    finally:
        thread.is_inside = before
        if was_collecting and is_inside:
            gc.enable()


def keep_handlers_outside() -> None:
    """A signal handler runs on the thread that it interrupts, and may save a checkpoint."""
    set_handler, get_handler = signal.signal, signal.getsignal

    def setting(signalnum: int, handler: Any) -> Any:
        return _bare(set_handler(signalnum, _Handler(handler) if callable(handler) else handler))

    def getting(signalnum: int) -> Any:
        return _bare(get_handler(signalnum))

    vars(signal).update(signal=functools.wraps(set_handler)(setting), getsignal=functools.wraps(get_handler)(getting))


class _Handler:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: object) -> Any:
        with inside(False):
            return self.handler(number, frame)


def _bare(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Handler) else handler
