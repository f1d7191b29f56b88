"""Batch normalisation takes a NaN into its running statistics in forward, where skipping the step comes too late."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from gradtap.engines.hooks import Hooks
from gradtap.internals import Module

_NAMES = ("running_mean", "running_var")

_Kind = tuple[torch.device, torch.dtype]


class RunningStatistics:
    """A copy of them from the last step or load. Nothing here waits for the device."""

    def __init__(self) -> None:
        self._hooks, self._layers = Hooks(), list[nn.Module]()
        self._saved: dict[_Kind, torch.Tensor] = {}

    def follow(self, models: Iterable[nn.Module]) -> None:
        """In the place of the earlier ones."""
        self._hooks.remove()
        self._layers = [layer for model in models for layer in model.modules() if _of(layer)]
        for layer in self._layers:
            self._hooks.after(layer, Module.load.text, self.save)
        self.save()

    @torch.no_grad()
    def save(self) -> None:
        self._saved = {kind: torch.cat(some) for kind, some in self._present().items()}

    @torch.no_grad()
    def restore(self) -> None:
        """Only the values that are not finite. Those may come from another network's turn, before a finite step."""
        for kind, some in self._present().items():
            now, before = torch.cat(some), self._saved.get(kind)
            if before is not None and len(before) == len(now):
                now = now.where(now.isfinite(), before)
                uncounted = [values.data for values in some]  # Another graph may still hold them.
                torch.split_with_sizes_copy(now, list(map(len, some)), out=uncounted)
            self._saved[kind] = now

    def _present(self) -> dict[_Kind, list[torch.Tensor]]:
        found = defaultdict(list)
        for values in (values for layer in self._layers for values in _of(layer)):
            if type(values) is torch.Tensor and values.stride() == (1,) and not values.is_inference():
                found[values.device, values.dtype].append(values)
        return found


def _of(layer: nn.Module) -> list[torch.Tensor]:
    return [values for name, values in layer.named_buffers(recurse=False) if name in _NAMES]
