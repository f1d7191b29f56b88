"""`keep=`: the gradients that stay readable from a step until the next backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradtap.comm.call import Call
from gradtap.engines.base import Unreduced, where
from gradtap.errors import GradtapError, PhaseError
from gradtap.layout.catalog import Catalog, Entry, Slot
from gradtap.layout.pieces import Pieces
from gradtap.sources.engine import EngineGradients
from gradtap.sources.replicas import require_one_gradient
from gradtap.sources.stored import Stored


def kept_entries(catalog: Catalog, patterns: Sequence[object]) -> list[Entry]:
    """The trainable entries that the patterns choose. A pattern that matches no parameter at all is an error."""
    chosen = set(catalog.select(patterns, catalog.entries)) if patterns else set()
    return [entry for entry in catalog.trainable if entry in chosen]


class Kept(Stored):
    """The pieces as the step found them, in their own dtype and scale. Copying them needs no communication."""

    def __init__(self, gradients: EngineGradients, choose: Callable[[], list[Entry]]) -> None:
        super().__init__(gradients, [], gradients.engine.device)
        self._gradients = gradients
        self._failure: GradtapError | None = None
        self._in_doubt: Unreduced[Slot] | None = None
        try:
            self.make_room(gradients, entries := choose())
            gradients.require_readable(entries)
            self._in_doubt = gradients.in_doubt(entries)
            for entry, pieces in zip(entries, gradients.pieces(entries), strict=True):
                self.values[entry.name] = [piece.with_values(piece.tensor.clone()) for piece in pieces]
        except GradtapError as error:
            self._failure = error.with_traceback(None)  # keeping must not stop the step, so a later read raises it

    def require_readable(self, entries: Sequence[Entry]) -> None:
        if self._failure:
            raise type(self._failure)(f"keep= could not hold the last gradient: {self._failure}")
        for entry in entries:
            if entry.name not in self.values:
                raise PhaseError(
                    f"no gradient to read: the optimizer has already stepped ({where(self._gradients.engine)}), and "
                    f"keep= does not cover {entry.name!r}. Narrow the call with select(...), widen keep=, or read it "
                    "in grads.before_step(...)."
                )

    def compare(self, call: Call, entries: Sequence[Entry], pieces: Sequence[Pieces], is_read: bool) -> None:
        require_one_gradient(call, self._gradients.engine, self._in_doubt, entries, pieces, is_read)

    def require_writable(self, entries: Sequence[Entry]) -> None:
        raise PhaseError(
            "no gradient to edit: the optimizer has already stepped, and what keep= holds can only be read. Edit in "
            "grads.before_step(...); weights can be edited at any time."
        )
