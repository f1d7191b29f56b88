"""Finding out, in a script that says nothing, which optimizers train which model."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any

from torch import nn

from gradtap.engines.detect import WRAPPERS
from gradtap.engines.pytorch.fsdp2 import sharded_parameters
from gradtap.engines.pytorch.optimizers import parameters_of
from gradtap.errors import UnsupportedError
from gradtap.findings.finding import Finding
from gradtap.internals import Module
from gradtap.layout.names import derives_from
from gradtap.text import listed


def model_of(optimizer: Any) -> nn.Module:
    """The module with most of the optimizer's parameters: an engine's wrapper if there is one, and the outermost."""
    stepped = set(map(id, parameters_of(optimizer)))

    def rank(module: nn.Module) -> tuple[int, bool, int]:
        held = sum(parameter in stepped for parameter in _parameter_ids(module))
        return held, derives_from(module, *WRAPPERS, "FSDPModule"), len(list(module.modules()))

    model = max(_modules(), key=rank, default=None)
    if model is None or not rank(model)[0]:
        raise UnsupportedError(f"no module holds the parameters of this {type(optimizer).__name__}.")
    return model


def optimizers_of(model: nn.Module, optimizers: Sequence[Any]) -> list[Any]:
    """Those of the optimizers that hold some of the model's parameters."""
    own = _parameter_ids(model)
    return [optimizer for optimizer in optimizers if not own.isdisjoint(map(id, parameters_of(optimizer)))]


def outermost(optimizers: Sequence[Any]) -> list[Any]:
    """ZeroRedundancyOptimizer makes an optimizer for its own share, which the script never steps."""
    inner = {id(getattr(optimizer, "optim", None)) for optimizer in optimizers}
    return [optimizer for optimizer in optimizers if id(optimizer) not in inner]


def count_outside(model: nn.Module, optimizers: Sequence[Any]) -> int:
    stepped = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    return len(stepped - _parameter_ids(model))


def megatron_optimizer(made: Sequence[Any]) -> Any:
    """The last one that is not part of a chain."""
    chained = {id(inner) for optimizer in made for inner in getattr(optimizer, "chained_optimizers", ())}
    return next((optimizer for optimizer in reversed(made) if id(optimizer) not in chained), None)


def unstepped(optimizer: Any, optimizers: Sequence[Any]) -> Finding | None:
    """After a backward: the fault of an optimizer that has no gradient, while a model that nothing steps has."""
    if any(parameter.grad is not None for parameter in parameters_of(optimizer)):
        return None
    held = {id(parameter) for other in optimizers for parameter in parameters_of(other)}

    def waiting(module: nn.Module) -> list[str]:
        return [name for name, p in module.named_parameters() if p.is_leaf and p.grad is not None]

    models = (module for module in _modules() if held.isdisjoint(map(id, module.parameters())))
    if not (names := max(map(waiting, models), key=len, default=[])):
        return None
    message = (
        f"the {type(optimizer).__name__} holds none of the parameters that backward reaches, which are "
        f"{listed(names)}. The model never learns. Sharding, copying or loading with assign=True replaces the "
        "parameters, so build the optimizer after that."
    )
    return Finding("zero", message, names, step=0)


def _parameter_ids(module: nn.Module) -> set[int]:
    """Between a forward and the reduction, FSDP2's modules show gathered copies in place of what is stepped."""
    return set(map(id, [*module.parameters(), *sharded_parameters(module)]))


def _modules() -> list[nn.Module]:
    gc.collect()
    return [
        found for found in gc.get_objects() if issubclass(type(found), nn.Module) and Module.modules.text in vars(found)
    ]
