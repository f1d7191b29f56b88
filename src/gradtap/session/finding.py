"""Finding out, in a script that says nothing, which optimizers train which model."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from gradtap.engines.pytorch.masters import masters_of
from gradtap.engines.pytorch.members import Members, parameter_ids
from gradtap.engines.pytorch.optimizers import has_gradient, parameters_of
from gradtap.engines.wrappers import is_wrapper, layers_of, live_modules
from gradtap.findings.finding import Finding
from gradtap.layout.names import find_parameters
from gradtap.text import listed, unused


def model_of(*optimizers: Any, names: Sequence[str] = ()) -> nn.Module | dict[str, nn.Module]:
    """The module that holds the optimizers' parameters. If it takes several or none, they come by name.

    `names` are those in another run, where DDP may have been inside a module that adds no parameters.
    """
    places = {id(p): at for at, p in enumerate(p for one in optimizers for p in parameters_of(one))}
    left, found = set(places), []
    candidates = {module: held for module in live_modules() if (held := parameter_ids(module) & left)}
    candidates = {module: held for module, held in candidates.items() if not isinstance(module, Members)}

    def rank(module: nn.Module) -> tuple[int, bool, bool]:
        """An engine's wrapper if there is one, and the outermost."""
        is_named = bool(names) and any(found.names[0] in names for found in find_parameters(module))
        return len(candidates[module] & left), is_wrapper(module), is_named

    while (model := max(candidates, key=rank, default=None)) is not None and rank(model)[0]:
        found.append(model)
        left -= candidates[model]
    if len(found) == 1:
        return found[0]
    named: dict[str, nn.Module] = {}
    for model in sorted(found, key=lambda model: sorted(places[key] for key in candidates[model])):
        named[unused(name_of(model), named)] = model
    return named


def model_of_masters(optimizer: Any, called: nn.Module | None = None) -> nn.Module | dict[str, nn.Module]:
    """The outermost module of whose parameters the optimizer holds master copies.

    A reference model or a moving average begins with the same values, so one that is in use goes first.
    """
    modules, running = live_modules(), set() if called is None else parameter_ids(called)

    def rank(module: nn.Module) -> tuple[bool, bool]:
        return bool(running & parameter_ids(module)) or has_any_gradient(module), is_wrapper(module)

    if optimizers_of(modules, [optimizer]):
        return {}
    return max((module for module in modules if masters_of(module, parameters_of(optimizer))), key=rank, default={})


def has_any_gradient(module: nn.Module) -> bool:
    return any(parameter.is_leaf and parameter.grad is not None for parameter in module.parameters())


def name_of(trained: nn.Module | torch.Tensor) -> str:
    """What the script calls it at its top level, or else its class."""

    def innermost(value: Any) -> object:
        return layers_of(value)[-1] if issubclass(type(value), nn.Module) else value

    names = (name for name, value in vars(sys.modules["__main__"]).items() if innermost(value) is innermost(trained))
    return next(names, type(innermost(trained)).__name__.lower())


def optimizers_of(modules: Iterable[nn.Module], optimizers: Sequence[Any]) -> list[Any]:
    """Those of the optimizers that hold some of these modules' parameters."""
    own = {key for module in modules for key in parameter_ids(module)}
    return [optimizer for optimizer in optimizers if not own.isdisjoint(map(id, parameters_of(optimizer)))]


def outermost(optimizers: Sequence[Any]) -> list[Any]:
    """ZeroRedundancyOptimizer makes an optimizer for its own share, which the script never steps."""
    inner = {id(getattr(optimizer, "optim", None)) for optimizer in optimizers}
    return [optimizer for optimizer in optimizers if id(optimizer) not in inner]


def megatron_optimizer(made: Sequence[Any]) -> Any:
    """The last one that is not part of a chain."""
    chained = {id(inner) for optimizer in made for inner in getattr(optimizer, "chained_optimizers", ())}
    return next((optimizer for optimizer in reversed(made) if id(optimizer) not in chained), None)


def unstepped(optimizer: Any, optimizers: Sequence[Any]) -> Finding | None:
    """After a backward: the fault of an optimizer that has no gradient, while a model that nothing steps has."""
    if has_gradient(optimizer):
        return None
    held = {id(parameter) for other in optimizers for parameter in parameters_of(other)}
    models = (module for module in live_modules() if held.isdisjoint(map(id, module.parameters())))
    if (model := next(filter(has_any_gradient, models), None)) is None:
        return None
    # Under FSDP, each rank has the gradient of other parameters.
    names = [found.names[0] for found in find_parameters(model) if found.parameter.requires_grad]
    message = (
        f"the {type(optimizer).__name__} holds none of the parameters that backward reaches, which are "
        f"{listed(names)}. The model never learns. Sharding, copying or loading with assign=True replaces the "
        "parameters, so build the optimizer after that."
    )
    return Finding("zero", message, names, step=0)
