"""One pass over the gradient for a monitor, from its launch on this rank to the figures of all ranks."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from gradtap.api.view import View
from gradtap.comm.call import Call
from gradtap.errors import GradtapError
from gradtap.kernels import measure
from gradtap.kernels.scales import scales_on
from gradtap.layout.catalog import Entry
from gradtap.layout.pieces import Piece, Pieces, is_reduced
from gradtap.layout.placement import Placement
from gradtap.ops.histograms import Histograms
from gradtap.ops.slices import SliceNorms
from gradtap.ops.statistics import Moments, Stats
from gradtap.record.experts import fused_experts
from gradtap.record.step import Gradient, Needs
from gradtap.sources.access import Access

UNREDUCED_BYTES = 64 << 20
"""The most that is copied, at a step, of what the ranks have yet to add up."""

_COPIED_VALUES = 1 << 22
"""Up to this size, a gradient on the host is copied, if another thread will finish. A CPU cannot launch and go on."""


class Measurement:
    """This rank's part of the figures. It is prepared in a call of its own, which another call then includes."""

    def __init__(
        self, view: View, call: Call, needs: Needs, *, holds: bool = False, divisor: float | None = None
    ) -> None:
        """With `holds`, the gradient may change or go before `finish`. With a `divisor`, the figures are exact."""
        self.call, self.needs = call, needs
        self._access = access = _read(view, call, None, divisor)
        self.entries = access.entries
        self._extremes: torch.Tensor | None = None
        if any(access.unreduced) and divisor is None and not _can_be_held(access.pieces):
            self._take_own_values()
        if holds and any(access.unreduced):
            if not _can_be_held(access.pieces):
                raise GradtapError("too much of the gradient is unreduced. Watch it without background=True.")
            waiting = zip(access.pieces, access.unreduced, strict=True)
            access.pieces = [[p.with_values(p.values.clone()) for p in some] if w else some for some, w in waiting]
        self._compares = call.share([self._extremes is not None, self._extremes is None])
        self._copy = _Copy.of(access) if not call.ranks.is_engines else None
        if self._copy is None:  # Ranks that copy and ranks that do not must make their collectives in one order.
            self._launch(call if call.ranks.is_engines else None)
        stacks = fused_experts(access.entries, by_name=view.tap.engine.heterogeneous) if needs.experts else []
        self._stacks = _read(view, call, stacks, divisor) if stacks else None
        self._experts = SliceNorms(call, self._stacks) if self._stacks else None
        self._holds, own = holds, access.unreduced
        self._dropped = call.share(holds and bool(some) and not w for some, w in zip(access.pieces, own, strict=True))
        if holds:  # If the script drops this gradient, its memory must come free.
            access.pieces = [some if wait else () for some, wait in zip(access.pieces, own, strict=True)]
            if self._stacks:
                self._stacks.pieces = []

    def finish(self, call: Call) -> Gradient | None:
        """After the agreement on `call`. None, on all ranks, if the ranks have to measure again and add up."""
        access, (compares, does_not) = self._access, self._compares.resolve()
        is_unreduced = any(access.unreduced)
        if compares and (does_not or not self._are_equal_on_all_ranks(call)):
            return None
        if is_unreduced and any(a and b for a, b in zip(self._dropped.resolve(), access.unreduced, strict=True)):
            return None
        if self._copy:
            self._copy.restore(access)
            self._launch(None)
        elif is_unreduced:  # Adding up takes each scale as a number.
            access.pieces = [[Piece(p.values, p.placement, float(p.scale)) for p in some] for some in access.pieces]
        experts = {}
        if self._stacks and self._experts and not (self._holds and any(self._stacks.unreduced)):
            with call.communicating():
                norms = self._experts.finish().split(self._experts.counts)
            experts = {entry.name: some.tolist() for entry, some in zip(self._stacks.entries, norms, strict=True)}
        with call.communicating(is_unreduced):
            table, histograms = self._moments.finish(), self._histograms.finish() if self._histograms else []
        return Gradient(self.entries, table, histograms, experts)

    def _launch(self, call: Call | None) -> None:
        self._moments = Moments(call, self._access)
        self._histograms = Histograms(call, self._access) if self.needs.histograms else None

    def _take_own_values(self) -> None:
        """Under a communication hook, or after averaging by hand, each rank's own values are the mean already.

        Adding them up would cost as much as the training's own reduction, so the ranks first compare their norms.
        """
        access, device = self._access, self._access.ranks.device
        own = [_as_replica(entry, some) for entry, some in zip(access.entries, access.pieces, strict=True)]
        if all(map(is_reduced, own)):
            access.pieces = own
            access.take_as_reduced()
            values = [some[0].values if some else torch.empty(0, device=device) for some in own]
            scales = scales_on(device, [some[0].scale if some else 1.0 for some in own])
            squares = (measure.squares(values, device) / scales.square()).nan_to_num(math.inf)
            self._extremes = torch.stack([squares, -squares])

    def _are_equal_on_all_ranks(self, call: Call) -> bool:
        assert self._extremes is not None
        with call.communicating():
            highest, negated_lowest = call.ranks.max(self._extremes)
        return torch.allclose(highest, -negated_lowest, rtol=1e-6, atol=0)


def is_small(sizes: Iterable[int]) -> bool:
    return sum(sizes) <= UNREDUCED_BYTES


def _can_be_held(pieces: Sequence[Pieces]) -> bool:
    return is_small(piece.values.nbytes for some in pieces if not is_reduced(some) for piece in some)


def divided(gradient: Gradient, divisor: float) -> Gradient:
    """From figures that were measured after a scaling to those before it, less the histograms."""

    def table(names: Sequence[str]) -> Stats:
        keys, rows = ("norm", "mean", "std", "min", "max"), gradient.table(names).items()
        return Stats(
            {name: dataclasses.replace(row, **{key: getattr(row, key) / divisor for key in keys}) for name, row in rows}
        )

    experts = {name: [norm / divisor for norm in norms] for name, norms in gradient.experts.items()}
    return Gradient(gradient.entries, table, [], experts)


def _read(view: View, call: Call, entries: Sequence[Entry] | None, divisor: float | None) -> Access:
    access = view.read(call, view.entries if entries is None else entries)
    if divisor not in (None, 1):
        access.pieces = [[dataclasses.replace(p, scale=p.scale * divisor) for p in some] for some in access.pieces]
    return access


def _as_replica(entry: Entry, pieces: Pieces) -> Pieces:
    if len(pieces) != 1 or not set(pieces[0].placement.summed_over) <= set(entry.held.placement.replicated_over):
        return pieces
    (piece,) = pieces
    return (
        pieces
        if is_reduced(pieces)
        else [Piece(piece.values, entry.held.placement, piece.scale / piece.placement.addends)]
    )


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
