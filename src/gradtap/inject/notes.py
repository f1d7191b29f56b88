"""How a worker reports: on stderr to the user, and in notes to the command that started it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from gradtap.errors import GradtapError
from gradtap.inject import client
from gradtap.inject.orders import Orders

ATTACHED = "attached"
FAILED = "failed"
"""Holds a worker's first reason why attaching failed."""
FINDINGS = "findings"
"""Is there if the audit has found something."""
PROGRESS, RESULT = "progress.json", "result.json"
"""A trial's state after each step, and after its last."""
RECORDING = "recording"
CRASHES = "crash-*"
"""The start-up module writes one for each process that ends with an exception. Their names sort by time."""

# Each launcher's name for a worker's number on its host. An inner launcher's comes first, since it inherits the others.
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")

_complained: set[str] = set()


def note(name: str, text: str = "") -> None:
    if command := client.command():
        command.send(name, text.encode(errors="replace"))


def send_file(name: str, path: Path) -> None:
    if command := client.command():
        with path.open("rb") as file:
            command.send(name, file)


def speaks() -> bool:
    """One process on each host does."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return rank == 0 or next(filter(None, map(os.environ.get, _LOCAL_RANKS)), "") == "0"


def say(message: str) -> None:
    if speaks():
        print(f"gradtap {'check' if Orders.received().trial else 'run'}: {message}", file=sys.stderr)


def complain(message: str) -> None:
    """A fault that comes back on every step must not drown the training's own output."""
    if message not in _complained and len(_complained) < 10:
        _complained.add(message)
        say(message)


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, GradtapError) else f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def excused() -> Iterator[None]:
    """For attaching, which must not stop the training if it fails."""
    try:
        yield
    except Exception as error:
        if not _complained:
            note(FAILED, reason_of(error))
        consequence = "cannot attach" if Orders.received().trial else "not watching, and training goes on"
        complain(f"{consequence}: {reason_of(error)}")
