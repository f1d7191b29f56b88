"""Run a command as if nothing stood between it and whoever started us."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

# Writes a zero once it is ready, then the number of each signal that it gets. It ends when its input does.
_LISTENER = """
import os, signal, sys
for number in sys.argv[1:]:
    signal.signal(int(number), lambda number, frame: os.write(1, bytes([number])))
os.write(1, bytes([0]))
os.read(0, 1)
"""
_LISTENER_DELAY = 0.5


def run_to_end(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The command's exit status, or 128 plus the signal that ended it.

    The command stays in our process group, so that it keeps the terminal. Ctrl-C and other signals to the whole group
    thus reach it directly, and passing them on too would interrupt its clean-up. A handler is not told whom a signal
    was meant for, so a listener stands in the group: what it also got was meant for all.
    """
    numbers = [number for number in _PASSED_ON if signal.getsignal(number) is not signal.SIG_IGN]  # as under nohup
    listening = [sys.executable, "-I", "-S", "-c", _LISTENER, *(str(int(number)) for number in numbers)]
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, _: object) -> None:
        while select.select([reports], [], [], _LISTENER_DELAY)[0] and (seen := os.read(reports, 64)):
            heard.update(seen)
            if number in heard:
                break
        to_all = number in heard
        heard.discard(number)
        if child is None:
            early.append(number)
            return
        with contextlib.suppress(ProcessLookupError):
            if not to_all or os.getpgid(child.pid) != os.getpgrp():
                child.send_signal(number)

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(subprocess.Popen(listening, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert listener.stdout is not None
        reports = listener.stdout.fileno()
        heard = set(os.read(reports, 1))
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        child = subprocess.Popen(command, env=environment, close_fds=False)
        for missed in early:
            child.send_signal(missed)
        status = child.wait()
    return status if status >= 0 else 128 - status
