"""`backward`: a recomputation that gives other activations than the forward did."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from gradtap.catching import catching
from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.engines.backward import inside_backward
from gradtap.engines.leaves import current_node
from gradtap.findings.finding import Finding
from gradtap.places import Place
from gradtap.trace import randomness
from gradtap.trace.events import Graph, ModuleCall, distance, some_of, values_of

_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-2, 5e-2
_MOST_CALLS = 256

_Seen = tuple[torch.Size, torch.Tensor, Place]


class Recomputation(ModelCheck):
    priority, subject = 30, "recomputation"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._seen: defaultdict[tuple[nn.Module, str], list[_Seen]] = defaultdict(list)
        self._repeating: Any = None
        """The node whose recomputation has begun as a forward did. An adjoint method calls modules too."""
        self._random: list[str] = []
        self._difference: tuple[float, str, Place] | None = None
        self._has_passed = self._draws = False

    def module_begins(self, call: ModuleCall) -> None:
        self._look(call, "input", call.inputs)

    def module_ended(self, call: ModuleCall) -> None:
        self._look(call, "output", call.outputs)

    def _look(self, call: ModuleCall, side: str, tensors: list[torch.Tensor]) -> None:
        with catching(kind=RuntimeError):  # What is not recomputed may have a placeholder, which refuses any read.
            values = next((one for one in map(values_of, tensors) if one is not None), None)
            if values is not None and not self._difference:
                self._compare(call, side, values)

    def _compare(self, call: ModuleCall, side: str, values: torch.Tensor) -> None:
        seen = self._seen[call.module, side]
        if len(seen) >= _MOST_CALLS:
            return
        if not inside_backward():
            seen.append((values.shape, some_of(values), call.place))
        elif alike := [(old, place) for shape, old, place in seen if shape == values.shape]:
            sample = some_of(values)
            error, old, place = min(((distance(sample, old), old, place) for old, place in alike), key=lambda x: x[0])
            if error <= (_TOLERANCE if min(old.itemsize, values.itemsize) > 2 else _TOLERANCE_IN_16_BITS):
                self._repeating, self._has_passed = current_node(), True
            elif self._repeating is current_node():
                self._difference = error, side, place

    def backward_begins(self, graph: Graph) -> None:
        self._random = self._random if graph.is_nested else randomness.digests()

    def backward_ended(self) -> None:
        self._repeating = None
        self._draws |= randomness.digests() != self._random

    def judge(self, step: TracedStep) -> None:
        self._seen.clear()
        if self._difference:
            error, side, place = self._difference
            mend = "Look for state that changes in between, such as a cache, a counter or a generator of its own."
            message = (
                f"backward recomputes another {side} than forward had, by {error:.0%} of its norm, {place}. The "
                "gradient belongs to another network than the one that gave the loss. "
                + ("It draws new random numbers, so keep preserve_rng_state=True." if self._draws else mend)
            )
            self.verdict.find("recomputation", Finding("backward", message, **place.fields))
        elif self._has_passed:
            self.verdict.passes("recomputation repeats the forward")
