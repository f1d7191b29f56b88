"""A note: attention or a recurrence runs along the samples, since it expects the sequence first."""

from __future__ import annotations

import torch

from gradtap.checks.model.base import ModelCheck, TracedStep
from gradtap.findings.finding import Finding
from gradtap.layout.batches import is_time_first
from gradtap.places import Place
from gradtap.trace.events import Graph, ModuleCall, Operation, is_plain


class BatchFirst(ModelCheck):
    """A model may well be given its time first. Its loss or its positions tell which axis holds the samples."""

    subject = "which axis holds the samples"
    _suspect: Place | None = None
    _positions = 0
    _found: tuple[Place, str] | None = None

    def module_begins(self, call: ModuleCall) -> None:
        size = self.tracer.batch_size
        if getattr(call.module, "batch_first", None) is not False or not is_time_first(call.inputs, size):
            return
        if (length := call.inputs[0].shape[1]) > 1:
            self._suspect = self._suspect or call.place
            if length == self._positions:
                self._found = self._suspect, f"the model embeds {length} positions for each of {size} samples"

    def after(self, operation: Operation) -> None:
        if operation.name == "embedding" and is_plain(ids := operation.inputs[0]) and ids.dim():
            if torch.equal(ids.flatten().cpu().long(), torch.arange(ids.shape[-1], device="cpu")):
                self._positions = ids.shape[-1]
        elif self._suspect and operation.name.endswith(("_loss", "cross_entropy", "with_logits")) and operation.inputs:
            scores = operation.inputs[0]
            if 0 < scores.dim() < 3 and len(scores) == self.tracer.batch_size > 1:
                self._found = self._suspect, f"the loss has a row for each of {len(scores)} samples"

    def backward_begins(self, graph: Graph) -> None:
        self._suspect, self._positions = None, 0

    def judge(self, step: TracedStep) -> None:
        if self._found:
            place, evidence = self._found
            message = (
                f"{evidence}, and a layer with batch_first=False takes the samples for its sequence, {place}. So "
                "each sample sees the others, and not itself. Pass batch_first=True."
            )
            self.verdict.note("batch first", Finding("leak", message, **place.fields))
