"""The parameters of the unsplit model, and how users' names, patterns and objects find them."""

from __future__ import annotations

import difflib
import fnmatch
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gradtap.errors import BadValueError, UnknownNameError
from gradtap.internals import Core
from gradtap.layout.names import Site, unwrapped_forms
from gradtap.layout.placement import Placement

_without_subclasses = Core.without_subclasses(Core.module())

Key = str | torch.Tensor
Pattern = str | torch.Tensor | nn.Module


@dataclass(eq=False, repr=False)  # no repr: formatting a Gemini parameter crashes the process
class Slot:
    """A parameter as this rank holds it."""

    names: tuple[str, ...]
    """Its names in the unsplit model: more than one if it is tied."""
    parameter: torch.Tensor
    sites: tuple[Site, ...]
    """The modules that have it as an attribute."""
    placement: Placement
    """Where this rank's piece of the reduced gradient lies."""
    group: str | None = None
    """The optimizer's parameter group; see `group_label`."""
    order: tuple[int, ...] = ()
    """Sorts the parameters of different stages or experts as the unsplit model has them."""
    is_steady = False
    """Whether the modules always show this very parameter, in one shape, unless the script itself changes that."""

    def is_replaced_by(self, shown: torch.Tensor) -> bool:
        """For a slot that is not steady: whether a module that shows this has lost the engine's parameter."""
        return False

    def is_resized(self) -> bool:
        """For such a slot: whether the script has given the engine's parameter another size, through `.data`."""
        return False

    def answers_to(self, tensor: torch.Tensor) -> bool:
        """Engines, and `materialize`, put temporary parameters into the modules. Those count too."""
        return tensor is self.parameter or any(site.get() is tensor for site in self.sites)

    @property
    def local_name(self) -> str:
        """What the ranks that reduce it together all call it. Their experts have different global names."""
        return self.names[0]

    def autograd_shape(self) -> tuple[int, ...]:
        """The shape that autograd gives the gradient: that of the tensor-parallel slice, with its padding."""
        return self.placement.region

    def receivers(self) -> list[torch.Tensor]:
        """The tensors whose `.grad` unmodified code may set for this slot."""
        return [self.parameter]

    def as_plain(self, gradient: Any) -> Any:
        """A delivered gradient as a plain tensor, for engines whose autograd produces another type."""
        return gradient

    def describe(self) -> list[Any]:
        """What other ranks need to know, as JSON."""
        wide = self.parameter.dtype == torch.float64
        return [self.order, self.names, self.placement.shape, wide, self.parameter.requires_grad, self.group]


def group_label(index: int, group: dict[str, Any]) -> str:
    """What an optimizer's parameter group is called in statistics."""
    return f"group {index}" + (f" ({group['name']})" if group.get("name") else "")


@dataclass(eq=False)
class Entry:
    """A parameter of the unsplit model."""

    index: int
    names: list[str]
    shape: tuple[int, ...]
    dtype: torch.dtype
    """What its values are returned as."""
    trainable: bool
    group: str | None
    slot: Slot | None = field(repr=False)
    name: str = field(init=False)
    numel: int = field(init=False)
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.name, self.numel = self.names[0], math.prod(self.shape)
        self.nbytes = self.numel * self.dtype.itemsize

    @property
    def held(self) -> Slot:
        """The slot, for an entry that is known to have one."""
        assert self.slot is not None
        return self.slot

    def speaks_for(self, placement: Placement) -> bool:
        """Whether this rank is the one replica that counts in sums. Replicas take turns, to share the work."""
        return self.index % placement.replicas == placement.replica


class Catalog:
    """All entries, in the order of the unsplit model's `named_parameters()`."""

    def __init__(self, slots: Sequence[Slot], described: Iterable[list[Any]] | None = None) -> None:
        """`described` has the descriptions of all ranks' slots, where ranks hold different parameters."""
        self.entries: list[Entry] = []
        self._by_name: dict[str, Entry] = {}
        rows = [slot.describe() for slot in slots] if described is None else described
        for _, names, shape, wide, trainable, group in sorted(rows, key=lambda row: row[0]):
            entry = next((self._by_name[name] for name in names if name in self._by_name), None)
            if entry is None:
                dtype = torch.float64 if wide else torch.float32
                entry = Entry(len(self.entries), list(names), tuple(shape), dtype, trainable, group, None)
                self.entries.append(entry)
            entry.names += [name for name in names if name not in entry.names]
            self._by_name.update(dict.fromkeys(names, entry))
        for slot in slots:
            self._by_name[slot.names[0]].slot = slot
        self.held = [entry for entry in self.entries if entry.slot is not None]
        self._parameters = [entry.held.parameter for entry in self.held]
        self._flags = [entry.trainable for entry in self.held]
        self._was_wide = self._is_wide()
        self._by_identity = {id(entry.held.parameter): entry for entry in self.held}
        self.trainable = [entry for entry in self.entries if entry.trainable]

    def is_current(self) -> bool:
        """False if a parameter has been frozen or unfrozen, or the model converted to or from fp64."""
        with _without_subclasses():  # on a subclass, looking for its override is most of the cost
            flags = [parameter.requires_grad for parameter in self._parameters]
            return flags == self._flags and self._is_wide() == self._was_wide

    def _is_wide(self) -> bool:
        return bool(self._parameters) and self._parameters[0].dtype == torch.float64

    def get(self, key: object) -> Entry | None:
        if isinstance(key, str):
            return self._by_name.get(key) or next(filter(None, map(self._by_name.get, unwrapped_forms(key))), None)
        if not isinstance(key, torch.Tensor):
            return None
        # An id may have passed to another object since, so it is only a hint.
        for entry in itertools.chain(filter(None, [self._by_identity.get(id(key))]), self.held):
            if entry.held.answers_to(key):
                if len(self._by_identity) < 4 * len(self.held):
                    self._by_identity[id(key)] = entry
                return entry
        return None

    def find(self, key: object) -> Entry:
        if entry := self.get(key):
            return entry
        if isinstance(key, str):
            raise UnknownNameError(f"no parameter is called {key!r}.{self._suggest(key)}")
        if isinstance(key, torch.Tensor):
            raise UnknownNameError(
                "this tensor is not a parameter of the attached model. Pass the parameter itself, not a copy or its "
                ".data, or pass its name."
            )
        raise UnknownNameError(f"a parameter is given by its name or as the parameter, not as {type(key).__name__}.")

    def match(self, pattern: object) -> list[Entry]:
        """The entries that a glob, a module or a parameter stands for, frozen ones included."""
        if isinstance(pattern, nn.Module):
            inside = {id(module) for module in pattern.modules()}
            return [entry for entry in self.held if any(id(site.module) in inside for site in entry.held.sites)]
        if not isinstance(pattern, str | torch.Tensor):
            raise BadValueError(f"select by glob, module or parameter, not by {type(pattern).__name__}.")
        if isinstance(pattern, torch.Tensor) or self.get(pattern):
            return [self.find(pattern)]
        for glob in (pattern, *unwrapped_forms(pattern)):
            # A module's name selects what is inside it.
            names = fnmatch.filter(self._by_name, glob) or fnmatch.filter(self._by_name, glob + ".*")
            if names:
                return [self._by_name[name] for name in names]
        return []

    def select(self, patterns: Sequence[object], among: Sequence[Entry]) -> list[Entry]:
        """Those of `among` that match a pattern. A pattern that matches none of them is an error."""
        if not patterns:
            raise BadValueError("nothing to select by. Pass globs, modules or parameters, such as '*lora_A*'.")
        allowed, chosen = set(among), set()
        for pattern in patterns:
            matches = self.match(pattern)
            if allowed.isdisjoint(matches):
                shown = repr(pattern) if isinstance(pattern, str) else f"this {type(pattern).__name__}"
                if matches:
                    raise UnknownNameError(f"{shown} matches only parameters that are frozen or not in this selection.")
                hint = self._suggest(pattern) if isinstance(pattern, str) else ""
                raise UnknownNameError(f"{shown} matches no parameter. A glob covers the whole name: '*.bias'.{hint}")
            chosen.update(matches)
        return [entry for entry in among if entry in chosen]

    def _suggest(self, name: str) -> str:
        close = [known for known in self._by_name if name in known][:3] or difflib.get_close_matches(
            name, self._by_name
        )
        return f" Did you mean {', '.join(map(repr, close))}?" if close else " See grads.names."
