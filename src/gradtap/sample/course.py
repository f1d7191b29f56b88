"""Has each step of an engine recorded, audited, and compared with the reference's. The first rank does the last."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from gradtap.api.attach import attach
from gradtap.api.gradients import Gradients
from gradtap.errors import BadValueError
from gradtap.findings.finding import Finding
from gradtap.monitors.auditing import Audit
from gradtap.sample.drivers.base import Driver
from gradtap.sample.exchange import from_each_rank
from gradtap.sample.explanations import EngineChecker
from gradtap.sample.outcome import Outcome, Step
from gradtap.sample.probe import Probe
from gradtap.sample.reference import Reference
from gradtap.text import listed
from gradtap.verify.checker import other_shapes
from gradtap.verify.recorded import SKETCH_ABOVE, Recorded
from gradtap.verify.recording import Recording

MOST_OVERFLOWS = 64  # in a row; enough for a loss scale to come down from 2**32


class _Steps(Recording):
    """Holds the last one."""

    def __init__(self, grads: Gradients, folder: Path) -> None:
        super().__init__(grads._view.tap, SKETCH_ABOVE)
        self._folder, self._taken_count = folder, 0
        self.error: Exception | None = None
        folder.mkdir()

    def folder(self, *, is_update: bool) -> contextlib.AbstractContextManager[Path]:
        for path in [] if is_update else list(self._folder.iterdir()):
            path.unlink()
        return contextlib.nullcontext(self._folder)

    def failed(self, error: Exception) -> None:
        self.error = self.error or error

    def take(self) -> Recorded | None:
        """None if no step has been noted down since the last call, and on all ranks but the first."""
        if self.error:
            raise self.error
        is_new, self._taken_count = self.count > self._taken_count, self.count
        return Recorded.read(self._folder, self.count - 1) if is_new and dist.get_rank() == 0 else None


class Verification:
    """The `Course` that a driver follows. It ends after the planned steps, or after the first with a finding."""

    def __init__(self, driver: Driver, outcome: Outcome, progress: Callable[[str], None], folder: Path) -> None:
        self._driver, self._plan, self._outcome, self._progress = driver, driver.plan, outcome, progress
        self.probe, self._folder = Probe(driver.clip, driver.plan.fixed_scale), folder
        self.attempt, self.done = 0, False
        self.most_attempts = self._plan.steps * (MOST_OVERFLOWS + 1)
        self._number, self._overflows = 1, 0
        self._checker = EngineChecker(self._plan, self.probe)
        self._reference: tuple[Reference, _Steps] | None = None
        self._stage = "running the model in one process"

    @property
    def gain(self) -> float:
        return self.probe.norm(self._number) / self._natural_norm

    def prepare(self) -> None:
        """Build the reference, and learn the size of its gradient. All ranks must call it."""
        self._progress(self._stage)
        norm, alone = 0.0, dist.new_group([0], backend="gloo")
        if self._plan.device == "cuda":
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        if isinstance(alone, dist.ProcessGroup):
            if self._plan.device == "cuda":  # the other ranks wait on their GPUs meanwhile
                torch.set_num_threads(max((os.cpu_count() or 2) // 2, 1))
            one = Reference(self._plan, self._driver.workload, self.probe.adam, lambda: self._progress(self._stage))
            norm = one.natural_norm()
            grads = attach(one.model, one.optimizer, scaler=torch.amp.GradScaler(enabled=False), group=alone)
            self._reference = one, _Steps(grads, self._folder / "reference")
        self._natural_norm = float(from_each_rank(norm)[0])
        if not 0 < self._natural_norm < math.inf:
            raise BadValueError(f"the gradient's norm is {self._natural_norm} in one process: nothing to compare with.")

    def verify(self) -> None:
        """All ranks must call it, once the driver has started."""
        grads = self._driver.attach()
        self._steps = _Steps(grads, self._folder / "engine")
        self._audit = Audit(grads._view, 1, patient=True, tell=lambda finding: None)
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
        origin, weights = grads._view.tap.origin(), grads.weights.gather(dst=0, device="cpu")
        self._outcome.ran = f"{origin.engine} {origin.engine_version}"
        if self._reference:
            self._reference[0].follow(weights)

    def _after_step(self, grads: Gradients) -> None:
        counts, seen, findings = False, self._steps.take(), self._outcome.findings
        if self._reference and not seen:
            findings.append(Finding("zero", f"step {self._number} had no gradient to consume"))
        elif self._reference and seen and not self._has_overflowed(seen):
            counts, prefix = True, f"on step {self._number}, " * (self._number > 1)
            found = self._judge(seen, *self._reference)
            findings += [dataclasses.replace(one, message=prefix + one.message, step=None) for one in found]
        elif seen and self._overflows + 1 >= MOST_OVERFLOWS:
            text = f"{MOST_OVERFLOWS} steps in a row overflowed and were skipped"
            findings.append(Finding("overflow", f"{text}; the loss scale is {float(seen.origin.loss_scale):g}"))
        counts, failed = from_each_rank((counts, bool(findings)))[0]
        self.attempt += 1
        self._number, self._overflows = self._number + counts, 0 if counts else self._overflows + 1
        self.done = failed or self._number > self._plan.steps
        if not self.done:
            self._announce()

    def _has_overflowed(self, seen: Recorded) -> bool:
        """Whether the engine has rightly skipped the step."""
        return (
            self._plan.precision == "fp16" and not seen.is_finite and not (seen.stepped and seen.stepped.update.any())
        )

    def _judge(self, seen: Recorded, reference: Reference, its_steps: _Steps) -> list[Finding]:
        reference.step(self.attempt, self.gain, self.probe.clip)
        expected = its_steps.take()
        assert expected is not None
        if odd := other_shapes(seen, expected):
            return [Finding("missing", f"the engine does not train these as they are: {listed(odd)}", odd)]
        self._checker.shares = self._driver.workload.shares(self.attempt)
        step = self._checker.compare(seen, expected)
        assert step.update is not None
        figures = step.gradient, step.update, self.probe.clipping(step.norm) < 1, self._overflows
        self._outcome.steps.append(Step(self._number, *figures, step.small_gradients, step.small_updates))
        # Where the gradient is wrong already, an update that just differs is no news.
        found = step.findings + [one for one in step.update_findings if one.kind != "differs" or not step.findings]
        # The audit may know why. Ranks with equal samples are the factory's doing.
        audited = [one for one in self._audit.findings if one.kind != "duplicates"]
        return audited if audited and all(one.kind == "differs" for one in found) else found
