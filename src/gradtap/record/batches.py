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
from gradtap.engines.pytorch.leftovers import write_count
from gradtap.engines.pytorch.members import roots_of
from gradtap.engines.wrappers import layers_of
from gradtap.layout.batches import batch_size_of, tensors_in

FORMAT_VERSION = 1
MOST_BYTES = 64 << 20
"""Of all the steps that are waiting to be judged."""


class Batch:
    def __init__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._forward, self._args, self._kwargs = layers_of(module)[-1].forward, args, kwargs
        self._tensors = tensors_in([args, kwargs])
        self._writes = list(map(write_count, self._tensors))
        self.nbytes = sum(tensor.numel() * tensor.itemsize for tensor in self._tensors)

    @property
    def is_whole(self) -> bool:
        """A loader may write the next batch into the same tensors."""
        return bool(self._tensors) and self._writes == list(map(write_count, self._tensors))

    def save(self, path: Path, facts: Mapping[str, object]) -> None:
        from safetensors.torch import save_file  # It imports NumPy where there is one.

        parameters = inspect.signature(self._forward).parameters.values()
        names = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
        given = {names[at] if at < len(names) else f"args.{at}": value for at, value in enumerate(self._args)}
        tensors = {name: one.detach().to("cpu", copy=True).contiguous() for name, one in _named(given | self._kwargs)}
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path, {"gradtap": json.dumps({"format_version": FORMAT_VERSION, "kind": "inputs", **facts})})


class Batches:
    """Each micro-batch is what the model was first given after the backward before it."""

    def __init__(self, engine: Engine[Any], hooks: Hooks, on_forward: Callable[[int], None]) -> None:
        self._engine, self._on_forward = engine, on_forward
        self._batches: dict[int, Batch] = {}
        self._nbytes = self._forwards = 0
        self.is_on = True
        for root in (root for module in engine.all_modules[:1] for root in roots_of(module)):
            is_called = not hasattr(root, "training_step")  # On one device, Lightning calls that and not `forward`.
            for module in [root] if is_called else [root, *root.children()]:
                hooks.before_forward(module, functools.partial(self._forward_begins, module))

    def take(self) -> dict[int, Batch]:
        batches, self._batches, self._nbytes, self._forwards = self._batches, {}, 0, 0
        return batches

    def _forward_begins(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or not torch.is_grad_enabled() or inside_backward():
            return
        with catching():
            losses = self._engine.backward.losses
            number = self._forwards if self._engine.pipelined or losses is None else len(losses.values)
            if number not in self._batches:
                self._forwards += 1
                self._on_forward(batch_size_of(args, kwargs))
                if self.is_on and self._nbytes + (batch := Batch(module, args, kwargs)).nbytes <= MOST_BYTES:
                    self._batches[number], self._nbytes = batch, self._nbytes + batch.nbytes


def _named(values: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in values.items() if isinstance(values, Mapping) else enumerate(values):
        if type(value) is torch.Tensor:
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping | list | tuple):
            yield from _named(value, f"{prefix}{key}.")
