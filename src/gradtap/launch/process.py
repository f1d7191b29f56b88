"""Run a command as if nothing stood between it and whoever started us."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

# Writes a zero once it is ready, then the number of each signal that it gets. It ends when its input does.
_LISTENER = """
import os, signal, sys
os.set_blocking(1, False)
signal.set_wakeup_fd(1)
for number in sys.argv[1:]:
    signal.signal(int(number), lambda number, frame: None)
os.write(1, bytes([0]))
os.read(0, 1)
"""
_LISTENER_DELAY = 0.5
_POLL = 0.05


def run_to_end(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The command's exit status, or 128 plus the signal that ended it.

    The command stays in our process group, so that it keeps the terminal. Ctrl-C and other signals to the whole group
    thus reach it directly, and passing them on too would interrupt its clean-up. A handler is not told whom a signal
    was meant for, so a listener stands in the group: what it also got was meant for all.
    """
    numbers = [number for number in _PASSED_ON if signal.getsignal(number) is not signal.SIG_IGN]  # as under nohup
    with _listening(numbers) as reports, _noting(numbers) as received:
        child = subprocess.Popen(command, env=environment, close_fds=False)
        while received:  # These came before there was a command to get them.
            child.send_signal(received.popleft()[0])
        heard: dict[int, float] = {}
        while (status := child.poll()) is None:
            time.sleep(_POLL)
            now = time.monotonic()
            heard |= dict.fromkeys(reports.read() or b"", now)
            while received and received[0][1] < now - _LISTENER_DELAY:
                number, moment = received.popleft()
                to_all = heard.get(number, -math.inf) > moment - _LISTENER_DELAY
                with contextlib.suppress(ProcessLookupError):
                    if not to_all or os.getpgid(child.pid) != os.getpgrp():
                        child.send_signal(number)
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def _listening(numbers: Sequence[signal.Signals]) -> Iterator[IO[bytes]]:
    """What the listener writes. A read does not wait."""
    command = [sys.executable, "-I", "-S", "-c", _LISTENER, *(str(int(number)) for number in numbers)]
    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as listener:
        assert listener.stdout is not None
        listener.stdout.read(1)
        os.set_blocking(listener.stdout.fileno(), False)
        yield listener.stdout


@contextlib.contextmanager
def _noting(numbers: Sequence[signal.Signals]) -> Iterator[collections.deque[tuple[int, float]]]:
    """The signals that come, with their times. A handler does no more, since the next one can run in its middle."""
    received: collections.deque[tuple[int, float]] = collections.deque()
    with contextlib.ExitStack() as stack:
        for number in numbers:
            before = signal.signal(number, lambda got, _: received.append((got, time.monotonic())))
            stack.callback(signal.signal, number, before)
        yield received
