"""A process that ends a trial's job if the command dies first, however that happens.

Otherwise the job would train on, and the processes that it starts later would write to the user's files. Run as a
program, this imports the standard library alone, by relative names, and so is ready before the job is.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from .ending import end_job
from .files.overlay import Overlay

_DONE = b"done"


@contextlib.contextmanager
def watching(variable: str, files: str) -> Iterator[Callable[[int], None]]:
    """For a block that starts a job and ends it. Yields what is to be given the job's session."""
    command = [sys.executable, "-E", "-S", "-m", "launch.watchdog", variable, files]
    home = Path(__file__).parents[1]
    environment = {**os.environ, "TMPDIR": tempfile.gettempdir()}  # The user's may be relative.
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, cwd=home, env=environment, start_new_session=True
    ) as watchdog:

        def tell(word: bytes) -> None:
            assert watchdog.stdin is not None
            with contextlib.suppress(BrokenPipeError):
                watchdog.stdin.write(word + b"\n")

        yield lambda session: tell(b"%d" % session)
        tell(_DONE)


def _watch(variable: str, files: str) -> None:
    if _DONE not in (words := sys.stdin.buffer.read().split()):
        end_job(variable, int(words[0]) if words else None)
        Overlay(files).clean_up()


if __name__ == "__main__":
    _watch(*sys.argv[1:])
