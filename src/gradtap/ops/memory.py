"""How much more fits on a device."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import torch

from gradtap.errors import GradtapError
from gradtap.text import format_bytes


def require_room(nbytes: int, device: torch.device, what: str, mend: str, *, on_every_rank: bool = True) -> None:
    """Refuse beforehand: running out of host memory would get the process killed, not an exception."""
    room = available_bytes(device)
    if room is not None and device.type == "cpu" and on_every_rank:
        room //= int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    if room is not None and nbytes > room:
        raise GradtapError(f"{what} needs {format_bytes(nbytes)} on {device}, and {format_bytes(room)} is free. {mend}")


def available_bytes(device: torch.device) -> int | None:
    """None where the platform does not tell."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    limits = []
    with contextlib.suppress(OSError, ValueError):
        limits.append(_read_figure("/proc/meminfo", "MemAvailable:") * 1024)
    with contextlib.suppress(OSError, ValueError):  # This is the limit of a container, or "max" if it has none.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        limits.append(limit - _read_figure("/sys/fs/cgroup/memory.stat", "anon"))
    return min(limits, default=None)


def _read_figure(path: str, key: str) -> int:
    words = Path(path).read_text().split()
    return int(words[words.index(key) + 1])
