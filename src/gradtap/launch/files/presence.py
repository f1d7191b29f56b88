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
    """The command line of one that is loading torch, unless it may be the helper of a protected one that has it too.

    A launcher such as torchrun has torch as well, and its workers are no helpers.
    """
    strangers, excused = dict[bool, str](), set[bool]()
    for folder in (Path(f"/proc/{process}") for process in processes):
        with contextlib.suppress(OSError):
            if _TORCH in (maps := (folder / "maps").read_bytes()):
                is_worker = b"\0LOCAL_RANK=" in b"\0" + (folder / "environ").read_bytes()
                if _MARK in maps:
                    excused |= {is_worker, False}
                else:
                    strangers[is_worker] = os.fsdecode((folder / "cmdline").read_bytes().replace(b"\0", b" "))
    return next((line.strip() for is_worker, line in strangers.items() if is_worker not in excused), "")
