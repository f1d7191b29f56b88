"""A note, under `--from`: the samples with the largest gradient, in the weights of products and embeddings."""

from __future__ import annotations

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.findings.finding import Finding
from gradtap.step.tap import Tap
from gradtap.trace.events import Operation, is_plain

_LISTED = 5

# By operation: the positions of its input and of its weight, in which it is linear.
_LINEAR = {"addmm": (1, 2)} | dict.fromkeys(("linear", "embedding", "matmul", "conv1d", "conv2d", "conv3d"), (0, 1))


class Samples(ModelCheck):
    priority, subject = 40, "each sample's gradient"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._is_on = trace.looks_closer
        self._squares: defaultdict[int, torch.Tensor | float] = defaultdict(float)
        """By micro-batch, for each sample."""
        self._scale = 1.0

    def after(self, operation: Operation) -> None:
        at, weight_at = _LINEAR.get(operation.name, (0, len(operation.args)))
        if not self._is_on or weight_at >= len(operation.args) or not operation.result.requires_grad:
            return
        given, weight = operation.args[at], operation.args[weight_at]
        if not (is_plain(given) and is_plain(weight) and weight.requires_grad):
            return
        if (dim := self.tracer.sample_dim(given.shape)) is not None and self.tracer.names.slot_of(weight):
            # The engine may have freed the weight and the bias by then, and their values do not matter.
            shapes = {place: one.shape for place, one in enumerate(operation.args) if is_plain(one) and place != at}
            args = [None if isinstance(one, torch.Tensor) else one for one in operation.args]
            kwargs = {key: value for key, value in operation.kwargs.items() if key not in ("bias", "sparse")}
            layer = _Layer(functools.partial(operation.function, **kwargs), args, shapes, at, weight_at)
            parts = given.detach().chunk(self.tracer.batch_size, dim)
            operation.result.register_hook(functools.partial(self._add, layer, list(parts), dim))

    def _add(self, layer: _Layer, parts: list[torch.Tensor], dim: int, gradient: torch.Tensor) -> None:
        with self.tracer.excusing(self):
            if parts and gradient is not None:
                pairs = zip(parts, gradient.chunk(len(parts), dim), strict=True)
                self._squares[self.tracer.micro_batch] += torch.stack([layer.square(*pair) for pair in pairs]).cpu()
            parts.clear()

    def step_begins(self, tap: Tap) -> None:
        self._scale = float(tap.engine.loss_scale())

    def share(self) -> list[tuple[int, list[float]]]:
        """A sample that has overflowed counts as the largest."""
        first, norms = self.tracer.discarded, {at: torch.as_tensor(one).sqrt() for at, one in self._squares.items()}
        kept = ((at - first, some.nan_to_num(math.inf, math.inf)) for at, some in norms.items() if at >= first)
        return [(at, (some / self._scale).tolist()) for at, some in kept]

    def judge(self, step: TracedStep) -> None:
        was_on, self._is_on, self._squares = self._is_on, False, defaultdict(float)
        if not was_on or step.audited is None or not (step.audited.is_finite or self._scale > 1):
            return
        if self.tracer.is_time_first:
            self.left_out[self.subject] = "the model is given its time first, and its samples cannot be told apart"
            return
        rows = [
            (norm, rank, micro_batch, sample)
            for rank, shared in enumerate(step.shared)
            for micro_batch, norms in shared or ()
            for sample, norm in enumerate(norms)
        ]
        if not rows:
            self.left_out[self.subject] = (
                "no linear layer, convolution or embedding was given the samples along one axis"
            )
            return
        largest, usual = sorted(rows, reverse=True)[:_LISTED], statistics.median(row[0] for row in rows)
        each = "; ".join(f"rank {rank}, micro-batch {at}, sample {n}: {norm:.3g}" for norm, rank, at, n in largest)
        message = f"of {len(rows)} samples with a median of {usual:.3g}, these bring the largest gradient: {each}."
        _, rank, micro_batch, sample = largest[0]
        self.verdict.note("samples", Finding("samples", message, rank=rank, micro_batch=micro_batch, sample=sample))


class _Layer(NamedTuple):
    function: Callable[..., torch.Tensor]
    args: list[Any]
    shapes: dict[int, torch.Size]
    input_at: int
    weight_at: int

    @torch.enable_grad()
    def square(self, given: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """The squared norm of what one sample adds to the weight's gradient."""
        args = list(self.args)
        for at, shape in self.shapes.items():
            args[at] = torch.zeros(shape, device=gradient.device, requires_grad=at == self.weight_at)
        args[self.input_at] = given.float() if given.is_floating_point() else given
        (found,) = torch.autograd.grad(self.function(*args), args[self.weight_at], gradient.float())
        return torch.sum(found.to_dense().square(), dtype=torch.float64)
