"""How a worker reports: on stderr to the user, and in notes to the command that started it."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import torch.distributed as dist

from gradtap.catching import catching, reason_of
from gradtap.findings.warning import say
from gradtap.launch.client import Command
from gradtap.launch.orders import FAILED, Orders

# Each launcher's name for a worker's number on its host. An inner launcher's comes first, since it inherits the others.
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def speaks() -> bool:
    """One process on each host does."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return rank == 0 or next(filter(None, map(os.environ.get, _LOCAL_RANKS)), "") == "0"


class Notes:
    def __init__(self, command: Command, orders: Orders) -> None:
        self._command, self._is_trial = command, orders.trial
        self._complaints: set[str] = set()

    def send(self, name: str, text: str = "") -> None:
        self._command.send(name, text.encode(errors="replace"))

    def send_file(self, name: str, path: Path) -> None:
        with path.open("rb") as file:
            self._command.send(name, file)

    def say(self, message: str) -> None:
        if speaks():
            say(f"gradtap {'check' if self._is_trial else 'run'}: {message}")

    def complain(self, message: str) -> None:
        """A fault that comes back on every step must not drown the training's own output."""
        if message not in self._complaints and len(self._complaints) < 10:
            self._complaints.add(message)
            self.say(message)

    def not_recorded(self, error: Exception) -> None:
        self.complain(f"a step was not recorded, and training goes on: {reason_of(error)}")

    def attaching(self) -> contextlib.AbstractContextManager[None]:
        """If that fails, it must not stop the training."""

        def tell(error: Exception) -> None:
            if not self._complaints:
                self.send(FAILED, reason_of(error))
            consequence = "cannot attach" if self._is_trial else "not watching, and training goes on"
            self.complain(f"{consequence}: {reason_of(error)}")

        return catching(tell)
