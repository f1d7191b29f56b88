"""Megatron Core: its DDP and its optimizers, with tensor, sequence and pipeline parallelism."""

from __future__ import annotations

from typing import Any

from gradtap.engines.megatron.engine import MegatronEngine
from gradtap.layout.names import derives_from


def adapt(model: Any, optimizer: Any) -> MegatronEngine | None:
    chunks = list(model) if isinstance(model, list | tuple) else [model]
    if derives_from(optimizer, "MegatronOptimizer") or any(derives_from(c, "_BaseDataParallel") for c in chunks):
        return MegatronEngine(chunks, optimizer)
    return None
