"""What the last step did to the master weights, as a source."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from gradtap.catching import catching, reason_of
from gradtap.comm.call import Call
from gradtap.engines.base import where
from gradtap.errors import BadValueError, GradtapError, PhaseError
from gradtap.kernels.blocks import in_step
from gradtap.layout.catalog import Entry
from gradtap.layout.pieces import Piece, Pieces
from gradtap.layout.placement import Placement
from gradtap.sources.base import Origin, Source
from gradtap.sources.engine import Attachment, EngineSource

_NOT_YET = "no step has been taken since updates were turned on ({where}). Read them in grads.after_step(...)."
_UNDER_WAY = "the step is under way, or it raised ({where}). Read them once it is over, as in grads.after_step(...)."


class Updates(EngineSource):
    """One buffer holds this rank's share of the weights while a step runs, and their change once it is over.

    Nothing here communicates, and nothing raises inside the step: a failure waits for the next read.
    """

    kind = noun = "updates"

    def __init__(self, attachment: Attachment, weights: Source, choose: Callable[[], Sequence[Entry]]) -> None:
        super().__init__(attachment)
        self._weights, self._choose = weights, choose
        self.is_on = False
        self.forget()

    def forget(self) -> None:
        """Give the memory back."""
        self._values: dict[str, Pieces] = {}
        self._entries: Sequence[Entry] = ()
        self._layout: list[object] = []
        self._unreadable, self._failure, self._step = _NOT_YET, "", 0

    def step_began(self) -> None:
        if self.is_on:
            self._guarded(self._copy_weights)
            self._unreadable = _UNDER_WAY

    def step_ended(self) -> None:
        if not self.is_on:
            return
        if self._unreadable is not _UNDER_WAY:
            return  # They were turned on during this step.
        if not self._failure:
            self._guarded(self._subtract)
        self._unreadable = ""

    def require_on(self) -> None:
        if not self.is_on:
            raise BadValueError("updates are not being recorded. Attach with updates=True, before the step.")

    def origin(self) -> Origin:
        return dataclasses.replace(super().origin(), step=self._step)

    def require_readable(self, entries: Sequence[Entry]) -> None:
        self.require_on()
        if self._unreadable:
            raise PhaseError(f"no updates to read: {self._unreadable.format(where=where(self.engine))}")
        if self._failure:
            raise GradtapError(f"updates=True could not record the last step: {self._failure}")
        for entry in entries:
            if entry.trainable and entry.name not in self._values:
                raise PhaseError(
                    f"{entry.name!r} was frozen during the last step, so its update was not recorded. Leave it out "
                    "with select(...), or read after the next step."
                )

    def require_writable(self, entries: Sequence[Entry]) -> None:
        raise BadValueError("updates can only be read. Edit grads.weights, or a copy from updates.snapshot().")

    def compare(self, call: Call, entries: Sequence[Entry], pieces: Sequence[Pieces], is_read: bool) -> None:
        call.require_same_last_step()

    def pieces(self, entries: Sequence[Entry]) -> list[Pieces]:
        return [self._values.get(entry.name, ()) for entry in entries]

    def home(self, entry: Entry) -> Placement:
        pieces = self._values.get(entry.name)
        return pieces[0].placement if pieces else self._weights.home(entry)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _guarded(self, work: Callable[[], None]) -> None:
        def give_up(error: Exception) -> None:
            self.forget()
            self._failure = reason_of(error)

        with catching(give_up):
            work()

    def _copy_weights(self) -> None:
        self._failure, self._entries, self._step = "", self._choose(), self.engine.listener.steps
        weights = self._weights.pieces(self._entries)
        layout: list[object] = [
            (entry.name, entry.dtype, [(piece.placement, piece.values.device) for piece in some])
            for entry, some in zip(self._entries, weights, strict=True)
        ]
        if layout != self._layout:
            self._allocate(weights)
            self._layout = layout
        for mine, weight in self._beside(weights):
            mine.copy_(weight)

    def _subtract(self) -> None:
        for mine, weight in self._beside(self._weights.pieces(self._entries)):
            if weight.dtype is mine.dtype and weight.device == mine.device:
                torch.sub(weight, mine, out=mine)
            else:  # Torch would convert the whole weight at once.
                for before, after in in_step(mine, weight):
                    torch.sub(after.to(before.device), before, out=before)

    def _beside(self, weights: Sequence[Pieces]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [
            (mine.values, weight.tensor)
            for entry, some in zip(self._entries, weights, strict=True)
            for mine, weight in zip(self._values[entry.name], some, strict=True)
        ]

    def _allocate(self, weights: Sequence[Pieces]) -> None:
        """One flat buffer for each device that holds master weights, so that an offloaded one costs no GPU memory."""
        self._values = dict.fromkeys((entry.name for entry in self._entries), ())
        homes: dict[tuple[torch.device, torch.dtype], dict[str, Placement]] = defaultdict(dict)
        for entry, some in zip(self._entries, weights, strict=True):
            for piece in some:
                homes[piece.values.device, entry.dtype][entry.name] = piece.placement
        for (device, dtype), placements in homes.items():
            sizes = [placement.numel for placement in placements.values()]
            parts = torch.empty(sum(sizes), dtype=dtype, device=device).split(sizes)
            for (name, placement), part in zip(placements.items(), parts, strict=True):
                self._values[name] = (Piece(part.view(placement.local_shape), placement),)
