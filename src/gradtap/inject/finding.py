"""Finding out, in a script that says nothing, which optimizers train which model."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any

from torch import nn

from gradtap.engines.detect import WRAPPERS
from gradtap.engines.pytorch.optimizers import parameters_of
from gradtap.errors import UnsupportedError
from gradtap.layout.names import derives_from


def model_of(optimizer: Any) -> nn.Module:
    """The module with most of the optimizer's parameters: an engine's wrapper if there is one, and the outermost."""
    stepped = set(map(id, parameters_of(optimizer)))

    def rank(module: nn.Module) -> tuple[int, bool, int]:
        held = sum(id(parameter) in stepped for parameter in module.parameters())
        return held, derives_from(module, *WRAPPERS, "FSDPModule"), len(list(module.modules()))

    gc.collect()
    modules = [found for found in gc.get_objects() if issubclass(type(found), nn.Module) and "_modules" in vars(found)]
    model: nn.Module | None = max(modules, key=rank, default=None)
    if model is None or not rank(model)[0]:
        raise UnsupportedError(f"no module holds the parameters of this {type(optimizer).__name__}.")
    return model


def optimizers_of(model: nn.Module, optimizers: Sequence[Any]) -> list[Any]:
    """Those of the optimizers that hold some of the model's parameters."""
    own = set(map(id, model.parameters()))
    return [optimizer for optimizer in optimizers if not own.isdisjoint(map(id, parameters_of(optimizer)))]


def outermost(optimizers: Sequence[Any]) -> list[Any]:
    """ZeroRedundancyOptimizer makes an optimizer for its own share, which the script never steps."""
    inner = {id(getattr(optimizer, "optim", None)) for optimizer in optimizers}
    return [optimizer for optimizer in optimizers if id(optimizer) not in inner]


def count_outside(model: nn.Module, optimizers: Sequence[Any]) -> int:
    stepped = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    return len(stepped.difference(map(id, model.parameters())))
