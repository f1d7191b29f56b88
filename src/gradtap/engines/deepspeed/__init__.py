"""DeepSpeed. The engine object is the same in all modes; its optimizer decides where the gradients lie."""

from __future__ import annotations

from typing import Any

from gradtap.engines.deepspeed.engine import DeepSpeed, uses_muon
from gradtap.engines.deepspeed.muon import Zero12Muon
from gradtap.engines.deepspeed.replicated import Bf16Optimizer, Zero0
from gradtap.engines.deepspeed.zero3 import Zero3
from gradtap.engines.deepspeed.zero12 import Zero12, Zero12Offload
from gradtap.errors import BadValueError
from gradtap.layout.names import derives_from


def has_optimizer(engine: Any) -> bool:
    """Under ZeRO-3, an engine that only runs forward has a stand-in for one."""
    return engine.optimizer is not None and not derives_from(engine.optimizer, "DummyOptim", "DeepSpeedZeRoOffload")


def adapt(model: Any, optimizer: Any) -> DeepSpeed | None:
    if not derives_from(model, "DeepSpeedEngine"):
        return None
    inner = model.optimizer
    if not has_optimizer(model):
        raise BadValueError(
            "this DeepSpeed engine has no optimizer, so it trains nothing. Attach to the one that does."
        )
    if derives_from(inner, "DeepSpeedZeroOptimizer_Stage3"):
        return Zero3(model)
    if derives_from(inner, "DeepSpeedZeroOptimizer"):
        if inner.cpu_offload:
            return Zero12Offload(model)
        return Zero12Muon(model) if uses_muon(model) else Zero12(model)
    return Bf16Optimizer(model) if derives_from(inner, "BF16_Optimizer") else Zero0(model)
