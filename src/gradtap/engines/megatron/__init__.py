"""Megatron Core: its DDP, its FSDP and its optimizers, with tensor, context, expert and pipeline parallelism."""

from __future__ import annotations

from typing import Any

from gradtap.engines.megatron.engine import MegatronEngine
from gradtap.layout.names import derives_from


def adapt(model: Any, optimizer: Any) -> MegatronEngine | None:
    chunks = list(model) if isinstance(model, list | tuple) else [model]
    is_wrapped = any(derives_from(chunk, "_BaseDataParallel", "MegatronFSDP") for chunk in chunks)
    return MegatronEngine(chunks, optimizer) if is_wrapped or derives_from(optimizer, "MegatronOptimizer") else None
