"""FSDP2 shows no gradient until a backward syncs it, so a loop that accumulates is attached some backwards late."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradtap.engines.pytorch.dtensor import is_dtensor
from gradtap.engines.pytorch.optimizers import has_gradient, parameters_of
from gradtap.session.session import Session
from gradtap.step.tap import Tap

_MOST_BACKWARDS = 4096


class UnsyncedLosses:
    """Those since the last step, while a sharded optimizer waits to be attached. They belong to its first loss."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._earlier: list[tuple[list[Any], list[Any]]] = []

    def backward_ended(self, losses: Sequence[torch.Tensor], weights: Sequence[Any]) -> None:
        waiting = self._waiting()
        if waiting and not any(map(has_gradient, waiting)) and len(self._earlier) < _MOST_BACKWARDS:
            self._earlier.append((list(map(_copy, losses)), list(map(_copy, weights))))

    def hand_to(self, tap: Tap | None) -> None:
        """Beside another model there is no telling whose they were, so that step has no loss."""
        if self._earlier and tap and (losses := tap.engine.backward.losses):
            is_alone = self._session.bound() == [tap] and not self._waiting()
            losses.has_failed |= not is_alone or len(self._earlier) == _MOST_BACKWARDS
            for roots, weights in self._earlier:
                losses.note(roots, weights)

    def clear(self) -> None:
        self._earlier.clear()

    def _waiting(self) -> list[Any]:
        unseen = (one for one in self._session.optimizers.values() if one not in self._session.seen)
        return [one for one in unseen if any(map(is_dtensor, parameters_of(one)))]


def _copy(value: Any) -> Any:
    """Only a scalar can be a loss."""
    return value.detach().clone() if isinstance(value, torch.Tensor) and value.numel() == 1 else None
