"""ColossalAI's data-parallel plugins."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from colossalai.accelerator import get_accelerator
from colossalai.booster import Booster
from colossalai.booster.plugin import GeminiPlugin, LowLevelZeroPlugin, TorchDDPPlugin
from colossalai.nn.optimizer import HybridAdam
from torch import nn

from gradtap.errors import UnsupportedError
from gradtap.sample.drivers.base import Driver, trainable
from gradtap.sample.plan import Plan
from gradtap.sample.workload import Workload

_LOSS_SCALE = 2.0**16  # low-level ZeRO's own 2**32 would only add steps that overflow


class _Boosted(Driver):
    def __init__(self, plan: Plan, workload: Workload) -> None:
        super().__init__(plan, workload)
        if get_accelerator().name == "cpu":
            raise UnsupportedError(f"ColossalAI needs a GPU for each rank, so {plan.engine} cannot run here.")

    @abstractmethod
    def plugin(self) -> Any: ...

    def make_optimizer(self, model: nn.Module, adam: dict[str, Any]) -> Any:
        return torch.optim.AdamW(trainable(model), **adam)

    def start(self, model: nn.Module, adam: dict[str, Any]) -> None:
        self.booster = Booster(plugin=self.plugin())
        self.model, self.optimizer, *_ = self.booster.boost(model, self.make_optimizer(model, adam))

    def step(self, batches: Sequence[Any], gain: float) -> None:
        for number, batch in enumerate(batches, start=1):
            waits = number < len(batches) and self.booster.plugin.support_no_sync()
            with self.booster.no_sync(self.model, self.optimizer) if waits else contextlib.nullcontext():
                loss = self.workload.loss(self.model, batch, self.device)
                self.booster.backward(loss * (gain / len(batches)), self.optimizer)
        self.before_step()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def before_step(self) -> None:
        """The ZeRO plugins clip by themselves."""


class Ddp(_Boosted):
    def plugin(self) -> Any:
        return TorchDDPPlugin(find_unused_parameters=bool(self.plan.model))

    def before_step(self) -> None:
        if self.clip:
            self.optimizer.clip_grad_by_norm(self.clip)


class LowLevelZero(_Boosted):
    def plugin(self) -> Any:
        plan = self.plan
        return LowLevelZeroPlugin(
            int(plan.engine[-1]), plan.precision, _LOSS_SCALE, max_norm=self.clip, cpu_offload=plan.offload
        )


class Gemini(_Boosted):
    def plugin(self) -> Any:
        # At the usual 32M elements, one chunk would hold the built-in model ten thousand times.
        chunks = {} if self.plan.model else {"min_chunk_size_m": 0.001, "search_range_m": 0.001, "hidden_dim": 64}
        return GeminiPlugin(
            precision=self.plan.precision,
            initial_scale=_LOSS_SCALE,
            max_norm=self.clip,
            enable_gradient_accumulation=self.plan.accumulation > 1,
            offload_optim_frac=float(self.plan.offload),
            **chunks,
        )

    def make_optimizer(self, model: nn.Module, adam: dict[str, Any]) -> Any:
        return HybridAdam(trainable(model), **adam)
