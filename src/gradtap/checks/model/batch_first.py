"""A note: attention or a recurrence runs along the samples, since it expects the sequence first."""

from __future__ import annotations

from gradtap.checks.model.base import ModelCheck, TracedStep
from gradtap.findings.finding import Finding
from gradtap.places import Place
from gradtap.trace.events import Graph, ModuleCall, Operation


class BatchFirst(ModelCheck):
    """A model may well be given its time first. A loss with one row for each of those tells that they are samples."""

    subject = "which axis holds the samples"
    _suspect: Place | None = None
    _found: tuple[Place, int] | None = None

    def module_begins(self, call: ModuleCall) -> None:
        shape, size = call.inputs[0].shape if call.inputs else (), self.tracer.batch_size
        if getattr(call.module, "batch_first", None) is False and len(shape) == 3 and shape[0] == size != shape[1] > 1:
            self._suspect = self._suspect or call.place

    def after(self, operation: Operation) -> None:
        if self._suspect and operation.name.endswith(("_loss", "cross_entropy", "with_logits")) and operation.inputs:
            scores = operation.inputs[0]
            if 0 < scores.dim() < 3 and len(scores) == self.tracer.batch_size > 1:
                self._found = self._suspect, len(scores)

    def backward_begins(self, graph: Graph) -> None:
        self._suspect = None

    def judge(self, step: TracedStep) -> None:
        if self._found:
            place, size = self._found
            message = (
                f"the loss has a row for each of {size} samples, and a layer with batch_first=False takes those for "
                f"its sequence, {place}. So each sample sees the others, and not itself. Pass batch_first=True."
            )
            self.verdict.note("batch first", Finding("leak", message, **place.fields))
