"""`batches`, `factor` and `leftover`: is the gradient the sum of its contributions, each with the right weight?"""

from __future__ import annotations

import dataclasses
import math

import torch

from gradtap.checks.base import AuditedStep, Check
from gradtap.findings.finding import Finding
from gradtap.record.terms import bucketed, fitted
from gradtap.text import listed
from gradtap.verify.comparison import causes_from, name_factor, times
from gradtap.verify.weighting import in_words

TOLERANCE = 3e-2
"""Relative to the terms. An engine may reduce in bf16 whatever its buffers hold, so this serves every precision."""

THE_SUM = "the sum of the contributions"

_ADDS_UP = "the backwards of each step add up"

_PART_OF_A_TERM = 0.25
_SMALLEST_IN_FP16 = 6e-8

_FEWER_SAMPLES = "The step learns from fewer samples than were computed, with a smaller gradient."
CLEARED_IN_THE_LOOP = f"{_FEWER_SAMPLES} Call zero_grad() once a step, outside the loop over micro-batches."
PROBES = Finding(
    "batches",
    "some backwards serve to get the gradient of an input, as in adversarial training, and what they leave in the "
    "parameters is cleared. torch.autograd.grad would spare that work.",
)


class Checksum(Check):
    priority = 20
    _deferred: tuple[str, Finding] | None = None

    def judge(self, step: AuditedStep) -> None:
        verdict, summary, facts, previous = self.verdict, step.summary, step.any_rank, step.previous
        if reason := _why_not(step):
            verdict.leave_out(THE_SUM, reason)
            return
        if unseen := step.names_where(summary.unseen > 0):
            reasons = step.own.terms.unseen.values() if step.own.terms else ()
            verdict.leave_out(f"{THE_SUM} to {listed(unseen)}", next(iter(reasons), "see the other ranks' output"))
        deferred, self._deferred = self._deferred, None
        terms = facts.micro_batches * facts.data_size
        sizes = torch.maximum(summary.term_squares.sqrt(), summary.expected.norm(dim=1))
        limits = TOLERANCE * max(1.0, math.sqrt(terms) / 8) * sizes + _underflow(step, terms)
        # No optimizer clears a parameter that it does not hold, and `zero` is the finding for those.
        judged = (summary.unseen == 0) & step.is_stepped
        wrong = judged & ((summary.settled - summary.expected).norm(dim=1) > limits)
        if wrong.any():
            found = _Misfit(step, wrong, judged, limits).explain(verdict.has("factor"))
        else:
            found = None if step.lossy else self._one_of_many(step, judged, terms)
        if wrong.any() and found is None:
            verdict.leave_out(THE_SUM, f"{step.lossy} changes the gradient by design")
        if judged.any() and not wrong.any():
            verdict.passes(_ADDS_UP)
        elif not step.is_stepped.any():
            verdict.leave_out(THE_SUM, "no optimizer is known to hold these parameters")
        if deferred and not (found and found[0] == "leftover"):
            verdict.find(*deferred)
        if found is None or verdict.has(found[0]):
            return
        key, finding = found
        if facts.is_probing and facts.is_reachable and key != "leftover":
            verdict.leave_out(THE_SUM, "weights move between its backwards, as in SAM, so some may be probes")
        elif key == "cleared" and facts.reaches_inputs:
            verdict.note(key, PROBES)
            verdict.passes(_ADDS_UP)
        elif key == "cleared":
            verdict.suspect(key, finding, step.mishaps)
        elif previous is None and verdict.step:  # Only the next step can show whether this is a leftover.
            self._deferred = key, dataclasses.replace(finding, step=verdict.step)
            verdict.suspect(f"{key} at step {verdict.step}", finding)
        else:
            verdict.find(key, finding)

    def end(self) -> None:
        if self._deferred:
            key, finding = self._deferred
            message = f"{finding.message} An earlier step's gradient, left there without zero_grad(), looks the same."
            self.verdict.find(key, dataclasses.replace(finding, message=message))
        self._deferred = None

    def _one_of_many(self, step: AuditedStep, judged: torch.Tensor, terms: int) -> tuple[str, Finding] | None:
        """Among many terms, one is smaller than the room for rounding. But rounding does not point along a term."""
        summary, names = step.summary, [entry.name for entry in step.entries]
        say = (judged / summary.term_squares.sqrt()).nan_to_num(0, 0, 0)  # Each entry's terms get a joint norm of 1.
        missing = bucketed(summary.expected - summary.settled, names, say)
        if not say.any() or missing.norm() < _PART_OF_A_TERM * math.sqrt(say.count_nonzero() / terms):
            return None
        each = step.fetch_terms(say)
        for candidates, label in (each.sum(1, keepdim=True), ""), (each, " of rank {}"):
            distances = (candidates - missing).norm(dim=2)
            micro, rank = divmod(int(distances.argmin()), distances.shape[1])
            if distances[micro, rank] < _PART_OF_A_TERM * missing.norm():
                lost = f"micro-batch {micro + 1} of {len(each)}{label.format(rank)} is lost. {_FEWER_SAMPLES}"
                mend = "Look for a zero_grad() or a reduction that comes one micro-batch early or late."
                return "batches", Finding("batches", f"{lost} {mend}", step.names_where(say > 0))
        self.verdict.leave_out("the loss of a single micro-batch", "among so many, rounding is as large as one of them")
        return None


def _why_not(step: AuditedStep) -> str:
    if step.any_rank.lacks_terms:
        return step.own.obstacle or "the gradient did not come from backwards that the audit saw"
    if step.any_rank.is_edited:
        return "the gradient was edited between micro-batches"
    if step.any_rank.is_unconsumed:
        return "some of the gradient is left behind at each step"
    return "" if step.has_one_scale else "the loss scales differ"


def _underflow(step: AuditedStep, terms: int) -> torch.Tensor | float:
    """In fp16 a term that is divided by the number of ranks may vanish."""
    scale = float(step.summary.by_rank[0, 0])
    if scale == 1 and not (step.summary.gradient_precisions == torch.finfo(torch.float16).eps).any():
        return 0.0
    return (step.numels * terms).sqrt() * (_SMALLEST_IN_FP16 / max(scale, 1.0))


@dataclasses.dataclass
class _Misfit:
    """A gradient that is not the sum that it should be. Its explanations come with their keys for the verdict."""

    step: AuditedStep
    wrong: torch.Tensor
    judged: torch.Tensor
    limits: torch.Tensor

    def __post_init__(self) -> None:
        self.summary, self.previous = self.step.summary, self.step.previous

    def explain(self, has_factor: bool) -> tuple[str, Finding] | None:
        # While the gradient hardly changes from step to step, a leftover looks like a factor too.
        if self.previous is not None and not has_factor and self._fits(self.summary.expected + self.previous):
            return self._leftover(1.0)
        if self.step.lossy:
            return self._factor()
        return self._rounding() or self._factor() or self._weights() or self._anything_else()

    @property
    def _names(self) -> list[str]:
        return self.step.names_where(self.wrong)

    @property
    def _where(self) -> str:
        some = self.judged & self.summary.expected.any(1)
        return f", in {listed(self._names)}" if 2 * self.wrong.sum() < some.sum() else ""

    def _fits(self, sketch: torch.Tensor, factor: float = 1.0) -> bool:
        limits = torch.maximum(abs(factor) * self.limits, TOLERANCE * sketch.norm(dim=1))
        return bool(((self.summary.settled - sketch).norm(dim=1) <= limits)[self.wrong].all())

    def _leftover(self, share: float) -> tuple[str, Finding]:
        part = "" if abs(share - 1) < TOLERANCE else f"{times(float(f'{share:.2g}'))} "
        message = (
            f"the gradient still holds {part}that of the step before{self._where}. Every step repeats the earlier "
            "ones, so the gradient grows and points at old weights. Clear it after each step, with "
            f"{self.step.clearing_call}."
        )
        return "leftover", Finding("leftover", message, self._names, share)

    def _rounding(self) -> tuple[str, Finding] | None:
        """Terms that point the same way are rounded the same way, so the error grows as fast as their number."""
        summary, count = self.summary, self.step.any_rank.micro_batches
        error = float((summary.settled - summary.expected)[self.wrong].norm() / summary.expected[self.wrong].norm())
        if not error < min(count * float(summary.gradient_precisions[self.wrong].min()) / 8, _PART_OF_A_TERM):
            return None
        message = (
            f"the gradient differs from the sum of what autograd handed over by {error:.2g} of its norm{self._where}. "
            f"Rounding can do that where {count} micro-batches are added up in 16 bits. Accumulate in fp32, as with "
            "fp32 weights under autocast. If it stays, look for code that clips or writes to .grad between them."
        )
        return "rounding", Finding("batches", message, self._names)

    def _factor(self) -> tuple[str, Finding] | None:
        seen, expected = self.summary.settled[self.wrong], self.summary.expected[self.wrong]
        factor = float((seen * expected).sum() / expected.square().sum())
        if not (math.isfinite(factor) and factor and self._fits(factor * self.summary.expected, factor)):
            return None
        factor, cause = name_factor(factor, causes_from(self.step.counts), TOLERANCE)
        cause = cause and f", as if {'multiplied' if factor > 1 else 'divided'} by {cause}"
        message = (
            f"the gradient is {times(factor)} the mean of what the ranks computed{self._where}{cause}. That acts on "
            "the clipping, on Adam's epsilon and on SGD's learning rate. Look for a communication hook or a setting of "
            "the reduction that divides once too often or too seldom, or try another release of the engine."
        )
        return "factor", Finding("factor", message, self._names, factor)

    def _weights(self) -> tuple[str, Finding] | None:
        """Each wrong entry has an equal say in the fit, however small it is."""
        names = [entry.name for entry in self.step.entries]
        say = (self.wrong / self.limits).nan_to_num(0, 0, 0)
        extra = None if self.previous is None else bucketed(self.previous, names, say)
        terms = self.step.fetch_terms(say)
        if (fit := fitted(terms, bucketed(self.summary.settled, names, say), TOLERANCE, extra)) is None:
            return None
        weights, leftover = fit
        if abs(leftover) > 2 * TOLERANCE:
            return self._leftover(leftover)
        if (measured := in_words(weights, 2 * TOLERANCE)) is None:
            return None
        lost = (weights.abs() < 2 * TOLERANCE).all(1).tolist()
        is_rest_whole = bool(((weights[sum(lost) :] - 1).abs() < 2 * TOLERANCE).all())
        if self.step.any_rank.is_reachable and lost[0] and is_rest_whole:
            return "cleared", Finding("batches", f"{measured}{self._where}. {CLEARED_IN_THE_LOOP}", self._names)
        effect = _FEWER_SAMPLES if (weights.abs() < 2 * TOLERANCE).any() else "Some samples count more than others."
        mend = (
            "Clip, scale and reduce once, after the last micro-batch, and look at any communication hook."
            if self.step.any_rank.is_reachable
            else "Look for a zero_grad() between the micro-batches. If there is none, the engine accumulates wrongly: "
            "try another release of it, or a step of one micro-batch."
        )
        return "batches", Finding("batches", f"{measured}{self._where}. {effect} {mend}", self._names)

    def _anything_else(self) -> tuple[str, Finding]:
        excess = (self.summary.settled - self.summary.expected)[self.wrong].view(-1)
        if self.previous is not None:  # Some optimizers write to the gradient as they step, and so blur a leftover.
            previous = self.previous[self.wrong].view(-1)
            if excess.dot(previous) > 0.8 * excess.norm() * previous.norm():
                return self._leftover(float(excess.dot(previous) / previous.dot(previous)))
        size = max(float(self.summary.expected[self.wrong].norm()), float(self.summary.settled[self.wrong].norm()))
        message = (
            f"the gradient differs from the sum of what autograd handed over by {float(excess.norm()) / size:.2g} of "
            f"its norm, in {listed(self._names)}. The step does not follow the loss there. Look for code that writes "
            "to .grad during backward or between micro-batches."
        )
        return "unexplained", Finding("batches", message, self._names)
