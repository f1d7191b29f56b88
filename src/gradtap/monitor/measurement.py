"""One pass over the gradient for a monitor, from its launch on this rank to the figures of all ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from gradtap.api.view import View
from gradtap.comm.call import Call
from gradtap.layout.catalog import Entry
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement
from gradtap.monitor.experts import fused_experts
from gradtap.ops.histograms import Histogram, Histograms
from gradtap.ops.slices import SliceNorms
from gradtap.ops.statistics import Moments, Stats
from gradtap.sources.access import Access

_COPIED_VALUES = 1 << 22
"""Up to this size, a gradient on the host is copied, if another thread will finish. A CPU cannot launch and go on."""


class Reading(NamedTuple):
    entries: Sequence[Entry]
    table: Callable[[Sequence[str]], Stats]
    histograms: list[Histogram]
    clip: float
    """The factor by which the script has scaled the gradient since, or NaN if the figures include what it did."""
    experts: Mapping[str, Sequence[float]]
    """For each tensor that holds several experts, the norm of each."""

    @property
    def norm(self) -> float:
        return self.table([""] * len(self.entries))[""].norm if self.entries else 0.0


class Measurement:
    """This rank's part of the figures. It is prepared in a call of its own, which another call then includes."""

    def __init__(self, view: View, call: Call, histograms: bool, adjust: Callable[[Access], None] | None) -> None:
        self.call, self._wants_histograms = call, histograms
        self.access = access = view.read(call)
        if adjust:
            adjust(access)
        self._copy = _Copy.of(access) if call.ranks is not view.tap.binding.ranks else None
        if self._copy is None:
            self._launch(call)
        stacks = fused_experts(access.entries, by_name=view.tap.engine.heterogeneous)
        self._stacks = view.read(call, stacks) if stacks else None
        if self._stacks and adjust:
            adjust(self._stacks)
        self._experts = SliceNorms(call, self._stacks) if self._stacks else None
        self.dropped: list[bool] = []
        """For each entry, whether `let_go` has let go of a piece of it."""

    def let_go(self) -> None:
        """Forget the pieces that have been measured. If the script drops this gradient, its memory must come free."""
        access, waiting = self.access, self.access.unreduced
        self.dropped = [bool(some) and not wait for some, wait in zip(access.pieces, waiting, strict=True)]
        access.pieces = [some if wait else () for some, wait in zip(access.pieces, waiting, strict=True)]
        if self._stacks:
            self._stacks.pieces = []

    def finish(self) -> Reading:
        if self._copy:
            self._copy.restore(self.access)
            self._launch(None)
        elif self.dropped:  # What is left has yet to be added up, which takes its scale as a number.
            left = self.access.pieces
            self.access.pieces = [[Piece(p.values, p.placement, float(p.scale)) for p in some] for some in left]
        table, experts = self._moments.finish(), {}
        if self._stacks and self._experts and not (self.dropped and any(self._stacks.unreduced)):
            norms = self._experts.finish().split(self._experts.counts)
            experts = {entry.name: some.tolist() for entry, some in zip(self._stacks.entries, norms, strict=True)}
        return Reading(self.access.entries, table, self._histograms.finish() if self._histograms else [], 1.0, experts)

    def _launch(self, call: Call | None) -> None:
        self._moments = Moments(call, self.access)
        self._histograms = Histograms(call, self.access) if self._wants_histograms else None


class _Copy(NamedTuple):
    """Tensors of one shape are stacked, which takes a fraction of the time of flattening each."""

    stacks: list[tuple[list[int], torch.Tensor, list[Placement], list[float]]]
    """Each with the positions of its entries, and their pieces' other fields."""

    @classmethod
    def of(cls, access: Access) -> _Copy | None:
        if access.ranks.device.type != "cpu" or any(access.unreduced):
            return None
        by_shape: defaultdict[torch.Size, list[int]] = defaultdict(list)
        for at, some in enumerate(access.pieces):
            if some:
                by_shape[some[0].values.shape].append(at)
        if sum(shape.numel() * len(positions) for shape, positions in by_shape.items()) > _COPIED_VALUES:
            return None
        stacks = []
        for positions in by_shape.values():
            pieces = [access.pieces[at][0] for at in positions]
            with torch.no_grad():
                stack = torch.stack([piece.values for piece in pieces])
            stacks.append((positions, stack, [piece.placement for piece in pieces], [piece.scale for piece in pieces]))
        return cls(stacks)

    def restore(self, access: Access) -> None:
        for positions, stack, placements, scales in self.stacks:
            for at, values, placement, scale in zip(positions, stack.unbind(), placements, scales, strict=True):
                access.pieces[at] = [Piece(values, placement, float(scale))]
