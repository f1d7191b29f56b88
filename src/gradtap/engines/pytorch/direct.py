"""Optimizers that step on a scaled gradient with neither the scaler's `step` nor its `unscale_`."""

from __future__ import annotations

from collections.abc import Sequence

from torch.optim import Optimizer

from gradtap.engines.pytorch.marks import GradientMark
from gradtap.engines.pytorch.optimizers import parameters_of


class DirectSteps:
    """Where the scaler serves other optimizers, a write to the gradient of such a one is its unscaling by hand."""

    def __init__(self) -> None:
        self.leaves: set[Optimizer] = set()
        """Those that have stepped on the latest gradient."""
        self._earlier: set[Optimizer] = set()
        self._marks: dict[Optimizer, GradientMark] = {}
        self._written: set[Optimizer] = set()

    def backward_begins(self, *, first: bool) -> None:
        self._marks, self._written = {}, set()
        if first:
            self._earlier, self.leaves = self.leaves, set()

    def mark(self, leaves: Sequence[Optimizer]) -> None:
        """After a backward, or an edit of gradtap's. One gradient stands for all of its optimizer."""
        firsts = {leaf: next((p for p in parameters_of(leaf) if p.grad is not None), None) for leaf in leaves}
        self._marks = {leaf: GradientMark(first) for leaf, first in firsts.items() if first is not None}

    def unscaled_by_hand(self) -> set[Optimizer]:
        marked = (self.leaves | self._earlier).intersection(self._marks)
        self._written |= {leaf for leaf in marked if self._marks[leaf].has_changed()}
        return self._written
