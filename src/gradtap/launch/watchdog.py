"""Leaving nothing of a check behind: no process, no stand-in for a user's file, and no folder.

If the command dies first, however that happens, a second process sees to it. Otherwise the job would train on, and the
processes that it starts later would write to the user's files. Run as a program, this imports the standard library
alone, by relative names, and so is ready before the job is.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .ending import end_job
from .files.overlay import Overlay

# Empty files in a job's folder. What they have to tell is in their names, so none is ever half written.
_VARIABLE, _SESSION, _OVERLAY = ".variable-", ".session-", ".overlay-"


@contextlib.contextmanager
def home() -> Iterator[Path]:
    """A temporary folder, in which each job has one of its own."""
    folder = Path(tempfile.mkdtemp(prefix="gradtap-")).absolute()
    command = [sys.executable, "-E", "-S", "-m", "launch.watchdog"]
    environment = {**os.environ, "TMPDIR": str(folder.parent)}  # The user's may be relative.
    with subprocess.Popen(
        command,
        bufsize=0,
        stdin=subprocess.PIPE,
        cwd=Path(__file__).parents[1],
        env=environment,
        start_new_session=True,
    ) as watchdog:
        try:
            assert watchdog.stdin is not None
            watchdog.stdin.write(os.fsencode(folder))  # As an argument, it would match `pkill -f gradtap`.
            yield folder
        finally:
            _clear(folder)
            watchdog.kill()


def note_job(job: Path, variable: str, overlay: str) -> None:
    """Before any of it starts. `variable` marks its processes."""
    (job / f"{_VARIABLE}{variable}").touch()
    (job / f"{_OVERLAY}{overlay}").touch()


def note_session(job: Path, session: int) -> None:
    (job / f"{_SESSION}{session}").touch()


def end(job: Path) -> None:
    """Only once, since other processes may get the sessions' numbers."""
    for variable in _noted(job, _VARIABLE):
        end_job(variable, list(map(int, _noted(job, _SESSION))))
        (job / f"{_VARIABLE}{variable}").unlink(missing_ok=True)


def _noted(job: Path, kind: str) -> list[str]:
    return [note.name.removeprefix(kind) for note in job.glob(f"{kind}*")]


def _clear(folder: Path) -> None:
    for job in (jobs := list(folder.glob("*"))):
        end(job)
    for overlay in {token for job in jobs for token in _noted(job, _OVERLAY)}:
        Overlay(overlay).clean_up()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__" and (told := sys.stdin.buffer.read()):
    _clear(Path(os.fsdecode(told)))
