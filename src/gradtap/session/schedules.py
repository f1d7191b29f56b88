"""The learning rates that a script's schedulers are going to set. One that was not loaded may not show for long."""

from __future__ import annotations

import functools
import gc
import os
import signal
import types
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from gradtap.catching import catching
from gradtap.internals import Scheduler
from gradtap.verify.states import FORECAST_STEPS, Schedule

_HOMES = ("torch.optim.lr_scheduler", "deepspeed.runtime.lr_schedules")
_MOST_SECONDS = 10


class Schedules:
    def __init__(self) -> None:
        self._followed: set[type] = set()
        self._placed: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those that the script tells their place at each step, so that they need no state."""

    def of(self, optimizers: Sequence[Any]) -> list[Schedule]:
        groups = {id(group) for optimizer in optimizers for group in optimizer.param_groups}
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if any(map(_home_of_step, type.mro(kind)))}
        for home in set(filter(None, map(_home_of_step, kinds))) - self._followed:
            self._follow(home)
        schedulers = [one for one in objects if type(one) in kinds]
        whole = (one for one in schedulers if _home_of_step(type(one)))
        inner = {id(part) for one in whole for part in vars(one).get(Scheduler.parts.text, ())}
        found = []
        for scheduler in (one for one in schedulers if id(one) not in inner):
            with catching():  # It may be half built.
                if id(scheduler.optimizer.param_groups[0]) in groups:
                    found += self._describe(scheduler)
        return sorted(found, key=lambda one: list(one.values()))  # The heap's order is chance.

    def _describe(self, scheduler: Any) -> list[Schedule]:
        count = int(getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", 0)))
        own = Schedule(kind=type(scheduler).__name__, count=count, rates=[], plateau=[], counters=[])
        if isinstance(scheduler, ReduceLROnPlateau):
            return [own | {"plateau": [float(scheduler.best), scheduler.num_bad_epochs]}]
        if not _home_of_step(type(scheduler)):  # The script's own `step` may write files, or talk to other ranks.
            return [own | {"counters": sorted(item for item in vars(scheduler).items() if type(item[1]) is int)}]
        return [] if scheduler in self._placed else [own | {"rates": _forecast(scheduler)}]

    def _follow(self, home: Any) -> None:
        step = home.step

        @functools.wraps(step)
        def noting(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            if any(one is not None for one in (*args, *kwargs.values())):
                self._placed.add(scheduler)
            return step(scheduler, *args, **kwargs)

        home.step = noting
        self._followed.add(home)


def _home_of_step(kind: type) -> type | None:
    """None unless it has the `step` of one of torch's or DeepSpeed's schedulers."""
    home = next((base for base in type.mro(kind) if "step" in vars(base)), None)
    is_known = home and isinstance(step := vars(home)["step"], types.FunctionType) and step.__module__ in _HOMES
    return home if is_known else None


def _forecast(scheduler: Any) -> list[float]:
    """A child process steps it, since the script's own function may change anything. Nothing, if that fails."""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not (child := os.fork()):
            try:
                _step_on(scheduler, writing)
            finally:
                os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        lines = pipe.readlines()
    os.waitpid(child, 0)
    return list(map(float, lines))


def _step_on(scheduler: Any, pipe: int) -> None:
    """Until it raises, as some do at their end."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_MOST_SECONDS)
    for stream in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    for _ in range(FORECAST_STEPS):
        scheduler.step()
        os.write(pipe, b"%r\n" % float(sum(group["lr"] for group in scheduler.optimizer.param_groups)))
