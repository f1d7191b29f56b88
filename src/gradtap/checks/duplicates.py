"""`duplicates`: ranks that should train on different samples make the same contribution."""

from __future__ import annotations

from gradtap.checks.base import AuditedStep, Check
from gradtap.findings.finding import Finding
from gradtap.text import name_ranks

# In fp32 and in 16 bits. Ranks that compute the same twice may round differently, since GPUs add in any order.
_CONTRIBUTIONS = 1e-4, 5e-3


class Duplicates(Check):
    priority = 30

    def judge(self, step: AuditedStep) -> None:
        """Sorted by one counter, equal sketches are neighbours, so not every pair has to be compared."""
        if step.any_rank.lacks_terms:
            return
        rows = step.summary.by_data_rank
        order = rows[:, rows.abs().sum(0).argmax()].argsort(stable=True)
        rows = rows[order]
        limits = _CONTRIBUTIONS[step.summary.is_coarse] * rows[1:].norm(dim=1)
        equal = (rows.diff(dim=0).norm(dim=1) <= limits) & rows[1:].any(1)
        if twins := {int(order[at + side]) for at in equal.nonzero()[:, 0].tolist() for side in (0, 1)}:
            distinct = len(rows) - int(equal.sum())
            message = (
                f"data-parallel {name_ranks(twins)} made the same contribution, so they train on the same samples. The "
                f"batch is only {distinct}/{len(rows)} of what is paid for. Give each rank its own data, with a "
                "DistributedSampler or a seed that depends on the rank."
            )
            self.verdict.find("duplicates", Finding("duplicates", message))
        elif len(rows) > 1:
            self.verdict.passes("their contributions differ")
