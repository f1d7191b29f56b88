"""FSDP2 shows no gradient until a backward syncs it, so a loop that accumulates is attached some backwards late."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gradtap.engines.pytorch.dtensor import is_dtensor
from gradtap.engines.pytorch.optimizers import has_gradient, parameters_of
from gradtap.session.session import Session
from gradtap.step.tap import Tap
from gradtap.trace.events import Graph

_MOST_BACKWARDS = 4096
"""That an optimizer is waited for. One that has no gradient by then may never get any."""


class _Backward(NamedTuple):
    losses: list[Any]
    weights: list[Any]
    reached: list[dict[str, Any]]
    """The parameters, by their dicts of attributes. Those keep no memory alive, and no other tensor inherits them."""


class UnsyncedLosses:
    """Those since the last step, while a sharded optimizer waits to be attached. They belong to its first loss."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._earlier: list[_Backward] = []
        self._waited: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def backward_ended(self, losses: Sequence[torch.Tensor], weights: Sequence[Any]) -> None:
        if waiting := list(filter(self._is_waiting, self._session.optimizers.values())):
            self._waited.update({one: self._waited.get(one, 0) + 1 for one in waiting})
            reached = [vars(node.variable) for node in Graph(losses, False).nodes if hasattr(node, "variable")]
            self._earlier.append(_Backward(list(map(_copy, losses)), list(map(_copy, weights)), reached))

    def hand_to(self, tap: Tap | None) -> None:
        if self._earlier and tap and (losses := tap.engine.backward.losses):
            own = {id(vars(tensor)) for slot in tap.engine.slots for tensor in slot.receivers()}
            for backward in self._earlier:
                if not own.isdisjoint(map(id, backward.reached)):
                    losses.note(backward.losses, backward.weights)

    def clear(self) -> None:
        self._earlier.clear()

    def _is_waiting(self, optimizer: Any) -> bool:
        if optimizer in self._session.seen or self._waited.get(optimizer, 0) >= _MOST_BACKWARDS:
            return False
        is_sharded = any(is_dtensor(one) and one.requires_grad for one in parameters_of(optimizer))
        return is_sharded and not has_gradient(optimizer)


def _copy(value: Any) -> Any:
    """Only a scalar can be a loss."""
    return value.detach().clone() if isinstance(value, torch.Tensor) and value.numel() == 1 else None
