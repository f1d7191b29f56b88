"""PyTorch's own engines: one process, DDP, FSDP, tensor parallelism and pipelining, in any combination.

They all leave the step to a torch optimizer, so one adapter serves them. What differs is where each parameter's
gradient lies, and that is a kind of slot.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.engines.pytorch.pipeline import PipelineEngine
from gradtap.internals import Schedule
from gradtap.layout.names import derives_from


def adapt(model: Any, optimizer: Any) -> TorchEngine | None:
    if isinstance(model, nn.Module):
        return TorchEngine([model], optimizer)
    if derives_from(model, Schedule.base.text):
        return PipelineEngine.of_schedule(model, optimizer)
    if isinstance(model, list | tuple) and model and all(isinstance(chunk, nn.Module) for chunk in model):
        return PipelineEngine.of_chunks(model, optimizer)
    return None
