"""Where a job's processes hang or have died, from the stacks that Python's faulthandler writes."""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from gradtap.launch.dumps import SIGNAL
from gradtap.launch.ending import send_signal
from gradtap.places import Author, author_of
from gradtap.text import name_ranks

FATAL = "Fatal Python error: "
_WRITING = 1.0
"""Seconds that processes get to write their stacks."""


class Stacks:
    """The folder in which each process of a job has its `Dumps`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir()

    def of(self, process: int) -> str:
        """All that it has written."""
        path = self.folder / str(process)
        return path.read_text("utf-8", errors="replace") if path.exists() else ""

    def request(self, processes: Sequence[int]) -> None:
        """Has the processes write their stacks, and gives them the time for it."""
        send_signal(listening := list(filter(self.of, processes)), SIGNAL)
        time.sleep(_WRITING * bool(listening))

    def whereabouts(self, processes: Sequence[int]) -> str:
        """They come oldest first, since a data loader inherits its rank."""
        self.request(processes)
        found = [(_rank_in(dump), place) for dump in map(self.of, processes) if (place := place_in(dump))]
        ranks = {rank: place for rank, place in reversed(found) if rank is not None}
        return by_place(ranks) or "; ".join(list(dict.fromkeys(f"a process {place}" for _, place in found))[:4])

    def deaths(self) -> dict[int, str]:
        """By the time in nanoseconds, what has ended processes with a fatal signal."""
        found = {}
        for path in self.folder.iterdir():
            if cause := re.search(f"{FATAL}(.*)", dump := self.of(int(path.name))):
                rank = _rank_in(dump)
                parts = cause[1], f"on rank {rank}" * (rank is not None), place_in(dump)
                found[path.stat().st_mtime_ns] = " ".join(filter(None, parts))
        return found


def place_in(dump: str) -> str:
    """The innermost frame of the thread that has died, or else of the main one, which comes last."""
    threads = re.findall(r"(?m)^(Current t|T)hread .*\n((?:  .*\n)+)", dump)
    dying = [stack for kind, stack in threads if kind != "T" and FATAL in dump]
    stack = dying[0] if dying else threads[-1][1] if threads else ""
    if not (frames := re.findall(r'File "(.+)", line (\d+) in (.+)', stack)):
        return ""
    lines = [f"{Path(file).name}:{line}" for file, line, _ in frames]
    user = next((at for at, frame in enumerate(frames) if author_of(frame[0]) is Author.USER), 0)
    return f"in {frames[0][2]} ({lines[0]})" + f", called from {lines[user]}" * bool(user)


def by_place(places: Mapping[int, str]) -> str:
    """`ranks 0-2 in barrier (...); rank 3 in load (...)`."""
    ranks = defaultdict[str, list[int]](list)
    for rank, place in sorted(places.items()):
        ranks[place].append(rank)
    return "; ".join(f"{name_ranks(some)} {place}" for place, some in ranks.items())


def _rank_in(dump: str) -> int | None:
    ranks = re.findall(r"(?m)^rank (\d+)$", dump)
    return int(ranks[-1]) if ranks else None
