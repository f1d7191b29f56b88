"""Taking apart what the loop steps: one torch optimizer or several, perhaps inside containers and wrappers.

A *leaf* is a torch optimizer that updates parameters itself. A *wrapper* is an object whose `step` does more around
that of a leaf: Lookahead, SAM, torchtitan's container, or a subclass that calls `super().step()`.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from gradtap import internals
from gradtap.engines.refusals import Named, unsupported
from gradtap.errors import BadValueError

# A wrapper with one of these scales the loss in a way of its own, which a read would have to undo.
_SCALING_MARKS = ("loss_scale", "cur_scale", "loss_scaler", "scaler", "grad_scaler")


class Optimizers:
    def __init__(self, given: object, engine: Named) -> None:
        self._engine = engine
        self._members: dict[int, tuple[Any, list[Optimizer]]] = {}
        self.wrappers: list[Any] = []
        if given is not None and not listed(given):
            raise BadValueError("the list of optimizers is empty. Pass those that the loop steps, or none at all.")
        found = [leaf for optimizer in listed(given) for leaf in self._open(optimizer)]
        self.leaves: tuple[Optimizer, ...] = tuple({id(leaf): leaf for leaf in found}.values())

    def __iter__(self) -> Iterator[Any]:
        """Everything that has a `step`: the leaves and the wrappers."""
        return (member for member, _ in self._members.values())

    def leaves_of(self, optimizer: object) -> list[Optimizer]:
        """What a call of its `step` steps. That is nothing for an optimizer of some other model."""
        return self._members[id(optimizer)][1] if id(optimizer) in self._members else []

    def groups(self) -> list[tuple[Optimizer, dict[str, Any]]]:
        """The parameter groups of all leaves, in the order in which statistics number them."""
        return [(leaf, group) for leaf in self.leaves for group in leaf.param_groups]

    def places(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each parameter, with a name for its place: its group, and its position in that."""
        for number, (_, group) in enumerate(self.groups()):
            yield from ((f"group{number}.{at}", parameter) for at, parameter in enumerate(group["params"]))

    def may_reduce(self) -> bool:
        """Torch's own optimizers step on the gradient as they find it. Other code may communicate."""
        hooks = (hook for leaf in self.leaves for hook in internals.Optimizer.pre_hooks(leaf).values())
        homes = [getattr(code, "__module__", None) or "" for code in (*map(type, self), *hooks)]
        return not all(home.startswith(("torch.", "gradtap.engines.")) for home in homes)

    def _open(self, optimizer: Any) -> list[Optimizer]:
        if id(optimizer) not in self._members:
            # The entry is made early, since an inner optimizer may point back to its wrapper.
            self._members[id(optimizer)] = optimizer, (leaves := [])
            inner = inner_optimizers(optimizer)
            leaves += [leaf for one in inner for leaf in self._open(one)] or [self._require_leaf(optimizer)]
            if inner or _extends_a_step(type(optimizer)):
                self.wrappers.append(self._require_wrapper(optimizer))
        return self._members[id(optimizer)][1]

    def _require_leaf(self, optimizer: Any) -> Optimizer:
        if not isinstance(optimizer, Optimizer) or not internals.Optimizer.pre_hooks.is_on(optimizer):
            raise unsupported(
                self._engine,
                f"an optimizer of type {type(optimizer).__name__}",
                "Pass the torch optimizers that the loop steps, and the model as its engine returned it.",
            )
        if internals.Redundancy.steps_in_backward(optimizer):
            setting = "ZeroRedundancyOptimizer with overlap_with_ddp=True, which steps during backward,"
            raise unsupported(self._engine, setting, "Pass overlap_with_ddp=False, and call step() after backward.")
        return optimizer

    def _require_wrapper(self, wrapper: Any) -> Any:
        if not isinstance(wrapper, Optimizer) and any(getattr(wrapper, mark, None) for mark in _SCALING_MARKS):
            raise unsupported(
                self._engine,
                f"an optimizer of type {type(wrapper).__name__}, which scales the loss itself,",
                "Pass the model as its engine returned it, or use a torch GradScaler.",
            )
        return wrapper


def listed(given: object) -> list[Any]:
    """The items of a plain list, tuple or dict; or else the one thing that was given."""
    if isinstance(given, Mapping | list | tuple) and not hasattr(given, "step"):
        return list(given.values() if isinstance(given, Mapping) else given)
    return [] if given is None else [given]


def inner_optimizers(optimizer: object) -> list[Any]:
    """The optimizers among its attributes, if between them they step all of its parameters."""
    if type(optimizer).__module__.startswith("torch.") or not callable(getattr(optimizer, "step", None)):
        return []
    values = [*getattr(optimizer, "__dict__", {}).values(), *(optimizer if isinstance(optimizer, list) else ())]
    items = (item for value in values for item in listed(value) if item is not optimizer)
    inner = [item for item in items if hasattr(type(item), "step") and hasattr(item, "param_groups")]
    covered = {id(parameter) for item in inner for parameter in parameters_of(item)}
    return inner if inner and covered.issuperset(map(id, parameters_of(optimizer))) else []


def parameters_of(optimizer: object) -> Iterator[torch.Tensor]:
    """Those of all its groups. A container that has no groups has none."""
    return (parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"])


def trained_by(optimizers: Iterable[Any]) -> set[int]:
    return {id(p) for optimizer in optimizers for p in parameters_of(optimizer) if p.requires_grad}


def has_gradient(optimizer: Any) -> bool:
    return any(parameter.grad is not None for parameter in parameters_of(optimizer))


def _extends_a_step(cls: type) -> bool:
    """Whether its `step` overrides a real one. Torch may have put its hooks around both, and would run them twice."""
    steps = (vars(base).get("step") for base in cls.__mro__ if base is not Optimizer)
    return len({inspect.unwrap(step) for step in steps if step}) > 1


def is_torchs(optimizer: Optimizer) -> bool:
    """Whether its step is torch's own."""
    return type(optimizer).step.__module__.startswith("torch.")
