"""Step time and peak memory, taken before gradtap is attached."""

from __future__ import annotations

import contextlib
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from gradtap.sample.drivers.base import Driver
from gradtap.sample.exchange import from_each_rank
from gradtap.sample.plan import Plan

WARM_UP = 2  # the optimizer's state appears in the first step, and DDP and ZeRO-3 rebuild their plans in the second


class Meter:
    """Make it before the model. On a CPU it reports how far the process has grown since then."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._cuda = plan, plan.device == "cuda"
        self._baseline = 0 if self._cuda else _peak_resident()

    def measure(self, driver: Driver, progress: Callable[[str], None]) -> tuple[float, list[int]]:
        """The median over the steps of the slowest rank's seconds, and each rank's peak. All ranks must call it."""
        plan, seconds = self._plan, []
        for step in range(WARM_UP + plan.measure):
            progress("warming up" if step < WARM_UP else "timing steps")
            batches = driver.batches(step)
            dist.barrier()
            began = self._now()
            driver.step(batches, 1.0)
            seconds.append(self._now() - began)
        peak = torch.cuda.max_memory_allocated() if self._cuda else _peak_resident() - self._baseline
        times, peaks = zip(*from_each_rank((seconds[WARM_UP:], peak)), strict=True)
        return float(statistics.median(map(max, zip(*times, strict=True)))), list(peaks)

    def _now(self) -> float:
        if self._cuda:
            torch.cuda.synchronize()
        return time.perf_counter()


def _peak_resident() -> int:
    with contextlib.suppress(OSError):  # on Linux, getrusage would count the peak of the parent process too
        if match := re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
