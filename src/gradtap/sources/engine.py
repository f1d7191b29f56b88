"""An engine's gradients and weights, as sources for the operations."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch

from gradtap.engines.base import Engine
from gradtap.errors import PhaseError
from gradtap.layout.catalog import Entry, Slot
from gradtap.layout.pieces import Pieces, Source
from gradtap.layout.placement import Placement
from gradtap.step.phase import Phase

_NO_GRADIENT = {
    Phase.IDLE: "there has been no backward yet ({}). Call this after backward, or in grads.before_step(...).",
    Phase.UNPROVEN: "gradtap was attached after the last backward, and cannot tell this step's gradient from the "
    "leftover of a finished one ({}). Attach before backward.",
    Phase.STEPPED: "the optimizer has already stepped ({}). Do this in grads.before_step(...); to read after the step, "
    "attach with keep=True.",
}


class _EngineSource(Source):
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.materialized = False
        """Set inside `materialize`, where an edit would be hidden by the stand-ins and then overwritten."""

    def require_writable(self, entries: Sequence[Entry]) -> None:
        if self.materialized:
            raise PhaseError("inside materialize(), change p and p.grad themselves, or edit after the block.")

    def _ask(self, question: Callable[[list[Slot]], Sequence[Pieces]], slots: list[Slot | None]) -> list[Pieces]:
        with self._explained():
            if None not in slots:
                return list(question(cast("list[Slot]", slots)))
            answers = iter(question([slot for slot in slots if slot]))
        return [next(answers) if slot else () for slot in slots]

    def _tell(self, action: Callable[[list[Slot]], None], entries: Sequence[Entry]) -> None:
        with self._explained():
            action([entry.held for entry in entries])

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except AttributeError as error:
            raise self.engine.unknown_release(f"{type(error.obj).__name__}.{error.name}") from error


class EngineGradients(_EngineSource):
    kind = "gradients"

    @property
    def opens_reduced(self) -> bool:
        return self.engine.synced

    def where(self) -> str:
        return f"{self.engine.name}, step {self.engine.steps}"

    def require_readable(self, entries: Sequence[Entry]) -> None:
        self._require_gradient("read")

    def require_writable(self, entries: Sequence[Entry]) -> None:
        super().require_writable(entries)
        self._require_gradient("edit")
        self.engine.require_editable([entry.slot for entry in entries if entry.slot])

    def pieces(self, entries: Sequence[Entry]) -> list[Pieces]:
        return self._ask(self.engine.gradients, [entry.slot if entry.trainable else None for entry in entries])

    def home(self, entry: Entry) -> Placement:
        return entry.held.placement

    def open(self, entries: Sequence[Entry]) -> None:
        self._tell(self.engine.open_gradients, entries)

    def written(self, entries: Sequence[Entry]) -> None:
        self._tell(self.engine.gradients_written, entries)

    def _require_gradient(self, verb: str) -> None:
        engine = self.engine
        if torch._C._current_graph_task_id() != -1:
            raise PhaseError(f"cannot {verb} gradients from inside backward ({self.where()}). Wait until it returns.")
        if engine.phase is Phase.GRADIENT:
            with self._explained():
                engine.require_gradient()
        elif not engine.staged or any(slot.parameter.requires_grad for slot in engine.slots):
            # A wholly frozen stage sees no backward, and leaves the judgement to the others.
            raise PhaseError(f"no gradient to {verb}: " + _NO_GRADIENT[engine.phase].format(self.where()))


class EngineWeights(_EngineSource):
    kind = "weights"

    def pieces(self, entries: Sequence[Entry]) -> list[Pieces]:
        slots = [entry.slot for entry in entries]
        return self._ask(lambda held: [(piece,) for piece in self.engine.weights(held)], slots)

    def home(self, entry: Entry) -> Placement:
        return self.pieces([entry])[0][0].placement

    def copies(self, entries: Sequence[Entry]) -> list[Pieces]:
        return self._ask(self.engine.working_copies, [entry.slot for entry in entries])

    def written(self, entries: Sequence[Entry]) -> None:
        self._tell(self.engine.weights_written, entries)
