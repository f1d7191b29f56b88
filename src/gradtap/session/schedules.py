"""The learning rates that a script's schedulers are going to set. One that was not loaded may not show for long."""

from __future__ import annotations

import copy
import gc
import types
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from gradtap.catching import catching
from gradtap.internals import Scheduler
from gradtap.verify.states import FORECAST_STEPS

_HOMES = ("torch.optim.lr_scheduler", "deepspeed.runtime.lr_schedules")
"""A `step` from anywhere else might do more than set rates."""


def forecasts(optimizers: Sequence[Any]) -> list[tuple[str, int, torch.Tensor]]:
    """For each of their schedulers: its class, its count, and the sum of the groups' rates at each step to come."""
    groups = {id(group) for optimizer in optimizers for group in optimizer.param_groups}
    objects = gc.get_objects()
    kinds = set(filter(_is_scheduler, set(map(type, objects))))
    schedulers = [one for one in objects if type(one) in kinds]
    inner = {id(part) for one in schedulers for part in _parts(one)}
    found = []
    for scheduler in (one for one in schedulers if id(one) not in inner):
        with catching():  # It may be half built, or step by a metric.
            if id(scheduler.optimizer.param_groups[0]) in groups:
                count = getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", 0))
                found.append((type(scheduler).__name__, int(count), _forecast(scheduler)))
    return [one for one in found if len(one[2])]


def _is_scheduler(kind: type) -> bool:
    step = next((vars(base)["step"] for base in type.mro(kind) if "step" in vars(base)), None)
    return isinstance(step, types.FunctionType) and step.__module__ in _HOMES


def _parts(scheduler: Any) -> Sequence[Any]:
    """Those of a sequence or a chain."""
    return vars(scheduler).get(Scheduler.parts.text, ())  # type: ignore[no-any-return]


def _forecast(scheduler: Any) -> torch.Tensor:
    groups = [{**group, "lr": float(group["lr"])} for group in scheduler.optimizer.param_groups]
    twin, rates = _copy(scheduler, types.SimpleNamespace(param_groups=groups, step=None)), []
    with catching(), warnings.catch_warnings():  # Some raise at their end.
        warnings.simplefilter("ignore")
        for _ in range(FORECAST_STEPS):
            twin.step()
            rates.append(float(sum(group["lr"] for group in groups)))
    return torch.tensor(rates, dtype=torch.float64, device="cpu")


def _copy(scheduler: Any, optimizer: Any) -> Any:
    """A deep copy would take along whatever a schedule's function is bound to, which may be the model."""
    twin = copy.copy(scheduler)
    twin.optimizer = optimizer
    if parts := _parts(scheduler):
        vars(twin)[Scheduler.parts.text] = [_copy(part, optimizer) for part in parts]
    return twin
