"""Ending all processes of a job on this host. SIGTERM would make many scripts save a checkpoint, so they are killed."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

_PATIENCE = 10.0


def end_job(variable: str, sessions: Collection[int]) -> None:
    """For the command, whose job has sessions of its own. All are stopped first, or a launcher might restart some."""
    stopped: set[int] = set()
    while found := set(processes_of(variable, sessions)) - stopped:
        stopped |= found
        send_signal(found, signal.SIGSTOP)
    # srun answers SIGTERM by killing its tasks and giving its allocation back, which a dead one would keep.
    sruns = set(filter(_is_srun, stopped))
    send_signal(stopped - sruns, signal.SIGKILL)
    send_signal(sruns, signal.SIGTERM)
    send_signal(sruns, signal.SIGCONT)
    deadline = time.monotonic() + _PATIENCE  # The next command may need their ports and their GPUs.
    while processes_of(variable, sessions) and time.monotonic() < deadline:
        time.sleep(0.05)
    for session in sessions:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(session, signal.SIGKILL)


def end_from_inside(variable: str, clean_up: Callable[[], None]) -> None:
    """For a worker that the command has not ended. Its launcher goes first, and it goes last."""
    clean_up()  # Another worker may end this one first.
    send_signal((other for other in processes_of(variable) if other != os.getpid()), signal.SIGKILL)
    clean_up()
    os.kill(os.getpid(), signal.SIGKILL)


def send_signal(processes: Iterable[int], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process, number)


def _is_srun(process: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/comm").read_bytes() == b"srun\n"
    return False


def processes_of(variable: str, sessions: Collection[int] = ()) -> list[int]:
    """Oldest first. A worker may have a session of its own, and a daemon no parent, but both keep the variable."""
    marker, parents, starts, found = f"\0{variable}=".encode(), {}, {}, set()
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            process, fields = int(entry.name), (entry / "stat").read_bytes().rpartition(b")")[2].split()
            if fields[0] != b"Z":
                parents[process], starts[process] = int(fields[1]), int(fields[19])
                if int(fields[3]) in sessions or marker in b"\0" + (entry / "environ").read_bytes():
                    found.add(process)
    while children := {child for child, parent in parents.items() if parent in found} - found:
        found |= children
    return sorted(found, key=lambda process: (starts[process], process))
