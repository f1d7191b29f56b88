"""A process's side of telling where it hangs or has died. `stacks` is the other side.

It imports the standard library alone, so that the start-up module can load it.
"""

import contextlib
import faulthandler
import functools
import os
import signal
import sys
from collections.abc import Callable

SIGNAL = signal.SIGURG
"""Schedulers and trainers have their uses for SIGUSR1, and this one does nothing to a process that has no handler."""


class Dumps:
    """Has the stacks written to a file of this process's own, at `SIGNAL` or at a fatal one."""

    def __init__(self, folder: str) -> None:
        self._folder, self._files = folder, dict[int, int]()
        self._takes_fatal = not faulthandler.is_enabled()  # Or the user wants those elsewhere.
        self._offer(os.environ.get("RANK"))

    def joining(self, init_process_group: Callable[..., None]) -> Callable[..., None]:
        """A script that starts its ranks by itself sets no RANK, and may have forked them."""

        @functools.wraps(init_process_group)
        def join(*args: object, **kwargs: object) -> None:
            init_process_group(*args, **kwargs)
            self._offer(sys.modules["torch.distributed"].get_rank())

        return join

    def _offer(self, rank: object) -> None:
        with contextlib.suppress(OSError):  # Another host has no such folder.
            if (process := os.getpid()) not in self._files:
                self._files[process] = os.open(f"{self._folder}/{process}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                faulthandler.register(SIGNAL, self._files[process])
                if self._takes_fatal:
                    faulthandler.enable(self._files[process])
            os.write(self._files[process], os.fsencode(f"rank {rank}\n"))
