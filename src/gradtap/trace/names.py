"""The names of the modules and the parameters that a forward uses, as the catalog has them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import nn

from gradtap.layout.catalog import Slot
from gradtap.layout.names import Site, walk_modules
from gradtap.record.activations import modules_by_name
from gradtap.step.tap import Tap


class Names:
    def __init__(self) -> None:
        self._modules: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._taps: list[Tap] = []
        self._slots: dict[nn.Module, list[tuple[Slot, Site]]] = {}
        self._found: dict[int, tuple[torch.Tensor, Slot]] = {}
        """Each tensor is held, or the next could take over its id."""

    @property
    def taps(self) -> list[Tap]:
        return [tap for tap in self._taps if tap.is_bound]

    def follow(self, tap: Tap) -> None:
        self._taps = [*self.taps, tap]
        for root in tap.engine.all_modules:
            self._modules.update({module: prefix[:-1] for prefix, module in reversed(list(walk_modules(root)))})
        renumbered = modules_by_name(tap.engine, tap.catalog.entries) if tap.engine.pipelined else {}
        self._modules.update({module: name for name, modules in renumbered.items() for module in modules})
        self._slots = {}
        for slot in (slot for known in self._taps for slot in known.engine.slots):
            for site in slot.sites:
                self._slots.setdefault(site.module, []).append((slot, site))

    def of_module(self, module: nn.Module) -> str:
        """A model's root has the empty name."""
        return self._modules.get(module, type(module).__name__)

    def knows(self, module: nn.Module) -> bool:
        return module in self._modules

    def slots_in(self, module: nn.Module) -> list[Slot]:
        return [slot for inner in module.modules() for slot, _ in self._slots.get(inner, ())]

    def slot_of(self, tensor: torch.Tensor, running: Sequence[nn.Module] = ()) -> Slot | None:
        """An engine may show other tensors in each forward. The innermost running module is asked first."""
        for modules in running[-1:], self._slots:
            if id(tensor) not in self._found:
                for slot, site in (pair for module in modules for pair in self._slots.get(module, ())):
                    if (shown := vars(site.module).get(site.attribute, site.get())) is not None:
                        self._found[id(shown)] = shown, slot
        return self.known_slot_of(tensor)

    def known_slot_of(self, tensor: torch.Tensor) -> Slot | None:
        return self._found[id(tensor)][1] if id(tensor) in self._found else None

    def forget_tensors(self) -> None:
        self._found = {}
