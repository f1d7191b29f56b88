"""Compares each step of an engine with the reference. The first rank does the arithmetic, and tells the others."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from gradtap.api.gradients import Gradients
from gradtap.errors import BadValueError
from gradtap.findings.finding import Finding
from gradtap.text import listed
from gradtap.verify.comparison import Comparison, Pair, Words, causes_from
from gradtap.verify.drivers.base import Driver
from gradtap.verify.exchange import from_each_rank
from gradtap.verify.launch import Outcome, Step
from gradtap.verify.reference import Reference, Tensors
from gradtap.verify.rounding import slacks

MOST_OVERFLOWS = 64  # in a row; enough for a loss scale to come down from 2**32

_GRADIENT = Words("the gradient", "the reference", "these parameters got no gradient")
_UPDATE = Words("the update", "the reference", "these weights never moved")
_MEAN_OF_MEANS = Finding(
    "weighting",
    "the loss is a mean of the micro-batches' means, so a token in a short batch counts for more. The other figures "
    "are against a reference that does the same. Have the model divide its summed loss by num_items_in_batch.",
)


@dataclass(frozen=True)
class Probe:
    """How to train so that faults show.

    Adam divides a wrong factor away, and so does clipping. So Adam runs without momentum and with an `eps` far above
    the gradient, which makes its update proportional to the gradient. And the loss is multiplied so that the gradient's
    norm is below the clipping threshold on odd steps, and above it on even ones.
    """

    clip: float

    @property
    def reaches_clip(self) -> bool:
        return 0 < self.clip <= 10  # larger norms would overflow in fp16

    def norm(self, number: int) -> float:
        return self.clip * (0.5 if number % 2 else 2.5) if self.reaches_clip else 0.5

    @property
    def adam(self) -> dict[str, Any]:
        """An unclipped step moves the weights by a norm of 0.1: far above their rounding, and harmless."""
        return {"lr": 1e3, "betas": (0.0, 0.0), "eps": 1e4 * self.norm(1), "weight_decay": 0.0}

    def clipping(self, norm: float) -> float:
        return min(self.clip / (norm + 1e-6), 1.0) if self.clip else 1.0

    def update(self, gradient: torch.Tensor | None, clipping: float) -> torch.Tensor | None:
        if gradient is None:
            return None
        adam, clipped = self.adam, gradient * clipping
        return torch.as_tensor(-adam["lr"] * clipped / (clipped.abs() + adam["eps"]))


class Verifier:
    """The `Course` that a driver follows. It ends after the planned steps, or after the first with a finding."""

    def __init__(self, driver: Driver, outcome: Outcome, progress: Callable[[str], None]) -> None:
        self._driver, self._plan, self._outcome, self._progress = driver, driver.plan, outcome, progress
        self.probe = Probe(driver.clip)
        self.attempt, self.done = 0, False
        self.most_attempts = self._plan.steps * (MOST_OVERFLOWS + 1)
        self._number, self._overflows = 1, 0
        self._reference: Reference | None = None
        self._previous: Tensors | None = None
        self._seen: tuple[Tensors, Tensors, dict[str, Any]] | None = None
        self._stage = "running the model in one process"

    @property
    def gain(self) -> float:
        return self.probe.norm(self._number) / self._natural_norm

    def prepare(self) -> None:
        """Build the reference, and learn the size of its gradient. All ranks must call it."""
        self._progress(self._stage)
        norm = 0.0
        if self._plan.device == "cuda":
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        if dist.get_rank() == 0:
            if self._plan.device == "cuda":  # the other ranks wait on their GPUs meanwhile
                torch.set_num_threads(max((os.cpu_count() or 2) // 2, 1))
            self._reference = Reference(self._plan, self._driver.workload, lambda: self._progress(self._stage))
            norm = _norm(self._reference.gradient(0, 1.0).values())
        self._natural_norm = float(from_each_rank(norm)[0])
        if not 0 < self._natural_norm < math.inf:
            raise BadValueError(f"the gradient's norm is {self._natural_norm} in one process: nothing to compare with.")

    def verify(self) -> None:
        """All ranks must call it, once the driver has started."""
        grads = self._driver.attach()
        grads.before_step(self._before_step)
        grads.after_step(self._after_step)
        self._announce()
        self._driver.train(self)
        if not self.done:
            self._outcome.findings.append(Finding("zero", f"training ended before the optimizer's step {self._number}"))

    def _announce(self) -> None:
        self._stage = f"checking step {self._number} of {self._plan.steps}"
        self._progress(self._stage)

    def _before_step(self, grads: Gradients) -> None:
        facts = dataclasses.asdict(grads._view.tap.origin())
        self._outcome.ran = f"{facts['engine']} {facts['engine_version']}"
        self._seen = grads.gather(dst=0, device="cpu"), grads.weights.gather(dst=0, device="cpu"), facts

    def _after_step(self, grads: Gradients) -> None:
        after, seen, self._seen = grads.weights.gather(dst=0, device="cpu"), self._seen, None
        counts = False
        if self._reference and seen:
            counts = self._judge(self._reference, *seen, after)
        elif self._reference:
            self._outcome.findings.append(Finding("zero", f"step {self._number} had no gradient to consume"))
        counts, failed = from_each_rank((counts, bool(self._outcome.findings)))[0]
        self.attempt += 1
        self._number, self._overflows = self._number + counts, 0 if counts else self._overflows + 1
        self.done = failed or self._number > self._plan.steps
        if not self.done:
            self._announce()

    def _judge(
        self, reference: Reference, gradient: Tensors, before: Tensors, facts: dict[str, Any], after: Tensors
    ) -> bool:
        """Returns whether the step counts, which one that was rightly skipped for overflow does not."""
        plan, findings, scale = self._plan, self._outcome.findings, float(facts["loss_scale"])
        shapes = {name: parameter.shape for name, parameter in reference.parameters.items()}
        if odd := [name for name, shape in shapes.items() if getattr(before.get(name), "shape", None) != shape]:
            findings.append(Finding("missing", f"the engine does not train these as they are: {listed(odd)}", odd))
            return False
        if plan.precision == "fp16" and _was_skipped(gradient, before, after):
            if self._overflows + 1 >= MOST_OVERFLOWS:
                text = f"{MOST_OVERFLOWS} steps in a row overflowed and were skipped; the loss scale is {scale:g}"
                findings.append(Finding("overflow", text))
            self._previous = None
            return False

        reference.follow(before)
        expected = reference.gradient(self.attempt, self.gain)
        counts = {"the loss scale": scale, "the number of ranks": plan.ranks}
        causes = causes_from({**counts, "the accumulation count": plan.accumulation})
        gradients, weighting = _compared(gradient, expected, plan.tolerance), []
        if _differs(gradients) and self._driver.workload.is_uneven(self.attempt):
            alike = reference.gradient(self.attempt, self.gain, alike=True)
            if not _differs(other := _compared(gradient, alike, plan.tolerance)):
                expected, gradients, weighting = alike, other, [_MEAN_OF_MEANS]
        sample = reference.sample(gradient)
        for finding in gradients.findings(_GRADIENT, causes):
            if finding.kind == "differs":
                found = reference.explain(self.attempt, self.gain, sample, self._previous, finding.parameters)
                finding = found or finding
            findings.append(finding)
        findings += weighting
        self._previous = sample

        norm = _norm(expected.values())
        clipping = self.probe.clipping(norm)
        updates = Comparison(list(self._updates(expected, clipping, before, after)), plan.tolerance)
        of_clipping = {
            "the gradient was not clipped": 1 / clipping,
            "the norm that it was clipped by still holds the loss scale": self.probe.clipping(norm * scale) / clipping,
        }
        # Where the gradient is wrong already, an update that just differs is no news, and clipping is not the cause.
        tiers = causes if findings else [of_clipping, *causes]
        findings += [each for each in updates.findings(_UPDATE, tiers) if each.kind != "differs" or not findings]
        if self._number > 1:
            findings[:] = [dataclasses.replace(f, message=f"on step {self._number}, {f.message}") for f in findings]
        small = gradients.too_small(), updates.too_small()
        self._outcome.steps.append(
            Step(self._number, gradients.worst(), updates.worst(), clipping < 1, self._overflows, *small)
        )
        return True

    def _updates(self, expected: Tensors, clipping: float, before: Tensors, after: Tensors) -> Iterable[Pair]:
        slack = slacks(before, after, self._plan.precision)
        for name, gradient in expected.items():
            old, new = before[name], after[name]
            assert old is not None and new is not None
            yield Pair.of(name, new - old, self.probe.update(gradient, clipping), slack[name])


def _compared(gradient: Tensors, expected: Tensors, tolerance: float) -> Comparison:
    return Comparison([Pair.of(name, gradient[name], expected[name]) for name in expected], tolerance)


def _differs(comparison: Comparison) -> bool:
    return any(finding.kind == "differs" for finding in comparison.findings(_GRADIENT, ()))


def _was_skipped(gradient: Tensors, before: Tensors, after: Tensors) -> bool:
    moved = any(old is not None and not old.equal(after[name]) for name, old in before.items())  # type: ignore[arg-type]
    return not moved and not math.isfinite(_norm(gradient.values()))


def _norm(tensors: Iterable[torch.Tensor | None]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(t, dtype=torch.float64)) for t in tensors if t is not None))
