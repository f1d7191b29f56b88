"""The step count in an optimizer's state, which is all that most checkpoints tell."""

from __future__ import annotations

from collections.abc import Mapping

import torch


def recorded_steps(*optimizers: torch.optim.Optimizer) -> int:
    """Zero if none is recorded. Torch's optimizers count by parameter, Apex's and their relatives by group."""
    records = [record for optimizer in optimizers for record in (*optimizer.state.values(), *optimizer.param_groups)]
    return max((int(record.get("step") or 0) for record in records if isinstance(record, Mapping)), default=0)
