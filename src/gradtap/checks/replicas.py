"""`replicas`: ranks that should hold the same gradient or weights, and do not."""

from __future__ import annotations

import torch

from gradtap.checks.base import AuditedStep, Check
from gradtap.findings.finding import Finding
from gradtap.text import listed

# In fp32 and in 16 bits. Ranks that compute the same twice may round differently, since GPUs add in any order.
_GRADIENTS, _WEIGHTS = (1e-3, 3e-2), (1e-5, 1e-3)

_AVERAGED = 1e-9
"""Averaging leaves the same bits on all ranks, where a small drift may only dip below the tolerance."""

_DRIFT = "The ranks train different models, and a checkpoint holds only one of them."

_LOCAL_STEPS = "the ranks step on their own gradients, and average their weights from time to time: {}."


class Replicas(Check):
    priority = 40
    _have_parted = _has_waited = False

    def judge(self, step: AuditedStep) -> None:
        if step.any_rank.has_local_steps:
            self._note_local_steps(step.own.method or "post-local SGD")
            return
        if step.any_rank.may_reduce_in_step:  # Only the weights can tell, at the next step.
            self.verdict.wants_next_step |= not self._has_waited
            self._has_waited = True
        elif step.has_one_scale and not step.own.is_skipped:
            self._judge_gradients(step)
        if step.any_rank.lacks_weights:
            self.verdict.leave_out("the weights", "they cannot be read under this engine")
        else:
            self._judge_weights(step)

    def _judge_gradients(self, step: AuditedStep) -> None:
        summary, cause = step.summary, step.own.unreduced
        norms = summary.released.norm(dim=1)
        sizes = torch.maximum(norms, norms.max() / 100)
        if apart := _apart(summary.released_spread, sizes, _GRADIENTS[summary.is_coarse], step):
            measured, names = apart
            mend = (
                f"{cause[0].upper()}{cause[1:]}"
                if cause
                else "Sum these gradients over the ranks that share the parameters, and change them alike on all."
            )
            message = f"ranks that should step on the same gradient {measured}. {_DRIFT} {mend}"
            self.may_withdraw |= bool(step.any_rank.is_unreduced) and not self.verdict.has("replicas")
            self.verdict.find("replicas", Finding("replicas", message, names))

    def _judge_weights(self, step: AuditedStep) -> None:
        summary = step.summary
        if self.verdict.has("loss scales"):  # The weights would only be the consequence.
            return
        tolerances = torch.where(summary.weight_precisions > 1e-6, _WEIGHTS[1], _WEIGHTS[0])
        if apart := _apart(summary.weights_spread, summary.weights.norm(dim=1), tolerances, step):
            (measured, names), cause = apart, step.own.unreduced
            mend = "Initialise or load these on all ranks alike, and give all the same learning rate and steps."
            mend = f"If they began alike, {cause}" if cause else mend
            message = f"ranks that should hold the same weights {measured}. {_DRIFT} {mend}"
            self.may_withdraw |= bool(step.any_rank.is_unreduced) and not self.verdict.has("replicas")
            self._have_parted = True
            self.verdict.find("replicas", Finding("replicas", message, names))
        elif self.may_withdraw and self._have_parted:
            if not _apart(summary.weights_spread, summary.weights.norm(dim=1), _AVERAGED, step):
                self._note_local_steps("local SGD")
        elif len(summary.by_rank) > 1 and not self.verdict.has("replicas"):
            self.verdict.passes("the ranks hold one model")

    def _note_local_steps(self, method: str) -> None:
        self.may_withdraw = False
        self.verdict.note("replicas", Finding("replicas", _LOCAL_STEPS.format(method)))


def _apart(
    spread: torch.Tensor, sizes: torch.Tensor, tolerance: torch.Tensor | float, step: AuditedStep
) -> tuple[str, list[str]] | None:
    distances = spread.norm(dim=1)
    if not (wrong := distances > tolerance * sizes).any():
        return None
    names, worst = step.names_where(wrong), float((distances / torch.maximum(sizes, distances))[wrong].max())
    return f"differ by up to {worst:.2g} of the norm, in {listed(names)}", names
