"""What one rank sees of an audited step. Nothing here communicates, raises into the training, or writes to it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradtap.api.view import View
from gradtap.catching import catching, reason_of
from gradtap.engines.base import Engine
from gradtap.engines.events import Phase
from gradtap.engines.groups import settings_by_group
from gradtap.engines.pytorch.marks import Marks
from gradtap.errors import GradtapError, PhaseError, UnsupportedError
from gradtap.kernels import measure
from gradtap.kernels.blocks import numbers_on
from gradtap.kernels.sketch import Term, sketches
from gradtap.layout.catalog import Entry
from gradtap.layout.pieces import Piece, Pieces, is_reduced
from gradtap.layout.placement import Placement
from gradtap.record.inputs import InputGradients
from gradtap.record.recorder import Recorder
from gradtap.record.sample import Sample, sampled
from gradtap.record.terms import Terms, recorded_terms
from gradtap.sources.base import Source
from gradtap.step.contributions import COUNTERS, SEED
from gradtap.step.tap import Tap

_UNDIVIDED = 0.75
"""More than a division by the least loss scale leaves."""


@dataclass
class Look:
    """A source at one moment. Summed over the ranks, `rows` has the sketch of each entry."""

    rows: torch.Tensor
    placements: list[Placement | None]
    """For each entry, which replica this rank's values are. None where they are not meant to equal any others."""
    dtypes: list[torch.dtype | None]
    scales: dict[int, float]
    """By position, of the entries that have a piece here."""
    writes: int
    """How many edits gradtap had made by then."""

    def raw_norm(self, positions: Sequence[int]) -> float:
        """Of some rows, with the loss scale that their buffers hold."""
        norms = self.rows.norm(dim=1).tolist()
        return math.hypot(*(norms[at] * self.scales.get(at, 0.0) for at in positions))


def look(tap: Tap, source: Source, entries: Sequence[Entry], size: int = COUNTERS) -> Look:
    found, is_unreduced = source.pieces(entries), source is tap.gradients and bool(tap.engine.unreduced())
    terms = [
        Term(at, entry.name, Piece(piece.values, piece.placement, piece.scale * piece.placement.replicas))
        for at, (entry, pieces) in enumerate(zip(entries, found, strict=True))
        for piece in pieces
    ]
    return Look(
        sketches(terms, len(entries), size, SEED, tap.binding.ranks.device),
        [_as_replica(entry, pieces, is_unreduced) for entry, pieces in zip(entries, found, strict=True)],
        [pieces[0].values.dtype if pieces else None for pieces in found],
        _scales(found),
        tap.gradients.writes,
    )


def _scales(found: Sequence[Pieces]) -> dict[int, float]:
    return {at: some[0].scale / some[0].placement.addends for at, some in enumerate(found) if some}


def _as_replica(entry: Entry, pieces: Pieces, is_unreduced: bool) -> Placement | None:
    """Where the step will not add up the ranks' addends, each of them stands in the place of a replica."""
    if len(pieces) != 1:
        return None
    if is_reduced(pieces):
        return pieces[0].placement
    home = entry.held.placement
    return home if is_unreduced and set(pieces[0].placement.summed_over) <= set(home.replicated_over) else None


@dataclass
class Evidence:
    """One step on one rank."""

    entries: Sequence[Entry] = ()
    windows: list[int] = field(default_factory=list)
    """For each backward, which gradient it went into. There is a new one whenever the script clears the last."""
    settled: Look | None = None
    clipped: Look | None = None
    """What a call to clip got, if the script had written to the gradient by then."""
    scaled: Look | None = None
    """What the first call to clip got that came while some of the gradient held the loss scale."""
    announced: Look | None = None
    released: Look | None = None
    weights: Look | None = None
    terms: Terms | None = None
    squares: torch.Tensor | None = None
    """This rank's share of each entry's squared norm, as the step takes it. NaN where that takes communication."""
    rates: list[float] = field(default_factory=list)
    loss_scale: float = 1.0
    is_left_scaled: bool = False
    """Whether an optimizer took the gradient as it was, and the script had not taken the loss scale out by hand."""
    is_edited: bool = False
    """Whether gradtap has edited the gradient between micro-batches."""
    is_probing: bool = False
    """Whether weights moved or another optimizer stepped between the backwards, as in SAM or a GAN."""
    is_reachable: bool = False
    """Whether the script can clear the gradient behind the engine's back."""
    is_skipped: bool = False
    reached_inputs: list[bool] = field(default_factory=list)
    """For each backward, whether it left a gradient in a tensor that is no parameter. Only a suspicion has it seen."""
    unreduced: str = ""
    may_reduce_in_step: bool = False
    method: str = ""
    unconsumed: str = ""
    obstacle: str = ""
    """Why the step could not be looked at."""
    is_refused: bool = False
    """Whether that is something about the model or the engine, which will be there at the next step too."""

    @property
    def kept_backwards(self) -> int:
        """How many backwards, counted from the last, made the gradient."""
        return self.windows.count(self.windows[-1]) if self.windows else 0

    @property
    def is_clipped_scaled(self) -> bool:
        """Whether that call has left less than a tenth of this rank's part."""
        return bool(self.scaled and self.released and 10 * self.released.rows.norm() < self.scaled.rows.norm())

    @property
    def is_scaled(self) -> bool:
        """Whether all of the gradient still held the loss scale when the step was announced."""
        return bool(self.announced and min(self.announced.scales.values(), default=1.0) >= self.loss_scale > 1)

    @property
    def attacks_inputs(self) -> bool:
        """Whether a backward served an input, as did all later ones that were thrown away, and the last did not."""
        reached, kept = self.reached_inputs, self.kept_backwards
        return any(reached) and not reached[-1] and all(reached[reached.index(True) : len(reached) - kept])


class SketchCollector:
    """Its public methods are observers of the moments that they are named for."""

    def __init__(self, view: View) -> None:
        self._view, self._tap = view, view.tap
        self._others: Any = None
        self._weights: Sample | None = None
        self.begin()

    def begin(self, *, with_inputs: bool = False) -> None:
        self._stop_listening()
        self._inputs = InputGradients() if with_inputs else None
        self._settled: Marks | None = None
        self.evidence, self._weights = Evidence(), None
        self._edits = self._tap.gradients.edits

    def settled(self) -> None:
        tap, evidence = self._tap, self.evidence
        evidence.settled = evidence.clipped = evidence.scaled = self._settled = None
        with self._excused():
            evidence.entries = entries = self._view.entries
            if tap.lifecycle.backwards > len(evidence.windows):
                evidence.windows.append(tap.engine.backward.window)
                self._note_probing(entries)
                evidence.reached_inputs += [self._inputs.are_new()] if self._inputs else []
            evidence.is_edited = tap.gradients.edits > self._edits
            tap.engine.require_readable()
            evidence.settled = look(tap, tap.gradients, entries)
            self._settled = self._marks() if tap.binding.ranks.has_peers else None

    def clipping(self) -> None:
        tap, evidence, settled, self._settled = self._tap, self.evidence, self._settled, None
        with catching(), torch.no_grad():
            scale = tap.engine.loss_scale() if evidence.scaled is None else 1.0
            if scale > 1 and max(_scales(tap.gradients.pieces(evidence.entries)).values(), default=0) >= scale:
                evidence.scaled = look(tap, tap.gradients, evidence.entries)
            if settled and not settled.equals(self._marks()):
                evidence.clipped = look(tap, tap.gradients, evidence.entries)

    def _marks(self) -> Marks:
        return Marks(self._tap.engine.exposed([entry.held for entry in sampled(self.evidence.entries)])())

    def announced(self) -> None:
        tap, evidence = self._tap, self.evidence
        self._stop_listening()
        with self._excused():
            if (entries := self._view.entries) != evidence.entries:  # Parameters were frozen, or no backward came.
                evidence.entries, evidence.settled = entries, None
            try:
                tap.engine.require_readable()
            except PhaseError as error:
                if evidence.settled is None:
                    raise
                evidence.unconsumed = str(error)  # After backward it was readable, so the step is what is amiss.
            evidence.announced = look(tap, tap.gradients, entries)
            evidence.loss_scale = tap.engine.loss_scale()
            if unreduced := tap.engine.unreduced():
                evidence.unreduced, evidence.method = unreduced.cause, unreduced.method
                evidence.may_reduce_in_step = unreduced.optimizer_may_reduce
            evidence.is_reachable = bool(tap.engine.exposed([entry.slot for entry in entries if entry.slot])())
            evidence.obstacle = ""
        with catching(), torch.no_grad():
            evidence.terms = recorded_terms(tap.binding, evidence.entries)

    def released(self) -> None:
        tap, evidence, entries = self._tap, self.evidence, self.evidence.entries
        if tap.lifecycle.phase is not Phase.STEPPING:  # A hook has raised, and the script may try again.
            return
        evidence.is_skipped = bool(tap.lifecycle.skipped)
        if evidence.announced is None:
            return
        with self._excused():
            untouched = all(isinstance(hook, Recorder) for hook in tap.callbacks.before_step) and not tap.trainer_steps
            evidence.released = evidence.announced if untouched else look(tap, tap.gradients, entries)
            evidence.rates = self._rates(entries)
            if evidence.loss_scale != 1 or type(tap.engine).clipping is not Engine.clipping:  # No other check needs it.
                evidence.squares = self._squares(entries)
        with catching(), torch.no_grad():
            tap.weights.require_readable(entries)
            evidence.weights = look(tap, tap.weights, entries)

    def concluded(self) -> None:
        tap, evidence = self._tap, self.evidence
        if evidence.announced is None:  # A backward of parameters that have replaced the known ones is not seen.
            with self._excused():
                tap.require_same_model()
        with catching(), torch.no_grad():
            if evidence.settled and (slots := set(tap.engine.stepped_around_scaler())):
                positions = [at for at, entry in enumerate(evidence.entries) if entry.slot in slots]
                left = look(tap, tap.gradients, evidence.entries).raw_norm(positions)
                if not left and evidence.released:  # It was cleared before the last optimizer stepped.
                    left = evidence.released.raw_norm(positions)
                evidence.is_left_scaled = left > _UNDIVIDED * evidence.settled.raw_norm(positions)

    def _note_probing(self, entries: Sequence[Entry]) -> None:
        with contextlib.suppress(GradtapError):
            weights = Sample(self._tap.weights, sampled(entries), self._tap.engine.device)
            self.evidence.is_probing |= self._weights is not None and not weights.equals(self._weights)
            self._weights = weights
        if self._others is None:
            evidence = self.evidence
            self._others = register_optimizer_step_post_hook(lambda *_: setattr(evidence, "is_probing", True))

    def _stop_listening(self) -> None:
        others, self._others = self._others, None
        if others is not None:
            others.remove()

    def _squares(self, entries: Sequence[Entry]) -> torch.Tensor:
        device, found = self._tap.binding.ranks.device, self._tap.gradients.pieces(entries)
        squares = measure.squares([pieces[0].values if pieces else torch.empty(0) for pieces in found], device)
        shares = [
            torch.nan if not is_reduced(some) else some[0].scale ** 2 * some[0].placement.replicas if some else 1.0
            for some in found
        ]
        return squares / numbers_on(device, shares)

    def _rates(self, entries: Sequence[Entry]) -> list[float]:
        """The learning rate of each entry. Where its group cannot be told, that is the least of all."""
        rates = {label: group.get("lr", 0.0) for label, group in settings_by_group(self._tap.engine).items()}
        least = min(rates.values(), default=0.0)
        return [rates.get(entry.group or "", least) for entry in entries]

    @contextlib.contextmanager
    def _excused(self) -> Iterator[None]:
        def note(error: Exception) -> None:
            self.evidence.obstacle, self.evidence.is_refused = reason_of(error), isinstance(error, UnsupportedError)

        with catching(note), torch.no_grad():
            yield
