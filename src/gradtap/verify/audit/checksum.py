"""`batches`, `factor` and `leftover`: is the gradient the sum of its contributions, each with the right weight?"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import torch

from gradtap.layout.catalog import Entry
from gradtap.text import listed
from gradtap.verify.audit.sheet import Sheet
from gradtap.verify.audit.terms import bucketed, fitted
from gradtap.verify.audit.verdict import Verdict, names_where
from gradtap.verify.comparison import Finding, causes_from, name_factor, times
from gradtap.verify.weighting import in_words

TOLERANCE = 3e-2
"""Relative to the terms. An engine may reduce in bf16 whatever its buffers hold, so this serves every precision."""

THE_SUM = "the sum of the contributions"

_SMALLEST_IN_FP16 = 6e-8

_FEWER_SAMPLES = "The step learns from fewer samples than were computed, with a smaller gradient."
CLEARED_IN_THE_LOOP = f"{_FEWER_SAMPLES} Call zero_grad() once a step, outside the loop over micro-batches."


@dataclasses.dataclass
class Context:
    counts: Mapping[str, float]
    """What a wrong factor might be made of, by name."""
    terms: int
    is_reachable: bool
    is_probing: bool
    lossy: str
    """What may change the gradient by design, as compression does."""
    fetch_terms: Callable[[torch.Tensor], torch.Tensor]
    """Collective. The contributions by micro-batch and rank, given a weight for each entry."""


class Checksum:
    def __init__(self, verdict: Verdict) -> None:
        self._verdict = verdict
        self._deferred: tuple[str, Finding] | None = None

    def judge(self, sheet: Sheet, entries: Sequence[Entry], previous: torch.Tensor | None, context: Context) -> None:
        """`previous` is the sketch of the last step's gradient, if that was audited."""
        verdict, (deferred, self._deferred) = self._verdict, (self._deferred, None)
        sizes = torch.maximum(sheet.term_squares.sqrt(), sheet.expected.norm(dim=1))
        limits = TOLERANCE * max(1.0, math.sqrt(context.terms) / 8) * sizes + _underflow(sheet, entries, context.terms)
        # No optimizer clears a parameter that it does not hold, and `zero` is the finding for those.
        judged = (sheet.unseen == 0) & torch.tensor([entry.group is not None for entry in entries], device="cpu")
        wrong = judged & ((sheet.settled - sheet.expected).norm(dim=1) > limits)
        found = None
        if wrong.any():
            found = _Misfit(sheet, entries, wrong, judged, limits, previous, context).explain(verdict.has("factor"))
            if found is None:
                verdict.leave_out(THE_SUM, f"{context.lossy} changes the gradient by design")
        if deferred and not (found and found[0] == "leftover"):
            verdict.find(*deferred)
        if found is None or verdict.has(found[0]):
            return
        key, finding = found
        if context.is_probing and context.is_reachable and key != "leftover":
            verdict.leave_out(THE_SUM, "weights move between its backwards, as in SAM, so some may be probes")
        elif key == "cleared":
            verdict.suspect(key, finding)
        elif previous is None and verdict.step:  # Only the next step can show whether this is a leftover.
            self._deferred, verdict.wants_next_step = (key, dataclasses.replace(finding, step=verdict.step)), True
        else:
            verdict.find(key, finding)


def _underflow(sheet: Sheet, entries: Sequence[Entry], terms: int) -> torch.Tensor | float:
    """In fp16 a term that is divided by the number of ranks may vanish."""
    scale = float(sheet.by_rank[0, 0])
    if scale == 1 and not (sheet.gradient_precisions == torch.finfo(torch.float16).eps).any():
        return 0.0
    numels = torch.tensor([entry.numel for entry in entries], dtype=torch.float64, device="cpu")
    return (numels * terms).sqrt() * (_SMALLEST_IN_FP16 / max(scale, 1.0))


@dataclasses.dataclass
class _Misfit:
    """A gradient that is not the sum that it should be. Its explanations come with their keys for the verdict."""

    sheet: Sheet
    entries: Sequence[Entry]
    wrong: torch.Tensor
    judged: torch.Tensor
    limits: torch.Tensor
    previous: torch.Tensor | None
    context: Context

    def explain(self, has_factor: bool) -> tuple[str, Finding] | None:
        # While the gradient hardly changes from step to step, a leftover looks like a factor too.
        if self.previous is not None and not has_factor and self._fits(self.sheet.expected + self.previous):
            return self._leftover(1.0)
        if self.context.lossy:
            return self._factor()
        return self._factor() or self._weights() or self._anything_else()

    @property
    def _names(self) -> list[str]:
        return names_where(self.entries, self.wrong)

    @property
    def _where(self) -> str:
        some = self.judged & self.sheet.expected.any(1)
        return f", in {listed(self._names)}" if 2 * self.wrong.sum() < some.sum() else ""

    def _fits(self, sketch: torch.Tensor, factor: float = 1.0) -> bool:
        limits = torch.maximum(abs(factor) * self.limits, TOLERANCE * sketch.norm(dim=1))
        return bool(((self.sheet.settled - sketch).norm(dim=1) <= limits)[self.wrong].all())

    def _leftover(self, share: float) -> tuple[str, Finding]:
        part = "" if abs(share - 1) < TOLERANCE else f"{times(float(f'{share:.2g}'))} "
        message = (
            f"the gradient still holds {part}that of the step before{self._where}. Every step repeats the earlier "
            "ones, so the gradient grows and points at old weights. Clear it after each step, with zero_grad()."
        )
        return "leftover", Finding("leftover", message, self._names, share)

    def _factor(self) -> tuple[str, Finding] | None:
        seen, expected = self.sheet.settled[self.wrong], self.sheet.expected[self.wrong]
        factor = float((seen * expected).sum() / expected.square().sum())
        if not (math.isfinite(factor) and factor and self._fits(factor * self.sheet.expected, factor)):
            return None
        factor, cause = name_factor(factor, causes_from(self.context.counts), TOLERANCE)
        cause = cause and f", as if {'multiplied' if factor > 1 else 'divided'} by {cause}"
        message = (
            f"the gradient is {times(factor)} the mean of what the ranks computed{self._where}{cause}. That acts on "
            "the clipping, on Adam's epsilon and on SGD's learning rate. Look for a communication hook or a setting of "
            "the reduction that divides once too often or too seldom, or try another release of the engine."
        )
        return "factor", Finding("factor", message, self._names, factor)

    def _weights(self) -> tuple[str, Finding] | None:
        """Each wrong entry has an equal say in the fit, however small it is."""
        names = [entry.name for entry in self.entries]
        say = (self.wrong / self.limits).nan_to_num(0, 0, 0)
        extra = None if self.previous is None else bucketed(self.previous, names, say)
        terms = self.context.fetch_terms(say)
        if (fit := fitted(terms, bucketed(self.sheet.settled, names, say), TOLERANCE, extra)) is None:
            return None
        weights, leftover = fit
        if abs(leftover) > 2 * TOLERANCE:
            return self._leftover(leftover)
        if (measured := in_words(weights, 2 * TOLERANCE)) is None:
            return None
        lost = (weights.abs() < 2 * TOLERANCE).all(1).tolist()
        if self.context.is_reachable and lost[0] and lost == sorted(lost, reverse=True):
            return "cleared", Finding("batches", f"{measured}{self._where}. {CLEARED_IN_THE_LOOP}", self._names)
        effect = _FEWER_SAMPLES if (weights.abs() < 2 * TOLERANCE).any() else "Some samples count more than others."
        mend = (
            "Clip, scale and reduce once, after the last micro-batch, and look at any communication hook."
            if self.context.is_reachable
            else "The engine accumulates, so try another release of it, or a step of one micro-batch."
        )
        return "batches", Finding("batches", f"{measured}{self._where}. {effect} {mend}", self._names)

    def _anything_else(self) -> tuple[str, Finding]:
        excess = (self.sheet.settled - self.sheet.expected)[self.wrong].view(-1)
        if self.previous is not None:  # Some optimizers write to the gradient as they step, and so blur a leftover.
            previous = self.previous[self.wrong].view(-1)
            if excess.dot(previous) > 0.8 * excess.norm() * previous.norm():
                return self._leftover(float(excess.dot(previous) / previous.dot(previous)))
        size = max(float(self.sheet.expected[self.wrong].norm()), float(self.sheet.settled[self.wrong].norm()))
        message = (
            f"the gradient differs from the sum of what autograd handed over by {float(excess.norm()) / size:.2g} of "
            f"its norm, in {listed(self._names)}. The step does not follow the loss there. Look for code that writes "
            "to .grad during backward or between micro-batches."
        )
        return "unexplained", Finding("batches", message, self._names)
