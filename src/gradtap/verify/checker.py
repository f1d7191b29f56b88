"""The one checker: it compares a recorded step with that of a reference, and explains how they differ."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from gradtap.findings.finding import Finding
from gradtap.ops.save import load
from gradtap.verify.comparison import Comparison, Pair, Words
from gradtap.verify.recorded import Recorded
from gradtap.verify.updates import Updates, is_proportional, update_pairs

Causes = Sequence[Mapping[str, float]]

# How many times the relative drift of the weights may show in the gradient.
_SENSITIVITY = 50


@dataclass
class Compared:
    """The errors are the largest relative ones of any parameter. Small ones could not be told from rounding."""

    norm: float
    """Of the reference's gradient."""
    gradient: float
    small_gradients: list[str]
    findings: list[Finding]
    may_be_rounding: bool
    update: float | None = None
    small_updates: list[str] = field(default_factory=list)
    update_findings: list[Finding] = field(default_factory=list)


class Checker(ABC):
    """It is shown the steps in order. A subclass has the words for the two runs, and knows what may set them apart."""

    gradient_words: Words
    update_words: Words

    def __init__(self, tolerance: float) -> None:
        self.tolerance, self._updates = tolerance, Updates()

    @abstractmethod
    def causes(self, a: Recorded, b: Recorded) -> Causes:
        """What would explain a factor."""

    def update_causes(self, a: Recorded, b: Recorded, step: Compared) -> Causes:
        return self.causes(a, b)

    @abstractmethod
    def weighting(self, a: Recorded, b: Recorded, tolerance: float) -> list[Finding]:
        """If the gradients are made of the same micro-batches, with other weights."""

    def compare(self, a: Recorded, b: Recorded, drift: float = 0.0) -> Compared:
        """`b` is the reference. `drift` is how far the weights have moved apart, relative to their norm."""
        tolerance = self.tolerance + _SENSITIVITY * drift
        gradients = Comparison(gradient_pairs(a, b), tolerance)
        findings = gradients.findings(self.gradient_words, self.causes(a, b))
        if a.is_finite and any(finding.kind != "factor" for finding in findings):
            findings = self.weighting(a, b, tolerance) or findings
        norm = math.hypot(*(pair.reference_norm for pair in gradients.pairs))
        step = Compared(norm, gradients.worst(), gradients.too_small(), findings, gradients.may_be_rounding(findings))
        if not (a.stepped and b.stepped):
            return step
        if is_proportional(a.stepped) and is_proportional(b.stepped):
            updates = Comparison(update_pairs(a.stepped, b.stepped), tolerance)
            step.update, step.small_updates = updates.worst(), updates.too_small()
            step.update_findings = updates.findings(self.update_words, self.update_causes(a, b, step))
        elif not findings:
            step.update, step.small_updates, step.update_findings = self._updates.compare(
                a.stepped, b.stepped, step.small_gradients
            )
        return step


def gradient_pairs(a: Recorded, b: Recorded) -> list[Pair]:
    if a.sketches is None or b.sketches is None:
        assert a.values and b.values
        own, other = load(a.values), load(b.values)
        return [Pair.of(name, own[name], other[name]) for name in a.shapes]
    theirs = dict(zip(b.shapes, b.sketches, strict=True))
    return [Pair.of(name, sketch, theirs[name]) for name, sketch in zip(a.shapes, a.sketches, strict=True)]


def other_shapes(a: Recorded, b: Recorded) -> list[str]:
    """The parameters that one run lacks, or has in another shape."""
    return [name for name in {**a.shapes, **b.shapes} if a.shapes.get(name) != b.shapes.get(name)]


def weights_apart(a: Recorded, b: Recorded) -> torch.Tensor:
    """The distance of each of `a`'s parameters."""
    places = {name: at for at, name in enumerate(b.shapes)}
    return torch.as_tensor((a.weights - b.weights[[places[name] for name in a.shapes]]).norm(dim=1))


def on_every_step(names: Sequence[Sequence[str]]) -> list[str]:
    common = set.intersection(*map(set, names)) if names else set()
    return [name for name in (names[0] if names else ()) if name in common]
