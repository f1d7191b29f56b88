"""`zero`: parameters that have a gradient, and whose weights stay as they are."""

from __future__ import annotations

import torch

from gradtap.checks.base import AuditedStep, Check
from gradtap.findings.finding import Finding
from gradtap.findings.verdict import Verdict
from gradtap.record.summary import Summary
from gradtap.text import listed

# An update of this many roundings of the weights would show.
_VISIBLE = 100

# After this many steps even a small update should have shown once.
_PATIENCE = 200

# So few values that stay at zero may be projected there, as the multipliers of constraints that hold are.
_MULTIPLIERS = 16

_MOVE = "the weights move"


class Movement(Check):
    """Compares the weights of one audited step with those of the next, so whatever moves them in between counts."""

    priority = 60

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self._last: Summary | None = None
        self._since = torch.zeros(0)
        """For each entry, the step since which it has stood still."""
        self._failures = torch.zeros(0)
        """For each entry, how often it should have moved since it last did. A branch may not be taken at each step."""
        self._doubted: list[str] = []
        self._has_compared = False

    def pending(self) -> dict[str, str]:
        which = "the newly trained weights" if _MOVE in self.verdict.passed else "the weights"
        if self._doubted and not self.verdict.has("still"):
            return {f"whether {listed(self._doubted)} move": "they did not at the one step that should have moved them"}
        if not self._has_compared:
            return {f"whether {which} move": "that takes two applied steps"}
        is_open = _MOVE not in self.verdict.passed and not (self.verdict.has("still") or self.verdict.has("left out"))
        return {"whether the weights move": "some had no update that was large enough to show"} if is_open else {}

    def judge(self, step: AuditedStep) -> None:
        if step.any_rank.lacks_weights or step.any_rank.is_unapplied:
            return
        verdict, summary, stepped, numels = self.verdict, step.summary, step.is_stepped, step.numels
        last, self._last = self._last, summary
        if last is None:
            self._since = torch.full((len(step.entries),), verdict.step, device="cpu")
            self._failures = torch.zeros_like(self._since)
            return
        self._has_compared = True
        sizes, gradients = last.weights.norm(dim=1), last.released.norm(dim=1)
        # A gradient whose terms cancel, as that of the bias of attention's keys, is only rounding.
        is_same = (summary.weights - last.weights).norm(dim=1) <= 1e-12 * sizes
        still = is_same & (gradients > 1e-5 * gradients.max())
        self._since[~still], self._failures[~is_same] = verdict.step, 0
        if gradients.any() and not still.any() and not self._failures.any():
            verdict.passes(_MOVE)
        if (left_out := step.names_where(still & ~stepped)) and last.rates.any():
            message = (
                f"no optimizer steps {listed(left_out)}: there is a gradient, and the weights stay as they are. They "
                "never learn. Build the optimizer once the model is complete and wrapped, or freeze them with "
                "requires_grad_(False)."
            )
            verdict.find("left out", Finding("zero", message, left_out))

        still &= stepped & (last.rates > 0) & ((sizes > 0) | (numels > _MULTIPLIERS))
        norm, limit = last.clipping.tolist()
        # SGD moves a value by its gradient times the rate, and Adam by about the rate.
        least = last.rates * torch.minimum(gradients * (limit / norm if norm > limit else 1), numels.sqrt())
        overdue = (least > _VISIBLE * last.weight_precisions * sizes) | (verdict.step - self._since >= _PATIENCE)
        is_warming_up = bool((summary.rates > last.rates).any())
        if numels[still].sum() > 0.9 * numels[stepped].sum() and not is_warming_up:
            overdue = still
        self._failures += still & overdue & (numels > _MULTIPLIERS)
        self._failures[still & ~overdue] = 0
        self._doubted = step.names_where(self._failures > 0)
        if names := step.names_where(still & overdue):
            mend = (
                "The updates are lost in the rounding of 16-bit weights. Keep master weights in fp32."
                if (last.weight_precisions[still & overdue] > 1e-6).all()
                else "Look for an optimizer that holds copies of them, or for code that puts the old weights back."
            )
            message = f"the weights of {listed(names)} do not move, although they have a gradient and a learning rate"
            tell = verdict.find if (self._failures > 1).any() else verdict.suspect
            tell("still", Finding("zero", f"{message}. They never learn. {mend}", names))
