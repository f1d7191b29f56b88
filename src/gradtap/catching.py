"""Keeping a monitor's errors from the training, except for those that the script must see."""

from __future__ import annotations

import contextlib
import itertools
import signal
import traceback
from collections.abc import Callable, Iterator

from gradtap.errors import GradtapError

_FATAL = "gradtap_left_other_ranks_waiting"


class catching:
    """Gives an error of the block to `handle`, or drops it. What a signal handler has raised is the script's own.

    It is entered in autograd's hooks, where a generator would cost too much.
    """

    def __init__(self, handle: Callable[[Exception], object] | None = None, kind: type[Exception] = Exception) -> None:
        self._handle, self._kind = handle, kind

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if not isinstance(error, self._kind):
            return False
        raise_interruption(error)
        if hasattr(error, _FATAL):
            return False
        if self._handle:
            self._handle(error)
        return True


@contextlib.contextmanager
def not_caught() -> Iterator[None]:
    """For collectives on the engine's process group. Going on after an error would pair them with the engine's own.

    gradtap's own errors come on all ranks alike, and so leave none waiting.
    """
    try:
        yield
    except Exception as error:
        if not isinstance(error, GradtapError):
            setattr(error, _FATAL, True)
        raise


def raise_interruption(error: BaseException | None) -> None:
    """Raise the error, or its cause, if a signal handler is where it came from."""
    while error is not None:
        if _is_from_handler(error):
            raise error
        error = error.__cause__


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, GradtapError) else f"{type(error).__name__}: {error}"


def _is_from_handler(error: BaseException) -> bool:
    """A handler is given the frame that it interrupts. It may have deleted that argument, or unregistered itself."""
    registered = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    for caller, frame in itertools.pairwise(frame for frame, _ in traceback.walk_tb(error.__traceback__)):
        arguments = [item for value in frame.f_locals.values() for item in (value if type(value) is tuple else [value])]
        if frame.f_code in registered or any(argument is caller for argument in arguments):
            return True
    return False
