"""One process in fp32 on the CPU, which takes each step from the engine's weights, on the batches of all ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradtap.errors import BadValueError
from gradtap.sample.plan import Plan
from gradtap.sample.workload import Workload


class Reference:
    def __init__(self, plan: Plan, workload: Workload, adam: dict[str, Any], beat: Callable[[], None]) -> None:
        self._plan, self._workload, self._beat = plan, workload, beat
        self.model = workload.build()
        self._parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.optimizer = torch.optim.AdamW(self._parameters.values(), **adam)
        with workload.blamed("fails in one process"), torch.no_grad():
            first, second = (float(self._loss(0, 0, 0)) for _ in range(2))
        if not math.isfinite(first):
            raise BadValueError(f"the model's loss is {first} in one process, so there is nothing to compare with.")
        if not math.isclose(first, second, rel_tol=1e-6):
            raise BadValueError(
                f"the model gives the losses {first:.7g} and {second:.7g} for one batch. Turn off what is random in "
                "it, or what each forward changes, as spectral normalisation does."
            )

    def natural_norm(self) -> float:
        self._backward(0, 1.0)
        norm = math.hypot(*(float(p.grad.double().norm()) for p in self._parameters.values() if p.grad is not None))
        self.optimizer.zero_grad()
        return norm

    def follow(self, weights: Mapping[str, torch.Tensor | None]) -> None:
        """Take the engine's weights, so that rounding does not build up over the steps."""
        for name, parameter in self._parameters.items():
            if (weight := weights.get(name)) is not None and weight.shape == parameter.shape:
                parameter.data.copy_(weight)

    def step(self, attempt: int, gain: float, clip: float) -> None:
        self._backward(attempt, gain)
        if clip:
            torch.nn.utils.clip_grad_norm_(self._parameters.values(), clip)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _backward(self, attempt: int, gain: float) -> None:
        plan = self._plan
        for micro, rank in itertools.product(range(plan.accumulation), range(plan.ranks)):
            with self._workload.blamed("fails in one process"):
                (self._loss(attempt, micro, rank) * (gain / (plan.accumulation * plan.ranks))).backward()
            self._beat()

    def _loss(self, attempt: int, micro: int, rank: int) -> torch.Tensor:
        return self._workload.loss(self.model, self._workload.batch(attempt, micro, rank), torch.device("cpu"))
