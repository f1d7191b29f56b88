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
    fixed_scale: float = 0.0

    def norm(self, number: int) -> float:
        return self.clip * (0.5 if number % 2 else 2.5) if self._is_reachable else 0.5

    @property
    def _is_reachable(self) -> bool:
        """Whether norms about the threshold fit fp16. A static scale that fails at a norm of 1 is itself at fault."""
        if self.fixed_scale and not 2**-4 <= self.clip * self.fixed_scale <= max(2**16, self.fixed_scale):
            return False
        return 0 < self.clip <= 10

    @property
    def adam(self) -> dict[str, Any]:
        """An odd step moves the weights by a norm of 0.1: far above their rounding, and harmless."""
        norm = self.norm(1) * self.clipping(self.norm(1))
        return {"lr": 1e3, "betas": (0.0, 0.0), "eps": 1e4 * norm, "weight_decay": 0.0}

    def clipping(self, norm: float) -> float:
        return min(self.clip / (norm + 1e-6), 1.0) if self.clip else 1.0
