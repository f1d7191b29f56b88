"""An engine's gradients and weights, as sources for the operations."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, cast

import torch

from gradtap.comm.call import Call
from gradtap.engines.backward import inside_backward
from gradtap.engines.base import Engine, Unreduced, where
from gradtap.engines.events import Phase
from gradtap.engines.refusals import unknown_release, unsupported
from gradtap.errors import PhaseError
from gradtap.layout.catalog import Entry, Slot
from gradtap.layout.names import derives_from
from gradtap.layout.pieces import Pieces
from gradtap.layout.placement import Placement
from gradtap.sources.base import Origin, Source
from gradtap.sources.replicas import require_one_gradient

_ALREADY_STEPPED = (
    "the optimizer has already stepped ({where}). Do this in grads.before_step(...); to read after the step, attach "
    "with keep=True."
)

_AT_THE_STEP = (Phase.BEFORE_STEP, Phase.READY)

# In the phases that are not listed here, the gradient can be used.
_NO_GRADIENT = {
    Phase.IDLE: "there has been no backward yet ({where}). Call this after backward, or in grads.before_step(...).",
    Phase.UNPROVEN: "gradtap was attached after the last backward, and cannot tell this step's gradient from the "
    "leftover of a finished one ({where}). Attach before backward.",
    Phase.INTERRUPTED: "the last backward raised before it had reached all parameters ({where}). Call {clear}, and "
    "run backward again.",
    Phase.CLEARED: "the gradient was cleared after backward ({where}). Do this before {clear}.",
    **dict.fromkeys((Phase.READY, Phase.STEPPING, Phase.CLOSING, Phase.STEPPED), _ALREADY_STEPPED),
}


class Attachment(Protocol):
    """What these sources belong to. It outlasts any one engine, since a trainer builds a new one for each run."""

    materialized: bool
    """True inside `materialize`, where an edit would be hidden by the stand-ins and then overwritten."""

    @property
    def engine(self) -> Engine[Slot]: ...

    @property
    def kept(self) -> Source | None: ...

    def origin(self) -> Origin: ...

    @property
    def steps_apart(self) -> bool: ...

    def require_same_model(self) -> None: ...


class EngineSource(Source):
    """Values that belong to whichever engine an attachment has at present."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    @property
    def engine(self) -> Engine[Slot]:
        return self._attachment.engine

    def origin(self) -> Origin:
        return self._attachment.origin()

    def model(self) -> object:
        return self.engine.model

    def require_writable(self, entries: Sequence[Entry]) -> None:
        if self._attachment.materialized:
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
            raise unknown_release(self.engine, f"{type(error.obj).__name__}.{error.name}") from error


class EngineGradients(EngineSource):
    kind = noun = "gradients"
    writes = 0
    """How many writes there have been, so that what was measured before one is known to be out of date."""
    deliveries = 0
    """How many of them added late gradients."""

    @property
    def edits(self) -> int:
        return self.writes - self.deliveries

    @property
    def opens_reduced(self) -> bool:
        return self.engine.synced

    def for_reading(self) -> Source:
        """After a step that is what `keep` holds, until there is a new gradient."""
        self._poll()
        return self if self.engine.backward.is_superseded else self._attachment.kept or self

    def require_readable(self, entries: Sequence[Entry]) -> None:
        self._require_gradient("read")

    def require_writable(self, entries: Sequence[Entry]) -> None:
        super().require_writable(entries)
        self._poll()
        self._require_gradient("edit")
        self.engine.require_editable([entry.slot for entry in entries if entry.slot])

    def compare(self, call: Call, entries: Sequence[Entry], pieces: Sequence[Pieces], is_read: bool) -> None:
        require_one_gradient(call, self.engine, self.in_doubt(entries), entries, pieces, is_read)

    def in_doubt(self, entries: Sequence[Entry]) -> Unreduced[Slot] | None:
        """The gradients that a step would consume with nothing more to make them equal on all ranks."""
        engine, unreduced = self.engine, self.engine.unreduced()
        if unreduced and (unreduced.is_final or self._attachment.steps_apart or engine.listener.phase in _AT_THE_STEP):
            return unreduced
        return engine.replaced([entry.slot for entry in entries if entry.slot])

    def pieces(self, entries: Sequence[Entry]) -> list[Pieces]:
        return self._ask(self.engine.gradients, [entry.slot if entry.trainable else None for entry in entries])

    def home(self, entry: Entry) -> Placement:
        return entry.held.placement

    @torch.inference_mode(False)  # Later backwards add to what this allocates.
    @torch.no_grad()
    def open(self, entries: Sequence[Entry]) -> None:
        self._tell(self.engine.open_gradients, entries)

    def copies(self, entries: Sequence[Entry]) -> list[Pieces]:
        return self._ask(self.engine.wholes, [entry.slot for entry in entries])

    def written(self, entries: Sequence[Entry]) -> None:
        self.writes += 1
        self._tell(self.engine.gradients_written, entries)

    def _poll(self) -> None:
        if not inside_backward():
            with self._explained():
                self.engine.poll()

    def _require_gradient(self, verb: str) -> None:
        engine = self.engine
        if inside_backward():
            raise PhaseError(
                f"cannot {verb} gradients from inside backward ({where(engine)}). Wait until it returns, or use "
                "grads.after_backward(...)."
            )
        if engine.backward.is_superseded:
            raise PhaseError(
                f"cannot {verb} the gradient of a further backward inside the optimizer's step ({where(engine)}). Do "
                "this in grads.before_step(...), which sees the step's first."
            )
        if engine.listener.phase is Phase.INTERRUPTED and engine.backward.is_compiled:
            setting = "compiled autograd, which does not tell whether a backward has finished,"
            raise unsupported(engine, f"using the gradient before the step under {setting}", "Use grads.before_step.")
        if (reason := _NO_GRADIENT.get(engine.listener.phase)) is None:
            with self._explained():
                engine.require_readable()
        elif not engine.pipelined or any(slot.parameter.requires_grad for slot in engine.slots):
            # A wholly frozen stage may see no backward, and leaves the judgement to the others.
            raise PhaseError(f"no gradient to {verb}: {reason.format(where=where(engine), clear=engine.clearing_call)}")


class EngineWeights(EngineSource):
    kind = noun = "weights"

    def require_readable(self, entries: Sequence[Entry]) -> None:
        self._attachment.require_same_model()
        for entry in entries:
            if entry.slot in self.engine.structure.gone:
                raise unsupported(self.engine, f"replacing {entry.name!r} after attaching", "Detach, and attach again.")
            if not entry.trainable and entry.slot and _is_quantized(entry.slot):
                raise unsupported(
                    self.engine,
                    f"reading or editing {entry.name!r}, which bitsandbytes has quantized,",
                    "Its values are packed. Dequantize it with bitsandbytes.functional, or leave it out.",
                )

    def require_writable(self, entries: Sequence[Entry]) -> None:
        super().require_writable(entries)
        self.require_readable(entries)

    def pieces(self, entries: Sequence[Entry]) -> list[Pieces]:
        slots = [entry.slot for entry in entries]
        return self._ask(lambda held: [(piece,) for piece in self.engine.weights(held)], slots)

    def home(self, entry: Entry) -> Placement:
        return self.pieces([entry])[0][0].placement

    def copies(self, entries: Sequence[Entry]) -> list[Pieces]:
        return self._ask(self.engine.working_copies, [entry.slot for entry in entries])

    def written(self, entries: Sequence[Entry]) -> None:
        self._tell(self.engine.weights_written, entries)


def _is_quantized(slot: Slot) -> bool:
    """Sharding takes the class away from the parameter, so its modules are asked too."""
    holders = [slot.parameter, *(site.module for site in slot.sites if site.attribute == "weight")]
    in_4_bits = any(getattr(holder, "quant_state", None) is not None for holder in holders)
    return in_4_bits or (slot.parameter.dtype == torch.int8 and derives_from(slot.parameter, "Int8Params"))
