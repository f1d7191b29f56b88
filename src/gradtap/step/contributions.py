"""What autograd has handed over on this rank, by parameter and micro-batch. Recording it never communicates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from gradtap import waiting
from gradtap.catching import catching, reason_of
from gradtap.engines.base import Engine
from gradtap.engines.inplace import Kind, Offered
from gradtap.kernels import measure
from gradtap.kernels.sketch import begin_sketch
from gradtap.layout.catalog import Slot
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement

COUNTERS, SEED = 64, 0
"""The size and the seed of the audit's sketches."""

PARTS_BYTES = 64 << 20
"""The most that a step's copies of partial gradients may take."""

_UNFINISHED = 64
"""So many sketches are finished together. Until then each holds a hundredth of its gradient."""


@dataclass(slots=True)
class Offer:
    """The figures of one gradient from autograd. They still hold the loss scale."""

    placement: Placement
    how: Offered
    squares: torch.Tensor | None = None
    sketch: torch.Tensor | Callable[[], torch.Tensor] | None = None
    """Or what will finish it."""
    part: torch.Tensor | None = None
    """A copy, where other model-parallel ranks compute the rest of it. The norm of a sum takes the values."""
    micro_batch: int = 0
    loss_scale: float = 1.0
    """It may be an `UnreadScale`."""

    def finished_sketch(self) -> torch.Tensor | None:
        if callable(self.sketch):
            self.sketch = self.sketch()
        return self.sketch


class ContributionLog:
    """Holds the offers of one gradient, until the first offer of the next."""

    def __init__(self, engine: Engine[Slot], backwards: Callable[[], int], name_of: Callable[[Slot], str]) -> None:
        self._engine, self._backwards, self._name_of = engine, backwards, name_of
        self._norms = self._sketches = False
        self._window = -1
        self._pending: dict[Slot, Offer | str] = {}
        self._unfinished: list[Offer] = []
        self._open()

    def _open(self) -> None:
        self.offers: dict[Slot, list[Offer]] = {}
        self.unseen: dict[Slot, str] = {}
        """The slots of which some contribution could not be measured, with the reason and the mend."""
        self.inexact: dict[Slot, str] = {}
        """Those whose sum is known, but not the norm of each micro-batch."""
        self._counts: Counter[Slot] = Counter()
        self._scales: dict[int, float] = {}
        self._first_backward, self._room = self._backwards(), PARTS_BYTES
        self.has_norms, self.has_sketches = self._norms, self._sketches
        """Whether they have been recorded from this gradient's first backward on."""

    def record(self, *, norms: bool, sketches: bool) -> None:
        """Choose what is recorded from the next gradient on, or from this one if no backward has reached it yet."""
        self._norms, self._sketches = norms, sketches
        backward = self._engine.backward
        if backward.arrivals or backward.withheld:
            if self._window != backward.window:  # This gradient began unrecorded.
                self.missed_beginning()
            self.has_norms &= norms
            self.has_sketches &= sketches
        backward.record_with(self if norms or sketches else None)

    def missed_beginning(self) -> None:
        """Some backward of the present gradient went by unrecorded."""
        self._window = self._engine.backward.window
        self._open()
        self.has_norms = self.has_sketches = False

    def is_of(self, window: int) -> bool:
        return self._window == window

    @property
    def micro_batches(self) -> int:
        return 1 + max((offer.micro_batch for some in self.offers.values() for offer in some), default=-1)

    # What autograd's hooks call

    def offered(self, slot: Slot, gradient: torch.Tensor | None, doubt: str, how: Offered) -> None:
        """The gradient counts only once it has arrived, since `torch.autograd.grad` leaves none behind."""
        self._pending.pop(slot, None)
        if how.kind is Kind.CHANGED_SUM:
            doubt = "its layer adds to .grad in place, and something else has written to that since the last backward"
        if doubt:
            self._pending[slot] = doubt
        elif gradient is not None:
            with catching(lambda error: self._pending.update({slot: reason_of(error)})):
                gradient = gradient.detach() if gradient.requires_grad else gradient
                self._pending[slot] = self._measured(slot, self._engine.contribution(slot, gradient), how)

    def arrived(self, slot: Slot) -> None:
        self._enter_window()
        if (offer := self._pending.pop(slot, None)) is None:
            return
        if isinstance(offer, str):
            self.unseen[slot] = offer
            return
        if self._engine.backward.ends_with_autograd:
            offer.micro_batch = self._backwards() - self._first_backward
        else:
            offer.micro_batch = self._counts[slot]
            runs, stated = self._backwards() - self._first_backward + 1, self._engine.backward.fixed_count
            if stated and offer.micro_batch >= runs * stated:
                self.inexact[slot] = "several backwards reach it in one micro-batch, as under a chunked loss"
        self._counts[slot] += 1
        self._file(slot, offer)

    def delivered(self, slot: Slot, gradient: torch.Tensor) -> None:
        """A late gradient belongs to the last backward, unless several have gone by without one."""
        self._enter_window()
        if not (self.has_norms or self.has_sketches):
            return
        offer = self._measured(slot, self._engine.contribution(slot, gradient), Offered())
        offer.micro_batch = max(self._backwards() - self._first_backward - 1, 0)
        if self._counts[slot] != offer.micro_batch or not self._engine.backward.ends_with_autograd:
            self.inexact[slot] = "its late gradient was not delivered once after each backward"
        self._counts[slot] += 1
        self._file(slot, offer)

    def _enter_window(self) -> None:
        if self._window != self._engine.backward.window:
            self._window = self._engine.backward.window
            self._open()

    def _file(self, slot: Slot, offer: Offer) -> None:
        if offer.micro_batch not in self._scales:
            with waiting.forbidden():
                self._scales[offer.micro_batch] = self._engine.loss_scale()
        offer.loss_scale = self._scales[offer.micro_batch]
        earlier = self.offers.setdefault(slot, [])
        if earlier and earlier[-1].micro_batch == offer.micro_batch:
            self.inexact[slot] = "autograd hands it over in several parts, as across reentrant checkpoints"
        if offer.how.kind is Kind.SUM:
            self.inexact[slot] = "its layer adds it to .grad in place, so autograd shows only the sum"
            _subtract_earlier(offer, earlier)
        if self.has_norms and offer.placement.addends > 1:
            self._room -= 0 if offer.part is None else offer.part.nbytes
            if offer.part is None or self._room < 0:
                offer.part = None
                self.inexact[slot] = "several ranks each compute a part of it, and it is too large to keep those parts"
        earlier.append(offer)

    def _measured(self, slot: Slot, piece: Piece, how: Offered) -> Offer:
        offer, device = Offer(piece.placement, how), self._engine.device
        if self._norms and piece.placement.addends == 1:
            with waiting.forbidden():
                offer.squares = measure.squares([piece.values], device)[0].div_(piece.scale**2)
        elif self._norms and 4 * piece.values.numel() <= PARTS_BYTES:
            offer.part = piece.unscaled(torch.promote_types(piece.values.dtype, torch.float32))
        if self._sketches:
            offer.sketch = begin_sketch(self._name_of(slot), piece, COUNTERS, SEED)
            self._finish_in_turn(offer)
        return offer

    def _finish_in_turn(self, offer: Offer) -> None:
        self._unfinished.append(offer)
        if len(self._unfinished) >= _UNFINISHED:
            waiting_offers, self._unfinished = self._unfinished, []
            for one in waiting_offers:
                one.finished_sketch()


def _subtract_earlier(offer: Offer, earlier: Sequence[Offer]) -> None:
    """A sketch is linear, so that of one backward is the sum's, less those of the others that went into the buffer."""
    for other in (other for other in reversed(earlier) if other.how.leaf == offer.how.leaf):
        if (whole := offer.finished_sketch()) is not None and (part := other.finished_sketch()) is not None:
            offer.sketch = whole - part
        if other.how.kind is Kind.FIRST:
            break
