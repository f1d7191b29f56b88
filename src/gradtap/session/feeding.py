"""Noting the data that each micro-batch computes with, and giving a later one that data in place of its own.

Data is what the outermost modules are given, and what meets their results outside any module, as labels do. So is
the noise that a forward draws.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradtap.engines.backward import inside_backward
from gradtap.internals import map_only
from gradtap.layout.batches import tensors_in
from gradtap.places import is_engine_calling
from gradtap.trace import randomness
from gradtap.trace.events import ModuleCall, Observer, Operation, is_plain
from gradtap.trace.tracer import Tracer
from gradtap.verify import samples

MOST_BYTES = 1 << 28
"""Of one rank's step."""

_DRAWS = re.compile("rand|normal|uniform|bernoulli|multinomial|gumbel|exponential|poisson|gamma|dirichlet|rrelu")

Data = dict[str, torch.Tensor]
"""One micro-batch's, by where each tensor is used."""


class Feeder(Observer):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.micro_batches: list[Data] = []
        """Since the last `take`, as they were used."""
        self.replace: Callable[[int, str, torch.Tensor], torch.Tensor] | None = None
        """Is given the number of the micro-batch, the place and the script's own tensor."""
        self.has_counts = False
        """Whether the loss may be divided by something that the script has counted in its own batch."""
        self.misses_labels = False
        """Whether a loss was computed where it could not be seen."""
        self.weights_at = ""
        """Where the loss is first scaled by a fed tensor that is no mask. It may be normalised over the batch."""
        self.uses_outputs = False
        """Whether the script goes on to compute with more of a model's result than its loss."""
        self._draws, self._draws_at = samples.nothing(), ""
        self._random: list[str] = []
        self._data: Data = {}
        self._uses: Counter[str] = Counter()
        self._nbytes, self._has_loss = 0, False

    def take(self) -> list[Data]:
        taken, self.micro_batches, self._nbytes = self.micro_batches, [], 0
        return taken

    def take_draws(self) -> tuple[torch.Tensor, str]:
        """The digest of the random numbers that the forwards have used, and where they first drew any."""
        taken, self._draws, self._draws_at = (self._draws, self._draws_at), samples.nothing(), ""
        return taken

    def call(self, run: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Around an outermost call. It needs no tracer, and so serves a compiled model too."""
        args, kwargs = self._through("the model", (args, dict(sorted(kwargs.items()))))
        before = randomness.digests()
        result = run(module, args, kwargs)
        if not self._tracer.is_in_forward and randomness.has_drawn_since(before):
            self._note_draw(None, "in the model")
        self._has_loss |= any(one.requires_grad and not one.dim() for one in tensors_in([result]))
        return result

    def module_begins(self, call: ModuleCall) -> None:
        if inside_backward() and self._draws_at and self.replace:  # A recomputation draws its own again.
            self._note_draw(None, self._draws_at)

    def after(self, operation: Operation) -> None:
        if operation.is_custom or not _DRAWS.search(operation.name) or randomness.digests() == self._random:
            return
        result = operation.result
        is_data = is_plain(result) and not result.requires_grad and operation.name != "randperm"
        is_by_sample = is_data and self._tracer.running and self._tracer.sample_dim(result.shape) is not None
        if is_by_sample and (used := self._through("a draw", result)).shape == result.shape:
            result.copy_(used)
        self._note_draw(result if is_data else None, f"by {operation.name} {operation.place}")

    def _note_draw(self, values: torch.Tensor | None, where: str) -> None:
        """Where the numbers cannot be seen, the generators' states stand for them."""
        if values is None:
            values = torch.tensor([int(digest, 16) >> 1 for digest in randomness.digests()], device="cpu")
        digest = samples.digest((values.reshape(-1),), {})
        self._draws, self._draws_at = self._draws + (0 if digest is None else digest), self._draws_at or where

    def before(self, operation: Operation) -> None:
        if _DRAWS.search(operation.name):
            self._random = randomness.digests()
        if self._tracer.running or self._tracer.functions.running or operation.is_custom:
            return
        needs = [one.requires_grad for one in operation.inputs]
        if any(needs) and not is_engine_calling():
            self.uses_outputs |= any(one.dim() > 1 and one.grad_fn for one in operation.inputs)
            if not all(needs):
                own = tensors_in([operation.args])
                operation.args, operation.kwargs = self._through(operation.name, (operation.args, operation.kwargs))
                if operation.name in ("mul", "div") and any(map(_are_other_weights, tensors_in([operation.args]), own)):
                    self.weights_at = self.weights_at or str(operation.place)

    def backward_ended(self) -> None:
        self.misses_labels |= not (self._tracer.has_seen_forward or self._has_loss)
        self.micro_batches.append(self._data)
        self._data, self._uses, self._has_loss = {}, Counter(), False

    def failed(self, error: Exception) -> None:
        self.misses_labels = True

    def _through(self, user: str, arguments: Any) -> Any:
        changed: list[torch.Tensor] = []

        def through(tensor: torch.Tensor) -> torch.Tensor:
            if not is_plain(tensor) or tensor.requires_grad:
                return tensor
            place, self._uses[user] = f"{user} {self._uses[user]}", self._uses[user] + 1
            used = self.replace(len(self.micro_batches), place, tensor) if self.replace else tensor
            self.has_counts |= not used.dim() or (used.dtype is torch.int64 and bool((used < 0).any()))
            self._nbytes += used.numel() * used.itemsize
            if self._nbytes <= MOST_BYTES:
                self._data[place] = used.to("cpu", copy=True)
            changed.extend([used] * (used is not tensor))
            return used

        replaced = map_only(torch.Tensor, through, arguments)
        return replaced if changed else arguments


def _are_other_weights(used: torch.Tensor, own: torch.Tensor) -> bool:
    return used is not own and not torch.equal(used, own) and bool(((used != 0) & (used != 1)).any())


def again(micro_batches: Sequence[Data], *, any_shape: bool) -> Callable[[int, str, torch.Tensor], torch.Tensor]:
    """For this rank's own micro-batches of an earlier step. Another shape may not fit what the script has kept."""
    is_given_up = False

    def replace(number: int, place: str, own: torch.Tensor) -> torch.Tensor:
        nonlocal is_given_up
        earlier = micro_batches[number].get(place) if number < len(micro_batches) else None
        is_given_up |= earlier is not None and earlier.shape != own.shape and not any_shape
        return own if earlier is None or is_given_up else earlier.to(own.device, copy=True)

    return replace


def path_of(folder: Path, step: int, data_rank: object) -> Path:
    return folder / f"batches-{step}-{data_rank}.pt"


def by_rank(folder: Path, pattern: str) -> list[Path]:
    """The files whose names have a rank's number in place of the `*`."""
    return sorted(folder.glob(pattern), key=lambda path: (len(path.name), path.name))


class Pool:
    """All samples of another command's step, to be dealt out in this one's micro-batches. Each rank takes a share."""

    def __init__(self, folder: Path, step: int, share: Callable[[], tuple[int, int]]) -> None:
        paths = by_rank(folder, path_of(folder, step, "*").name)
        self._parts: defaultdict[str, list[torch.Tensor]] = defaultdict(list)
        for data in (data for path in paths for data in torch.load(path, weights_only=True)):
            for place, tensor in data.items():
                self._parts[place].append(tensor)
        self._share, self._dealt, self._asked = share, Counter[str](), set[str]()
        self.is_unsure = False
        """Whether some tensor was used in another place than in the other command."""

    def _guess(self, own: torch.Tensor) -> list[torch.Tensor]:
        """A wrapper may be given the labels that otherwise go straight to the loss."""
        self.is_unsure, others = True, (parts for place, parts in self._parts.items() if place not in self._asked)
        alike = [parts for parts in others if (parts[0].dtype, parts[0].shape[1:]) == (own.dtype, own.shape[1:])]
        return alike[0] if len(alike) == 1 else []

    def __call__(self, _: int, place: str, own: torch.Tensor) -> torch.Tensor:
        if not own.dim():
            return own
        parts = self._parts.get(place) or self._guess(own)
        self._asked.add(place)
        if not parts or any(part.dim() != own.dim() for part in parts):
            return own
        if all(part.shape == own.shape and torch.equal(part, parts[0]) for part in parts) and len(parts) > 1:
            return own  # A mask or the weights of classes, and no samples.
        widths = {part.shape[1:2] for part in parts}
        is_time_first = len(widths) == 1 and len(own) == len(parts[0]) and own.shape[1:2] not in widths
        samples = [sample for part in parts for sample in part.unbind(int(is_time_first))]
        rank, size = self._share()
        start, count = len(samples) // size * rank + self._dealt[place], own.shape[is_time_first]
        chosen = samples[start : start + count]
        if len(chosen) < count or len({sample.shape for sample in chosen}) > 1:
            return own
        self._dealt[place] += count
        return torch.stack(chosen, int(is_time_first)).to(own.device, own.dtype)
