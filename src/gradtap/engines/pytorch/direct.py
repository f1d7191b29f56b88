"""Optimizers that step on a scaled gradient with neither the scaler's `step` nor its `unscale_`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from gradtap.engines.pytorch.marks import Marks
from gradtap.engines.pytorch.optimizers import parameters_of


class DirectSteps:
    """Where the scaler serves other optimizers, a write to the gradient of such a one is its unscaling by hand."""

    def __init__(self) -> None:
        self.leaves: set[Optimizer] = set()
        """Those that have stepped on the latest gradient."""
        self._earlier: set[Optimizer] = set()
        self._marks: dict[Optimizer, tuple[torch.Tensor, Marks]] = {}
        self._written: set[Optimizer] = set()

    def backward_begins(self, *, first: bool) -> None:
        self._marks, self._written = {}, set()
        if first:
            self._earlier, self.leaves = self.leaves, set()

    def mark(self, leaves: Sequence[Optimizer]) -> None:
        """After a backward, or an edit of gradtap's. One gradient stands for all of its optimizer."""
        firsts = {leaf: next((p for p in parameters_of(leaf) if p.grad is not None), None) for leaf in leaves}
        self._marks = {leaf: (first, Marks([first.grad])) for leaf, first in firsts.items() if first is not None}

    def unscaled_by_hand(self) -> set[Optimizer]:
        for leaf in (self.leaves | self._earlier).intersection(self._marks):
            parameter, marks = self._marks[leaf]
            if not marks.equals(Marks([parameter.grad])):
                self._written.add(leaf)
        return self._written
