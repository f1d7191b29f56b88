"""`TorchDDPPlugin`, which is PyTorch's DDP and optimizer inside thin wrappers."""

from __future__ import annotations

from typing import Any

from gradtap.engines.colossalai.engine import installed_version, watch_loading
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.step import Stepping
from gradtap.layout.names import derives_from


class BoostedTorch(TorchEngine):
    def __init__(self, model: Any, optimizer: Any) -> None:
        amp = optimizer if derives_from(optimizer, "TorchAMPOptimizer") else None
        while derives_from(model, "ModelWrapper"):
            model = model.module
        while derives_from(optimizer, "OptimizerWrapper"):
            optimizer = optimizer.optim
        super().__init__([model], optimizer)
        self.name, self.version = f"ColossalAI {self.name}", installed_version()
        if amp is not None and amp.scaler.is_enabled():
            self.stepping, self.takes_scaler = _AmpStepping(self, amp), False

    def watch_step(self) -> None:
        super().watch_step()
        watch_loading(self, self.optimizer, self.stepping.count_steps)


class _AmpStepping(Stepping):
    """`Booster(mixed_precision="fp16")` always steps through a scaler of its own."""

    def __init__(self, engine: TorchEngine, amp: Any) -> None:
        super().__init__(engine)
        self._optimizer, self._amp = amp.optim, amp  # the scaler knows the optimizer by its wrapper

    def watch(self) -> None:
        self.use_scaler(self._amp.scaler)
