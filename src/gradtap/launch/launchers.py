"""Getting orders to a command's workers on all hosts, and leaving none behind."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from gradtap.launch import client, server
from gradtap.launch.orders import Orders

STARTUP = Path(__file__).with_name("startup")
"""The directory to put on the command's PYTHONPATH."""
_WRAPPERS = STARTUP / "bin"
_MPI = ("mpirun", "mpiexec")


class Launch(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    variable: str
    """The one that holds the orders. It marks every process of the job."""


@contextlib.contextmanager
def launching(command: Sequence[str], orders: Orders, folder: Path, timeout: float = 0) -> Iterator[Launch]:
    """How to start `command`. The orders hold until the block ends, and the workers' notes arrive in `folder`.

    `timeout` is how long a trial waits for its first worker.
    """
    variable = client.PREFIX + secrets.token_hex(4).upper()
    environment = {name: value for name, value in os.environ.items() if not client.is_ours(name)}
    environment["PYTHONPATH"] = _with_first(STARTUP, "PYTHONPATH")
    if any(map(shutil.which, _MPI)):
        environment["PATH"] = _with_first(_WRAPPERS, "PATH")
    if Path(command[0]).name in _MPI and shutil.which(command[0]):
        environment["GRADTAP_MPIRUN"], command = command[0], [str(_WRAPPERS / "mpirun"), *command[1:]]
    with server.serving(folder, other_hosts=_may_start_on_other_hosts(command)) as place:
        environment[variable] = client.encode(orders=asdict(orders), expected_until=time.time() + timeout, **place)
        try:
            yield Launch(list(command), environment, variable)
        finally:
            _remove_from_deepspeed_env(variable)


def _with_first(directory: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(directory), os.environ.get(variable)]))


def _may_start_on_other_hosts(command: Sequence[str]) -> bool:
    """Python and torchrun start their workers where they run, unless Python's module is itself such a launcher."""
    is_local = command[0] == sys.executable or re.fullmatch(r"python[\d.]*|torchrun", Path(command[0]).name)
    return not is_local or any(re.match(r"(deepspeed|accelerate|colossalai)\.", word) for word in command[1:3])


def _remove_from_deepspeed_env(variable: str) -> None:
    """`accelerate launch` appends its whole environment to this file, which DeepSpeed exports to every later job."""
    path = Path(os.environ.get("DS_ENV_FILE", ".deepspeed_env"))
    with contextlib.suppress(OSError):  # Orders that stay in it are void all the same.
        if variable.encode() in (text := path.read_bytes()):
            ours = b"|".join(re.escape(os.fsencode(directory)) for directory in (_WRAPPERS, STARTUP))
            lines = rb"(?m)^(%s=.*|PYTHONPATH=(%s))\n" % (variable.encode(), ours)
            path.write_bytes(re.sub(rb"(%s):" % ours, b"", re.sub(lines, b"", text)))
