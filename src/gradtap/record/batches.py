"""What a step's micro-batches were, in case one of them has to be saved. It holds the tensors, and copies none."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradtap.catching import catching
from gradtap.engines.backward import inside_backward
from gradtap.engines.base import Engine
from gradtap.engines.hooks import Hooks
from gradtap.engines.pytorch.marks import write_count
from gradtap.engines.pytorch.members import roots_of
from gradtap.engines.wrappers import layers_of
from gradtap.layout.batches import batch_size_of, tensors_in

FORMAT_VERSION = 1
MOST_BYTES = 64 << 20
"""Of all the steps that are waiting to be judged."""

_MOST_CALLS = 8


@functools.cache
def import_saver() -> None:
    """For the training thread. A loader's worker that is forked while another thread imports would hang on its lock."""
    with catching():
        from safetensors.torch import save

        save({"": torch.zeros(1, device="cpu")})  # It imports more at its first use.


class Batch:
    """What a module was given for one backward. That may be several times, as for two views of the samples."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.nbytes, self._is_dropped = module, 0, False
        self._calls: list[tuple[Any, Any]] = []
        self._tensors: list[torch.Tensor] = []
        self._writes: list[int] = []

    def add(self, args: Any, kwargs: Any, room: int) -> None:
        tensors = tensors_in([args, kwargs])
        nbytes = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        self._is_dropped |= nbytes > room or len(self._calls) >= _MOST_CALLS
        if self._is_dropped:  # A part of it may lack the very sample.
            self._calls, self._tensors, self._writes, self.nbytes = [], [], [], 0
            return
        self._calls.append((args, kwargs))
        self._tensors += tensors
        self._writes += map(write_count, tensors)
        self.nbytes += nbytes

    @property
    def is_whole(self) -> bool:
        """A loader may write the next batch into the same tensors."""
        return bool(self._tensors) and self._writes == list(map(write_count, self._tensors))

    def save(self, path: Path, facts: Mapping[str, object]) -> None:
        from safetensors.torch import save_file  # It imports NumPy where there is one.

        parameters = inspect.signature(layers_of(self.module)[-1].forward).parameters.values()
        names = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
        calls = [
            {names[at] if at < len(names) else f"args.{at}": value for at, value in enumerate(args)} | kwargs
            for args, kwargs in self._calls
        ]
        named = _named(calls if len(calls) > 1 else calls[0])
        tensors = {name: one.detach().to("cpu", copy=True).contiguous() for name, one in named}
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path, {"gradtap": json.dumps({"format_version": FORMAT_VERSION, "kind": "inputs", **facts})})


class Batches:
    """Each micro-batch is what the model was given since the backward before it."""

    def __init__(self, engine: Engine[Any], hooks: Hooks, on_forward: Callable[[int], None]) -> None:
        self._engine, self._on_forward = engine, on_forward
        self._batches: dict[int, Batch] = {}
        self._nbytes = 0
        self.is_on = True
        for root in (root for module in engine.all_modules[:1] for root in roots_of(module)):
            is_called = not hasattr(root, "training_step")  # On one device, Lightning calls that and not `forward`.
            for module in [root] if is_called else [root, *root.children()]:
                hooks.before_forward(module, functools.partial(self._forward_begins, module))

    def take(self) -> dict[int, Batch]:
        """A backward with no forward of its own is of the last ones."""
        batches, self._batches, self._nbytes = self._batches, {}, 0
        losses = None if self._engine.pipelined else self._engine.backward.losses
        for number in range(len(losses.values) if losses else 0):
            if number - 1 in batches:
                batches.setdefault(number, batches[number - 1])
        return batches

    def _forward_begins(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.is_grad_enabled() or inside_backward():
            return
        with catching():
            losses = self._engine.backward.losses
            number = len(self._batches) if self._engine.pipelined or losses is None else len(losses.values)
            if (batch := self._batches.setdefault(number, Batch(module))).module is module:
                self._on_forward(batch_size_of(args, kwargs))
                others = self._nbytes - batch.nbytes
                batch.add(args, kwargs, MOST_BYTES - self._nbytes if self.is_on else -1)
                self._nbytes = others + batch.nbytes


def _named(values: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in values.items() if isinstance(values, Mapping) else enumerate(values):
        if type(value) is torch.Tensor:
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping | list | tuple):
            yield from _named(value, f"{prefix}{key}.")
