"""What a test job needs of an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from gradtap.api.attach import attach
from gradtap.api.gradients import Gradients
from gradtap.sample.plan import Plan
from gradtap.sample.workload import Workload

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}

# The first rank computes the reference while the others wait, and the launcher decides what a hang is.
PATIENCE = 86400.0


class Course(Protocol):
    """Tells a driver what to train on. Hooks on the optimizer's step move it on."""

    attempt: int
    """Steps so far, skipped ones included."""
    most_attempts: int
    done: bool

    @property
    def gain(self) -> float:
        """What to multiply the loss by."""


class Driver(ABC):
    model: Any
    optimizer: Any
    scaler: Any = None

    def __init__(self, plan: Plan, workload: Workload) -> None:
        self.plan, self.workload = plan, workload
        self.clip = plan.clip or 0.0
        self.dtype = DTYPES[plan.precision]
        self.on_gpu = plan.device == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if self.on_gpu else torch.device("cpu")

    @abstractmethod
    def start(self, model: nn.Module, adam: dict[str, Any]) -> None:
        """Wrap the model, and give it an AdamW with these settings."""

    @abstractmethod
    def step(self, batches: Sequence[Any], gain: float) -> None:
        """All micro-batches, the clipping and the optimizer's step."""

    def attach(self) -> Gradients:
        return attach(self.model, self.optimizer, scaler=self.scaler, timeout=PATIENCE)

    def train(self, course: Course) -> None:
        for _ in range(course.most_attempts):
            self.step(self.batches(course.attempt), course.gain)
            if course.done:
                break

    def batches(self, step: int) -> list[Any]:
        return [self.workload.batch(step, micro, dist.get_rank()) for micro in range(self.plan.accumulation)]


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
