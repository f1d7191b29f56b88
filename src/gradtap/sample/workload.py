"""The model and its data, made alike on every rank and in the reference."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import random
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradtap.errors import BadValueError
from gradtap.internals import map_only
from gradtap.sample.model import IGNORED, random_tokens
from gradtap.sample.plan import Plan

_SHAPES = "(model, make_batch), (model, make_batch, loss) or a Transformers language model"
_TOKENS = 32


class _Batch(dict[str, Any]):
    share = 1.0
    """Its number of labels, relative to the mean of its step. A right loop multiplies the loss by that."""


class Workload:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._spec = plan, plan.model or "gradtap.sample.model:build"
        with self.blamed("cannot be loaded"):
            self._factory = _load(self._spec)
        self._make_batch: Callable[[int], Any]
        self.own_loss: Callable[[nn.Module, Any], Any] | None = None
        self._shifts_labels = False
        self._shares: dict[int, list[float]] = {}

    def build(self) -> nn.Module:
        """A new model in fp32 on the CPU, without dropout, and with the same weights each time."""
        with self.blamed("failed"), _seeded(0):
            made = self._factory()
        model, *rest = made if isinstance(made, tuple | list) and made else (made,)
        if not isinstance(model, nn.Module) or len(rest) > 2 or not all(map(callable, rest)):
            raise BadValueError(f"--model {self._spec} must return {_SHAPES}, not {type(made).__name__}.")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise BadValueError(f"--model {self._spec} has no trainable parameter.")
        self._make_batch = rest[0] if rest else self._random_tokens(model)
        self.own_loss = rest[1] if rest[1:] else None
        self._shifts_labels = getattr(model, "loss_type", None) == "ForCausalLM"
        for module in model.modules():
            for name, value in vars(module).items():
                if isinstance(value, float) and ("drop" in name or (name == "p" and "Drop" in type(module).__name__)):
                    setattr(module, name, 0.0)
        return model.to("cpu", torch.float32).train()

    def batch(self, step: int, micro: int, rank: int) -> Any:
        batch = self._batch(step, micro, rank)
        if isinstance(batch, _Batch):
            batch.share = self.shares(step)[micro * self._plan.ranks + rank]
        return batch

    def shares(self, step: int) -> list[float]:
        """By micro-batch and then by rank. See `_Batch`."""
        if step not in self._shares:
            places = itertools.product(range(self._plan.accumulation), range(self._plan.ranks))
            counts = [self._labels(self._batch(step, *place)) for place in places]
            self._shares[step] = [count * len(counts) / sum(counts) if any(counts) else 1.0 for count in counts]
        return self._shares[step]

    def _labels(self, batch: Any) -> int:
        labels = batch.get("labels") if isinstance(batch, dict) and not self.own_loss else None
        if not isinstance(labels, torch.Tensor):
            return 0
        return int((labels[..., 1:] if self._shifts_labels and labels.dim() > 1 else labels).ne(IGNORED).sum())

    def _batch(self, step: int, micro: int, rank: int) -> Any:
        plan = self._plan
        with self.blamed("failed in make_batch"), _seeded(1 + (step * plan.accumulation + micro) * plan.ranks + rank):
            batch = self._make_batch(plan.batch_size)
        return _Batch(batch) if isinstance(batch, Mapping) else batch

    def loss(
        self, model: nn.Module, batch: Any, device: torch.device, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """`dtype` is for engines that cast the weights and leave the inputs to the user."""
        share, batch = (batch.share, dict(batch)) if isinstance(batch, _Batch) else (1.0, batch)
        batch = map_only(torch.Tensor, lambda t: t.to(device, dtype if t.is_floating_point() else None), batch)
        if self.own_loss:
            output = self.own_loss(model, batch)
        elif isinstance(batch, Mapping):
            output = model(**batch)
        else:
            output = model(*batch) if isinstance(batch, tuple | list) else model(batch)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise BadValueError(
                f"--model {self._spec} gives no scalar loss. Return one from forward, or return "
                "(model, make_batch, loss) from the factory, where loss(model, batch) computes it."
            )
        return loss.float().reshape(()) * share

    @contextlib.contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Around the user's code where no engine is involved: a failure there is bad input, and no finding."""
        try:
            yield
        except Exception as error:
            if isinstance(error, BadValueError) or is_out_of_memory(error):
                raise
            frame = traceback.extract_tb(error.__traceback__)[-1]
            ours = frame.filename == __file__ or frame.filename.startswith("<")
            where = "" if ours else f" ({Path(frame.filename).name}:{frame.lineno})"
            raise BadValueError(f"--model {self._spec} {what}: {type(error).__name__}: {error}{where}") from error

    def _random_tokens(self, model: nn.Module) -> Callable[[int], Any]:
        vocabulary = getattr(getattr(model, "config", None), "vocab_size", None)
        if not isinstance(vocabulary, int):
            raise BadValueError(f"--model {self._spec} gives a model, but no data. It must return {_SHAPES}.")
        return functools.partial(random_tokens, vocabulary, _TOKENS)


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text


@functools.cache
def _load(spec: str) -> Any:
    source, _, path = spec.rpartition(":")
    first, *rest = path.split(".")
    if source.endswith(".py"):
        sys.path.insert(0, str(Path(source).resolve().parent))  # as when it is run as a script
        return functools.reduce(getattr, rest, runpy.run_path(source)[first])
    return functools.reduce(getattr, [first, *rest], importlib.import_module(source))


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
