"""Parameter names without the parts that wrappers add."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from gradtap.internals import Module, Wrapped

_WRAPPER_PARTS = frozenset({Wrapped.compiled.text, Wrapped.sharded.text, Wrapped.checkpointed.text, "_forward_module"})

# These keep the model as `.module`. A user's own submodule may be called that too, so the name alone is no sign.
_WRAPPER_CLASSES = frozenset(
    {"DataParallel", "DistributedDataParallel", "DeepSpeedEngine", "ModelWrapper", "Float16Module"}
    | {"_BaseDataParallel", "MegatronFSDP"}
)


class Site(NamedTuple):
    """An attribute of a module that holds a parameter."""

    module: nn.Module
    attribute: str

    def get(self) -> torch.Tensor | None:
        # ZeRO-3 replaces the dict by one that gathers on look-up.
        table = Module.parameters(self.module)
        return dict.get(table, self.attribute) if isinstance(table, dict) else table[self.attribute]


@dataclass(eq=False, repr=False)
class Found:
    """A parameter, with every name and site that it has."""

    parameter: torch.Tensor
    names: list[str] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)


def derives_from(value: object, *class_names: str) -> bool:
    """`isinstance` by class name, which needs no import of the engine."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


def is_wrapper_part(parent: nn.Module, child: str) -> bool:
    return not child or child in _WRAPPER_PARTS or (child == "module" and derives_from(parent, *_WRAPPER_CLASSES))


def walk_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its paths, with the prefix that its parameters have in the unwrapped model."""
    yield prefix, module
    for name, child in Module.modules(module).items():
        if child is not None:
            yield from walk_modules(child, prefix if is_wrapper_part(module, name) else f"{prefix}{name}.")


def find_parameters(
    model: nn.Module,
    parameters_of: Callable[[nn.Module], Mapping[str, torch.Tensor | None]] = Module.parameters,
) -> list[Found]:
    """The parameters in the order of `named_parameters()`. `parameters_of` is for engines that hide the real ones."""
    found: dict[int, Found] = {}
    for prefix, module in walk_modules(model):
        for attribute, parameter in parameters_of(module).items():
            if parameter is None:
                continue
            item = found.setdefault(id(parameter), Found(parameter))
            if prefix + attribute not in item.names:
                item.names.append(prefix + attribute)
            if Site(module, attribute) not in item.sites:
                item.sites.append(Site(module, attribute))
    return list(found.values())


def unwrapped_forms(name: str) -> Iterator[str]:
    """What a name taken from a wrapped model may be in the unwrapped one."""
    name = ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)
    yield name
    while name.startswith("module."):
        name = name.removeprefix("module.")
        yield name


def common_module(names: Sequence[str]) -> str:
    """The innermost module that all these parameters are in. That of the root is empty."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def layer_of(name: str) -> str:
    """The numbered block that a parameter is in, or else its module: `model.layers.3`, `model.norm`."""
    parts = name.split(".")
    for depth, part in enumerate(parts[:-1], start=1):
        if part.isdigit():
            return ".".join(parts[:depth])
    return module_of(name, len(parts))


def module_of(name: str, depth: int) -> str:
    """The module that a parameter is in, at most `depth` levels down. A parameter of the root stands for itself."""
    return ".".join(name.split(".")[:-1][:depth]) or name
