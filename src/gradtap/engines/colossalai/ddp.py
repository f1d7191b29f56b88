"""`TorchDDPPlugin`, which is PyTorch's DDP and optimizer inside thin wrappers."""

from __future__ import annotations

from typing import Any

from gradtap.engines.colossalai.engine import installed_version, watch_loading
from gradtap.engines.events import Listener
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.layout.names import derives_from


class BoostedTorch(TorchEngine):
    def __init__(self, model: Any, optimizer: Any) -> None:
        # `Booster(mixed_precision="fp16")` always steps through a scaler of its own.
        scaled = derives_from(optimizer, "TorchAMPOptimizer") and optimizer.scaler.is_enabled()
        self._scaler, self.takes_scaler = optimizer.scaler if scaled else None, not scaled
        while derives_from(model, "ModelWrapper"):
            model = model.module
        if scaled:
            optimizer = optimizer.optim  # The scaler knows the optimizer by this wrapper.
        while not scaled and derives_from(optimizer, "OptimizerWrapper"):
            optimizer = optimizer.optim
        super().__init__([model], optimizer)
        self.name, self.version = f"ColossalAI {self.name}", installed_version()

    def install(self, listener: Listener) -> None:
        super().install(listener)
        if self._scaler is not None:
            self.follow_scaler(self._scaler)
        for optimizer in self.optimizers:
            watch_loading(self, optimizer, self.stepping.count_steps)
