"""What is kept of a call of a custom function or operator, until its backward."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from gradtap.places import definition_of
from gradtap.trace.events import Operation, distance, is_plain, some_of
from gradtap.trace.slopes import Replay, results_of


class CustomCall:
    """It is made before the call, whose forward may write to its arguments."""

    def __init__(self, operation: Operation) -> None:
        self.name, self.place, self.replay = operation.name, operation.place, Replay(operation)
        is_written_out = getattr(operation.function, "__name__", "") == self.name and operation.is_custom
        self.definition = definition_of(backward_of(operation)) if is_written_out else ""
        self.incoming: list[torch.Tensor | None] = []
        self.identical: dict[int, int] = {}
        """If each result is an argument: by the argument's position, the result's."""
        self.is_clamp = False
        self.is_differentiated = False
        """Whether its backward has run with `create_graph`."""
        tensors = {at: one for at, one in enumerate(operation.args) if isinstance(one, torch.Tensor)}
        self._positions = [
            at if one.requires_grad and not _adds_by_itself(one) else None for at, one in tensors.items()
        ]

    def note_result(self, result: Any) -> None:
        self.replay.note_result(outputs := results_of(result))
        floats = {at: one.detach() for at, one in enumerate(outputs) if is_plain(one) and one.is_floating_point()}
        given = {at: self.replay.args[at].detach() for at in self._positions if at is not None}
        sources = {at: next((key for key in given if _equal(given[key], one)), None) for at, one in floats.items()}
        if None not in sources.values():
            self.identical = {source: at for at, source in sources.items() if source is not None}
        self.is_clamp = len(floats) == 1 and any(_clamps(one, *floats.values()) for one in given.values())

    def keep_incoming(self, incoming: Sequence[torch.Tensor | None]) -> None:
        """A kernel may write its result over them."""
        self.incoming = [one.detach().clone() if one is not None and is_plain(one) else None for one in incoming]

    def gradients(self, results: Sequence[Any]) -> dict[int, torch.Tensor]:
        """By the argument's position. None is a stop-gradient, and if it leaves a parameter with nothing, a `cut`."""
        found = zip(self._positions, results, strict=False)
        return {at: one.detach() for at, one in found if at is not None and is_plain(one)}

    def changes_gradient(self, gradients: dict[int, torch.Tensor]) -> bool:
        """For the identity."""
        pairs = ((gradients.get(argument), self.incoming[result]) for argument, result in self.identical.items())
        return any(a is not None and b is not None and distance(some_of(a), some_of(b)) > 1e-2 for a, b in pairs)


def backward_of(operation: Operation) -> Any:
    return inspect.unwrap(operation.function.backward)  # type: ignore[attr-defined]


def _equal(given: torch.Tensor, output: torch.Tensor) -> bool:
    return given.shape == output.shape and torch.equal(given.to(output), output)


def _clamps(given: torch.Tensor, output: torch.Tensor) -> bool:
    """At zero it is a ReLU, whose backward is never meant to pass everything."""
    if given.shape != output.shape or not (is_kept := output == given).any():
        return False
    limits = output[~is_kept].unique()
    return len(limits) <= 2 and bool(limits.any())


def _adds_by_itself(tensor: torch.Tensor) -> bool:
    """A layer may add a weight's gradient to the engine's buffer, and hand autograd a dummy or the sum."""
    has_sum = tensor.is_leaf and tensor.grad is not None and is_plain(tensor.grad) and bool(tensor.grad.any())
    return hasattr(tensor, "main_grad") or has_sum
