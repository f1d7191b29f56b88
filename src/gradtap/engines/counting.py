"""The step count in an optimizer's state, which is all that most checkpoints tell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch


def recorded_steps(*optimizers: torch.optim.Optimizer) -> int:
    """Zero if none is recorded. Torch's optimizers count by parameter, Apex's and their relatives by group."""
    records = [record for optimizer in optimizers for record in (*optimizer.state.values(), *optimizer.param_groups)]
    records = [record for record in records if isinstance(record, Mapping)]
    count = max((int(record.get("step") or 0) for record in records), default=0)
    # Some count from one, and have no state until they have stepped.
    is_fresh = count == 1 and (_is_blank(records) or not any(optimizer.state for optimizer in optimizers))
    return 0 if is_fresh else count


def _is_blank(records: Sequence[Mapping[str, object]]) -> bool:
    """Distributed checkpointing has a fresh optimizer create its state by a step on zeros, which it then counts."""
    values = (value for record in records for key, value in record.items() if key != "step")
    moments = [getattr(value, "to_local", value.detach)() for value in values if isinstance(value, torch.Tensor)]
    moments = [moment for moment in moments if moment.dim() and moment.numel()]
    return bool(moments) and not any(moment.any() for moment in moments)
