"""DeepSpeed, from the plan's config."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DeepSpeedConfig
from torch import nn

from gradtap.errors import BadValueError
from gradtap.sample.config import Config
from gradtap.sample.drivers.base import Driver, trainable
from gradtap.sample.plan import Plan
from gradtap.sample.workload import Workload


class DeepSpeed(Driver):
    def __init__(self, plan: Plan, workload: Workload) -> None:
        super().__init__(plan, workload)
        self.clip = prepare(plan)

    def start(self, model: nn.Module, adam: dict[str, Any]) -> None:
        config, parameters = with_optimizer(self.plan, adam), trainable(model)
        optimizer = None if "optimizer" in config else torch.optim.AdamW(parameters, **adam)
        self.model, self.optimizer, _, _ = deepspeed.initialize(
            model=model, optimizer=optimizer, model_parameters=parameters, config=config
        )
        self._counts_itself = config.get("managed_gradient_accumulation", True)

    def step(self, batches: Sequence[Any], gain: float) -> None:
        dtype = self.dtype if self.model.fp16_enabled() or self.model.bfloat16_enabled() else None
        for number, batch in enumerate(batches, start=1):
            self.model.backward(self.workload.loss(self.model, batch, self.device, dtype) * gain)
            if self._counts_itself or number == len(batches):
                self.model.step()


def prepare(plan: Plan) -> float:
    """Set DeepSpeed up on this rank, and have it judge the config. Returns the norm that it will clip at."""
    if plan.device == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled on first use
        get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed()
    try:
        return float(DeepSpeedConfig(copy.deepcopy(plan.config)).gradient_clipping)
    except Exception as error:
        raise BadValueError(f"DeepSpeed {deepspeed.__version__} refuses the config: {_cause(plan, error)}") from error


def with_optimizer(plan: Plan, adam: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(plan.config or {})
    if "optimizer" in config:
        config["optimizer"]["params"].update(adam, betas=list(adam["betas"]))
    return config


def _cause(plan: Plan, error: Exception) -> str:
    """Names the key. DeepSpeed's own errors often do not, so find the one without which the error goes away."""
    details = error.errors() if hasattr(error, "errors") else []  # pydantic's
    said = str(details[0]["msg"] if details else error)
    values = plan.config or {}
    keys = [key for key, value in Config(values).leaves() if value is not None]
    for key in (*keys, *(key for key in values if "." not in key and key not in keys)):
        reduced = Config(copy.deepcopy(values))
        reduced.set(key, None, "")
        try:
            DeepSpeedConfig(reduced.values)
        except Exception:
            continue
        return f"{key}: {said}"
    return f"{'.'.join(map(str, details[0]['loc']))}: {said}" if details else said
