"""Following the gradient of a few next-token predictions back to the tokens that they have seen."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from gradtap.places import Place
from gradtap.trace.tokens import Prediction

LATER, DOCUMENT, SAMPLE = "later tokens", "the tokens of another packed document", "the tokens of other samples"

_FAINT = 1e-5
"""A mask leaves exact zeros, but a convolution by FFT leaves rounding. This is relative to the strongest position."""
_OF_THE_CONTEXT = 1e-2
"""Where attention has only begun to count, a leak is as faint as the earlier tokens are. This is relative to those."""


@dataclass
class Probe:
    prediction: Prediction
    row: int
    columns: torch.Tensor
    """Of the targets whose predictions are probed."""
    document: int
    """The position at which their document begins."""
    first_block: Place | None
    """None if nothing was seen to mix positions."""
    has_fft: bool
    at_embeddings: torch.Tensor | None = None
    """By row and position, the norm of their gradient."""
    leaks: list[tuple[str, float, Place]] = field(default_factory=list)
    """In the order of backward."""

    @property
    def target(self) -> int:
        """The position of the last of those targets."""
        return int(self.columns[-1]) + self.prediction.offset

    # Hooks, which are given a gradient and return what goes on

    def impulse(self, gradient: torch.Tensor) -> torch.Tensor:
        return self.prediction.impulse(gradient, self.row, self.columns)

    def passes_block(self, place: Place, gradient: torch.Tensor) -> torch.Tensor:
        """What has leaked is taken out, so that each block before it answers for itself."""
        prediction = self.prediction
        norms, last = prediction.by_position(gradient), int(self.columns[-1]) + prediction.slack
        self.leaks += [(what, size, place) for what, size in self.leaks_in(norms, last + 1).items()]
        is_allowed = torch.zeros_like(norms, dtype=torch.bool)
        is_allowed[self.row, self.document : last + 1] = True
        is_allowed = (is_allowed.T if prediction.is_time_first else is_allowed).reshape(*gradient.shape[:-1], 1)
        return torch.where(is_allowed.to(gradient.device), gradient, 0)

    def arrives(self, gradient: torch.Tensor) -> torch.Tensor:
        self.at_embeddings = self.prediction.by_position(gradient)
        return gradient

    # Reading norms by row and position

    def context(self, norms: torch.Tensor) -> torch.Tensor:
        """Those of the tokens before the first of the predictions."""
        return norms[self.row, self.document : int(self.columns[0])]

    def faint(self, norms: torch.Tensor) -> float:
        """The most that a position gets without having been seen."""
        context, rounding = self.context(norms), _FAINT * float(norms.max())
        return min(rounding, _OF_THE_CONTEXT * float(context.max())) if context.any() and not self.has_fft else rounding

    def leaks_in(self, norms: torch.Tensor, first_hidden: int) -> dict[str, float]:
        row, others = norms[self.row], torch.cat([norms[: self.row], norms[self.row + 1 :]])
        parts = {LATER: row[first_hidden:], DOCUMENT: row[: self.document], SAMPLE: others}
        seen = {what: part for what, part in parts.items() if (part > self.faint(norms)).any()}
        return {what: float(part.max() / norms.max()) for what, part in seen.items()}
