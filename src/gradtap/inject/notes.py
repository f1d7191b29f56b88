"""How a worker reports: on stderr to the user, and through files to the command that started it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from gradtap.errors import GradtapError
from gradtap.inject.orders import NOTES, Orders

ATTACHED = "attached"
FAILED = "failed"
"""Holds the first reason why attaching failed."""
FINDINGS = "findings"
"""Is there if the audit has found something."""
RESULT = "result.json"
RECORDING = "recording"
CRASHES = "crash-*"
"""The start-up module writes one for each process that ends with an exception. Their names sort by time."""

_complained: set[str] = set()


def path_of(name: str) -> Path:
    return Path(os.environ[NOTES], name)


def note(name: str, text: str = "") -> None:
    """The file appears whole, or not at all."""
    with contextlib.suppress(OSError, KeyError):  # On another node, the directory is not there.
        partial = path_of(f"{name}.{os.getpid()}")
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path_of(name))


def speaks() -> bool:
    """One process on each node does."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return rank == 0 or os.environ.get("LOCAL_RANK") == "0"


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
        if NOTES in os.environ and not path_of(FAILED).exists():
            note(FAILED, reason_of(error))
        consequence = "cannot attach" if Orders.received().trial else "not watching, and training goes on"
        complain(f"{consequence}: {reason_of(error)}")
