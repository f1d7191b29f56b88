"""`cut`: a pipeline's stage gets only zeros back. Each rank sees its own layers alone, so no trace shows that."""

from __future__ import annotations

from collections import Counter, deque

from torch import nn

from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.findings.finding import Finding
from gradtap.findings.verdict import Verdict
from gradtap.text import listed

_ENOUGH = 2
"""Silent steps in a row."""


class SilentStages(ModelCheck):
    priority, subject = 11, "whether each stage gets a gradient"

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._steps: Counter[nn.Module] = Counter()
        """For each of this rank's chunks, at how many of the latest steps it was silent while others were not."""
        self._names: dict[nn.Module, list[str]] = {}
        self._has_zeros: deque[bool] = deque(maxlen=_ENOUGH)
        """At the latest steps, whether some matrix or gate was all zeros. Until it moves, it passes nothing back."""

    def judge(self, step: TracedStep) -> None:
        audited, engine = step.audited, step.tap.engine
        if not (engine.pipelined and audited and audited.is_finite and audited.summary.settled.any()):
            return
        summary = audited.summary
        rows = list(zip(audited.entries, summary.settled.any(1).tolist(), summary.weights.any(1).tolist(), strict=True))
        zeros = (entry.name for entry, learns, has_weights in rows if learns and not has_weights)
        self._has_zeros.append(any(not name.endswith("bias") for name in zeros))
        for chunk in engine.all_modules:
            slots = set(filter(self.trace.flow.is_connected, self.tracer.names.slots_in(chunk)))
            # A tied weight has a gradient from the other stage that holds it.
            own = {entry.name: learns for entry, learns, _ in rows if entry.slot in slots and len(entry.names) == 1}
            self._names[chunk] = list(own)
            self._steps[chunk] = self._steps[chunk] + 1 if own and not any(own.values()) else 0

    def conclude(self, step: TracedStep, verdict: Verdict) -> None:
        if names := [name for chunk, count in self._steps.items() if count >= _ENOUGH for name in self._names[chunk]]:
            message = (
                f"the stage on rank {step.rank} gets no gradient from the later ones: it is exactly zero in "
                f"{listed(names)}. They do not learn. Look for a detach() at the next stage's input, or for a schedule "
                "without a loss that was built on the same stages."
            )
            doubt = " It is no fault while a later layer still has the zeros that it began with." * any(self._has_zeros)
            tell = verdict.note if doubt else verdict.find
            tell("silent stage", Finding("cut", message + doubt, names, rank=step.rank))
