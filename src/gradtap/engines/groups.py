"""The settings of the optimizers' parameter groups."""

from __future__ import annotations

from typing import Any

import torch

from gradtap.engines.base import Engine
from gradtap.layout.catalog import group_label

# These choose a kernel, or are a schedule's or an engine's own notes.
_MECHANICS = {"params", "step", "foreach", "fused", "capturable", "differentiable", "initial_lr", "name", "param_names"}


def settings_by_group(engine: Engine[Any]) -> dict[str, dict[str, Any]]:
    """By `Entry.group`, the numbers and flags as plain values."""
    groups = (group for optimizer in engine.torch_optimizers() for group in optimizer.param_groups)
    return {
        group_label(at, group): {key: _plain(value) for key, value in group.items() if _is_setting(key, value)}
        for at, group in enumerate(groups)
    }


def _is_setting(key: str, value: object) -> bool:
    if isinstance(value, list | tuple):
        return key not in _MECHANICS and bool(value) and all(_is_setting(key, one) for one in value)
    is_number = isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    return key not in _MECHANICS and is_number


def _plain(value: Any) -> Any:
    return [float(one) for one in value] if isinstance(value, list | tuple) else float(value)
