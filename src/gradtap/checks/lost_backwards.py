"""`batches`: whole backwards never reach the step. A script that builds the gradient by hand clears it on purpose."""

from __future__ import annotations

from gradtap.checks.base import AuditedStep, Check
from gradtap.checks.checksum import CLEARED_IN_THE_LOOP, PROBES
from gradtap.findings.finding import Finding


class LostBackwards(Check):
    priority = 10

    def judge(self, step: AuditedStep) -> None:
        verdict, summary, facts = self.verdict, step.summary, step.any_rank
        factors, backwards, kept = summary.by_rank[:, 1], facts.backwards, facts.backwards - facts.lost_backwards
        if facts.is_unconsumed:
            verdict.find(
                "unconsumed", Finding("batches", step.own.unconsumed or "the step misses some of the gradient.")
            )
        elif (factors == 0).any() and not summary.released.any() and not step.own.is_skipped:
            message = (
                "the gradient is cleared between backward and the step. The step gets nothing, so the model never "
                "learns. Call zero_grad() after the step, or before the first backward."
            )
            verdict.suspect("cleared before the step", Finding("batches", message), step.mishaps)
            nothing = Finding("zero", f"no parameter is stepped on its gradient: {message}")
            verdict.suspect("nothing steps", nothing, step.mishaps)
        elif kept < backwards and facts.reaches_inputs and not facts.is_probing:
            verdict.note("cleared", PROBES)
        elif kept < backwards and not facts.is_probing and not facts.is_edited and (factors > 0).any():
            measured = f"the gradient was cleared between backwards, so only the last {kept} of {backwards} count"
            message = f"{measured}{'s' * (kept == 1)}. {CLEARED_IN_THE_LOOP}"
            verdict.suspect("cleared", Finding("batches", message), step.mishaps)
