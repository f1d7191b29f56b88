"""How to train so that faults show.

Adam divides a wrong factor away, and so does clipping. So Adam runs without momentum and with an `eps` far above the
gradient, which makes its update proportional to the gradient. And the loss is multiplied so that the gradient's norm is
below the clipping threshold on odd steps, and above it on even ones.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Probe:
    clip: float

    def norm(self, number: int) -> float:
        is_reachable = 0 < self.clip <= 10  # larger norms would overflow in fp16
        return self.clip * (0.5 if number % 2 else 2.5) if is_reachable else 0.5

    @property
    def adam(self) -> dict[str, Any]:
        """An unclipped step moves the weights by a norm of 0.1: far above their rounding, and harmless."""
        return {"lr": 1e3, "betas": (0.0, 0.0), "eps": 1e4 * self.norm(1), "weight_decay": 0.0}

    def clipping(self, norm: float) -> float:
        return min(self.clip / (norm + 1e-6), 1.0) if self.clip else 1.0
