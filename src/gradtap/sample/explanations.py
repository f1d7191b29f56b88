"""What may set an engine apart from the reference, whose batches and clipping are known."""

from __future__ import annotations

import torch

from gradtap.findings.finding import Finding
from gradtap.record.terms import fitted
from gradtap.sample.plan import Plan
from gradtap.sample.probe import Probe
from gradtap.verify.checker import Causes, Checker, Compared
from gradtap.verify.comparison import Words, causes_from, name_factor, times
from gradtap.verify.recorded import Recorded
from gradtap.verify.weighting import in_words

_MEAN_OF_MEANS = Finding(
    "weighting",
    "the loss is a mean of the micro-batches' means, so a token in a short batch counts for more. Have the model "
    "divide its summed loss by num_items_in_batch.",
)


class EngineChecker(Checker):
    gradient_words = Words("the gradient", "the reference", "these parameters got no gradient")
    update_words = Words("the update", "the reference", "these weights never moved")

    def __init__(self, plan: Plan, probe: Probe) -> None:
        super().__init__(plan.tolerance)
        self._plan, self._probe = plan, probe
        self.shares: list[float] = []
        """Of the step that comes next. See `Workload.shares`."""

    def causes(self, a: Recorded, b: Recorded) -> Causes:
        counts = {"the loss scale": float(a.origin.loss_scale), "the number of ranks": self._plan.ranks}
        return causes_from({**counts, "the accumulation count": self._plan.accumulation})

    def update_causes(self, a: Recorded, b: Recorded, step: Compared) -> Causes:
        """Where the gradient is wrong already, clipping is not the cause."""
        right, scaled = (self._probe.clipping(step.norm * scale) for scale in (1, float(a.origin.loss_scale)))
        of_clipping = {
            "the gradient was not clipped": 1 / right,
            "the norm that it was clipped by still holds the loss scale": scaled / right,
        }
        return [*[of_clipping] * (not step.findings), *self.causes(a, b)]

    def weighting(self, a: Recorded, b: Recorded, tolerance: float) -> list[Finding]:
        shape, closeness = (self._plan.accumulation, self._plan.ranks), max(2 * tolerance, 0.01)
        if b.terms is None or len(b.terms) != len(self.shares):
            return []
        if (fit := fitted(b.terms.view(*shape, -1), a.checksum, tolerance)) is None:
            return []
        if (text := in_words(fit[0], closeness)) is None:
            return []
        alike = fit[0] * torch.tensor(self.shares, dtype=torch.float64).view(shape)
        if in_words(alike, closeness):
            return [Finding("batches", text, list(a.shapes))]
        factor, cause = name_factor(float(alike.mean()), self.causes(a, b), tolerance)
        message = f"the gradient is {times(factor)} the reference" + f": {cause}" * bool(cause)
        return [*[Finding("factor", message, list(a.shapes), factor)] * (abs(factor - 1) > closeness), _MEAN_OF_MEANS]
