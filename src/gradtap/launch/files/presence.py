"""Telling from outside whether a process is protected. A launch script that sets PYTHONPATH anew starts one that isn't.

A protected process maps this very file into its memory. That shows in /proc, is kept by a fork, and ends with an exec.
"""

import contextlib
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

_MARK, _TORCH = b"/launch/files/presence.py", b"/libtorch_"
_mapped: list[mmap.mmap] = []


def mark_protected() -> None:
    with Path(__file__).open("rb") as file:
        _mapped.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def unprotected_among(processes: Iterable[int]) -> str:
    """The command line of one that is loading torch, unless a protected one has it too: that may start helpers."""
    found = ""
    for process in processes:
        with contextlib.suppress(OSError):
            if _TORCH in (maps := Path(f"/proc/{process}/maps").read_bytes()):
                if _MARK in maps:
                    return ""
                found = found or os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes().replace(b"\0", b" "))
    return found.strip()
