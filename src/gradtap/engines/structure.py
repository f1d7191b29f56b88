"""Noticing that the model is no longer the one that was attached to."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from gradtap.internals import Flat, Module
from gradtap.layout.catalog import Slot
from gradtap.layout.names import Found, find_parameters

_SHAPE = operator.attrgetter("shape")


class Structure:
    """The modules and parameters of a model. `changes` is quick while they stay the same, so each call can ask."""

    def __init__(self, models: Sequence[nn.Module], slots: Sequence[Slot]) -> None:
        self._models, self._slots = models, slots
        # An engine that shards a parameter may show other tensors in its place, or give it other shapes.
        self._steady = [slot for slot in slots if slot.is_steady]
        self._parameters = [slot.parameter for slot in self._steady]
        self._shapes = list(map(_SHAPE, self._parameters))
        self._sites = {site for slot in slots for site in slot.sites}.union(*(item.sites for item in self._find()))
        judges = (slot for slot in slots if not slot.is_steady and type(slot).is_replaced_by is not Slot.is_replaced_by)
        places = [(slot, site) for slot in judges for site in slot.sites]
        self._sharded, self._attributes = [slot for slot, _ in places], [site.attribute for _, site in places]
        self._sharded_tables: list[dict[str, Any]] = [Module.parameters(site.module) for _, site in places]
        self._shown: list[Any] = [None] * len(places)
        self.gone: set[Slot] = set()
        """Frozen parameters that have left the model. They have no gradient, so only their weights are refused."""
        self.outside: Callable[[], str] = str
        """What has changed in the optimizers, in the manner of `changes`."""
        self.making_way: Sequence[Callable[[Any], contextlib.AbstractContextManager[None]]] = ()
        """What a wrapper has to do around `standing_in`, which gives each its argument."""
        self._remember([])

    def changes(self) -> str:
        """What has changed in a way that cannot be followed, in words, or nothing.

        A parameter that has only moved, as under `prune` or `parametrize`, keeps its name and gets its new sites.
        """
        # Each shape is dropped as soon as it is compared. A list of them all would set off the garbage collector.
        if any(map(operator.ne, map(_SHAPE, self._parameters), self._shapes)):
            rows = zip(self._steady, self._shapes, map(_SHAPE, self._parameters), strict=True)
            slot, old, new = next(row for row in rows if row[1] != row[2])
            return f"changing the shape of {slot.names[0]!r} from {tuple(old)} to {tuple(new)}"
        if replaced := self._replaced():
            return f"replacing or resizing {replaced.names[0]!r}"
        if self._looks_the_same():
            return self.outside()
        found = self._find()
        by_identity = {id(item.parameter): item for item in found}
        modules = {module for model in self._models for module in model.modules()}
        for slot in self._slots:
            if (item := by_identity.get(id(slot.parameter))) and (slot.is_steady or _has_left(slot, item)):
                self._move(slot, item)
            elif slot.is_steady or (slot.sites and modules.isdisjoint(site.module for site in slot.sites)):
                shown = [slot.parameter, *(site.get() for site in slot.sites)]
                if any(parameter is not None and parameter.requires_grad for parameter in shown):
                    return f"replacing or removing {slot.names[0]!r}"
                self.gone.add(slot)
        own = {id(slot.parameter) for slot in self._slots}
        added = [item for item in found if id(item.parameter) not in own and self._sites.isdisjoint(item.sites)]
        if trained := [item for item in added if item.parameter.requires_grad]:
            return f"adding {trained[0].names[0]!r}"
        self._remember([item.parameter for item in added])
        return self.outside()

    @contextlib.contextmanager
    def standing_in(self, parameters: Mapping[Slot, nn.Parameter]) -> Iterator[None]:
        """Make the modules show `parameters` in place of their own."""
        with contextlib.ExitStack() as stack:
            for making_way in self.making_way:
                stack.enter_context(making_way(parameters))
            self._follow_moves(parameters)
            for slot, parameter in parameters.items():
                for site in slot.sites:
                    stack.callback(
                        operator.setitem, table := Module.parameters(site.module), site.attribute, site.get()
                    )
                    table[site.attribute] = parameter
            yield

    def _follow_moves(self, slots: Collection[Slot]) -> None:
        """Pruning all of a module's parameters leaves them in their order, so that `changes` sees nothing of it."""
        steady = (slot for slot in slots if slot.is_steady)
        moved = {id(slot.parameter): slot for slot in steady if any(site.get() is None for site in slot.sites)}
        for item in self._find() if moved else ():
            if slot := moved.get(id(item.parameter)):
                self._move(slot, item)

    def _move(self, slot: Slot, found: Found) -> None:
        slot.sites = tuple(found.sites)
        self._sites.update(found.sites)

    def _replaced(self) -> Slot | None:
        """Among the slots whose engine shows other tensors in their place. Only what is new there is looked at."""
        shown = list(map(dict.get, self._sharded_tables, self._attributes))
        for at in itertools.compress(itertools.count(), map(operator.is_not, shown, self._shown)):
            if (tensor := shown[at]) is not None and tensor.requires_grad and self._sharded[at].is_replaced_by(tensor):
                return self._sharded[at]
        self._shown = shown
        return next((slot for slot in self._sharded if slot.is_resized()), None)

    def _find(self) -> list[Found]:
        found = (item for model in self._models for item in find_parameters(model))
        return [item for item in found if not Flat.is_flat(item.parameter)]

    def _remember(self, frozen_additions: list[torch.Tensor]) -> None:
        # A TorchScript module keeps its members elsewhere, and cannot change them.
        modules = [m for model in self._models for m in model.modules() if isinstance(Module.parameters(m), dict)]
        self._tables: list[dict[str, Any]] = [
            table for m in modules for table in (Module.modules(m), Module.parameters(m))
        ]
        self._sizes = list(map(len, self._tables))
        steady = {site.module for slot in self._steady for site in slot.sites}
        self._watched: list[dict[str, Any]] = [Module.modules(m) for m in modules if Module.modules(m)]
        self._watched += [Module.parameters(m) for m in modules if m in steady]
        self._members = list(self._present_members())
        self._frozen_additions = frozen_additions

    def _present_members(self) -> itertools.chain[Any]:
        return itertools.chain.from_iterable(map(dict.values, self._watched))

    def _looks_the_same(self) -> bool:
        return (
            list(map(len, self._tables)) == self._sizes
            and all(map(operator.is_, self._present_members(), self._members))
            and not any(parameter.requires_grad for parameter in self._frozen_additions)
        )


def _has_left(slot: Slot, found: Found) -> bool:
    return any(site.get() is None for site in slot.sites) and not set(found.sites) <= set(slot.sites)
