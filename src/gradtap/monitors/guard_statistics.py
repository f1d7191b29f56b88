"""Batch normalisation takes a NaN into its running statistics in forward, where skipping the step comes too late."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from gradtap.engines.hooks import Hooks
from gradtap.internals import Module

_NAMES = ("running_mean", "running_var")


class RunningStatistics:
    """Their last finite values, from a step or a load. Nothing here waits for the device."""

    def __init__(self) -> None:
        self._hooks, self._layers = Hooks(), list[nn.Module]()
        self._saved: dict[tuple[object, ...], torch.Tensor] = {}

    def follow(self, models: Iterable[nn.Module]) -> None:
        """In the place of the earlier ones."""
        self._hooks.remove()
        self._layers, self._saved = [layer for model in models for layer in model.modules() if _of(layer)], {}
        for layer in self._layers:
            self._hooks.after(layer, Module.load.text, functools.partial(self._save, [layer]))
        self._save(self._layers)

    @torch.no_grad()
    def restore(self) -> None:
        """At each step, since a NaN may have come in another network's turn."""
        for buffers, finite in self._save(self._layers):
            uncounted = [values.data for values in buffers]  # Another graph may still hold them.
            torch.split_with_sizes_copy(finite, list(map(len, buffers)), out=uncounted)

    @torch.no_grad()
    def _save(self, layers: Iterable[nn.Module]) -> list[tuple[list[torch.Tensor], torch.Tensor]]:
        """Returns the buffers of each device and dtype, with what is now saved of them, end to end."""
        kinds: defaultdict[object, dict[tuple[object, ...], torch.Tensor]] = defaultdict(dict)
        for layer in layers:
            for name, values in _of(layer).items():
                if type(values) is torch.Tensor and values.stride() == (1,) and not values.is_inference():
                    kind = values.device, values.dtype
                    kinds[kind][id(layer), name, len(values), kind] = values
        found = []
        for some in kinds.values():
            now = torch.cat(buffers := list(some.values()))
            finite = now.where(now.isfinite(), torch.cat([self._saved.get(key, some[key]) for key in some]))
            self._saved.update(zip(some, finite.split(list(map(len, buffers))), strict=True))
            found.append((buffers, finite))
        return found


def _of(layer: nn.Module) -> dict[str, torch.Tensor]:
    return {name: values for name, values in layer.named_buffers(recurse=False) if name in _NAMES}
