"""The meter of a watch in the background, which may look at no value on the training thread.

So it cannot measure again once it knows what the script did. It launches all that it may need, and sorts it out later.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch

from gradtap.comm.call import Call
from gradtap.errors import GradtapError
from gradtap.layout.pieces import Piece, Pieces
from gradtap.monitor.measurement import Reading
from gradtap.monitor.meter import Meter, ratio_of
from gradtap.monitor.stamps import Handling
from gradtap.ops.statistics import Norms, Stats, total_norm
from gradtap.sources.access import Access

UNREDUCED_BYTES = 64 << 20
"""The most that is copied, at a step, of what the ranks have yet to add up."""

# For so many steps after one whose clipping was no common factor, the clipped norm is measured too.
_WARY_STEPS = 1000


class DeferredMeter(Meter):
    _wary = _WARY_STEPS

    def prepare(self, call: Call, *, after_hooks: bool) -> Callable[[], Reading]:
        left, handed, early, tap = self._left, self._handed, self._early, self._view.tap
        added, replaced, uneven = self._handling if handed else Handling()
        is_edited = after_hooks and (tap.gradients.writes != self._writes or self._stamped() != self._handed_stamps)
        if not left or not handed or is_edited or added or replaced or self._is_outdated(early):
            early = None
        if (measurement := early) is None:
            (measurement := self._measurement(self._hold)).let_go()
        call.include(measurement.call)
        clipped = self._clipped_norms() if early and self._wary > 0 and self._handed_stamps != self._stamps else None
        is_coarse, scale = bool(left and left.is_coarse), tap.engine.loss_scale()
        flags = call.share([bool(early), not early, is_coarse, added, uneven, not clipped])
        dropped = call.share(measurement.dropped)

        def finish() -> Reading:
            any_early, any_late, coarse, added, uneven, lacks_clipped = flags.resolve()
            if any(a and b for a, b in zip(dropped.resolve(), measurement.access.unreduced, strict=True)):
                raise GradtapError("only some of the ranks have reduced the gradient.")
            changed = bool(call.ranks.max(torch.tensor([int(bool(left and handed and not left.equals(handed)))])))
            factor = self._factor(call.ranks, left, handed, coarse) if changed else 1.0
            if added or (uneven and (changed or float(scale) == 1)):  # A scaler, too, may write to only some.
                factor = math.nan
            self._wary = _WARY_STEPS if math.isnan(factor) else 0 if changed else self._wary - _WARY_STEPS // 100
            if any_early and any_late and factor != 1:
                raise GradtapError("some ranks measured before the script's clipping, and others after it.")
            reading = measurement.finish()
            if any_late:
                return _undone(reading, factor)
            if math.isnan(factor) and clipped and not lacks_clipped:
                factor = ratio_of(total_norm(clipped.finish(), 2), reading.norm)
            return reading._replace(clip=factor)

        return finish

    def _clipped_norms(self) -> Norms | None:
        """Its call is never agreed on, since only some of the ranks may want it."""
        call = self._new_call("watch")
        access = self._view.read(call)
        norms = None if any(access.unreduced) else Norms(call, access, 2)
        access.pieces = []
        return norms

    @staticmethod
    def _hold(access: Access) -> None:
        """What is unreduced is copied, to be added up later. If that is too much, it is taken as the step takes it."""
        waiting = [at for at, wait in enumerate(access.unreduced) if wait]
        is_small = sum(piece.values.nbytes for at in waiting for piece in access.pieces[at]) <= UNREDUCED_BYTES
        for at in waiting:
            some = access.pieces[at]
            access.pieces[at] = [p.with_values(p.values.clone()) for p in some] if is_small else _own(access, at, some)
        if not is_small:
            access.take_as_reduced()


def _own(access: Access, at: int, pieces: Pieces) -> Pieces:
    """Under a communication hook, or after averaging by hand, each rank's own values are the mean already."""
    if not pieces:
        return pieces
    home, (piece, *more) = access.entries[at].held.placement, pieces
    if more or not set(piece.placement.summed_over) <= set(home.replicated_over):
        raise GradtapError("too much of the gradient is unreduced at the step. Watch it without background=True.")
    return [Piece(piece.values, home, piece.scale / piece.placement.addends)]


def _undone(reading: Reading, factor: float) -> Reading:
    """From figures that were measured after the script's scaling to those before. Histograms cannot be shifted so."""
    if factor == 1:
        return reading
    if not 0 < factor < math.inf:
        return reading._replace(clip=math.nan)

    def table(names: Sequence[str]) -> Stats:
        scaled = ("norm", "mean", "std", "min", "max")
        return Stats(
            {
                name: dataclasses.replace(stat, **{key: getattr(stat, key) / factor for key in scaled})
                for name, stat in reading.table(names).items()
            }
        )

    experts = {name: [norm / factor for norm in norms] for name, norms in reading.experts.items()}
    return Reading(reading.entries, table, [], factor, experts)
