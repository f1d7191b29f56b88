"""Running the commands of one `gradtap check`, and putting what they found together."""

from __future__ import annotations

import dataclasses
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gradtap.findings.finding import Finding, prefixed
from gradtap.launch.files.overlay import Overlay
from gradtap.launch.orders import BATCHES, INDICES, Orders, recording_of
from gradtap.launch.supervision import Trial
from gradtap.verify import against, resume
from gradtap.verify.against import Against, Feeding
from gradtap.verify.recorded import read_steps
from gradtap.verify.resume import Resume

Runner = Callable[[Sequence[str], Orders, Path, float], Trial]


@dataclass
class Result:
    trial: Trial
    other: Trial | None = None
    comparison: Against | None = None
    resume: Resume | None = None
    flag: str = "--against"
    """The one that has given the other command."""

    @property
    def error(self) -> str:
        if self.trial.error or self.other is None:
            return self.trial.error
        if self.other.error and not (self.resume and self.resume.obstacle):
            return f"under {self.flag}, {self.other.error}"
        if self.findings:  # A fault such as `duplicates` is itself the reason why the commands differ.
            return ""
        if self.resume and self.resume.obstacle:
            return f"the resume cannot be checked: {self.resume.obstacle}"
        obstacle = (self.comparison.obstacle or self._other_models) if self.comparison else ""
        return obstacle and f"the commands cannot be compared: {obstacle}"

    @property
    def _other_models(self) -> str:
        own, theirs = len(self.trial.models), len(self.other.models if self.other else ())
        return f"the second command trains {theirs} models, and the first only {own}." * (theirs > own)

    @property
    def findings(self) -> list[Finding]:
        own_kinds = {finding.kind for finding in self.trial.findings}
        theirs = [one for one in (self.other.findings if self.other else ()) if one.kind not in own_kinds]
        which = "other" if self.flag == "--against" else "resumed"
        return [
            *self.trial.findings,
            *(finding for part in (self.comparison, self.resume) if part for finding in part.findings),
            *prefixed(theirs, f"in the {which} command, "),
        ]

    @property
    def new_files(self) -> list[str]:
        if self.resume and self.other and not self.other.error:  # The two share their files, and it may remove some.
            return self.other.new_files
        return sorted({*self.trial.new_files, *(self.other.new_files if self.other else ())})

    @property
    def left_out(self) -> dict[str, str]:
        found = dict(self.trial.left_out)
        for part in filter(None, (self.comparison, self.resume, self.resume and self.other)):
            found |= part.left_out
        if self.comparison and not self.comparison.errors:
            found["the comparison"] = self.comparison.obstacle
        if self.resume and self._other_models:
            found["the resume of the further models"] = self._other_models.removesuffix(".")
        return found


class Examination:
    def __init__(self, run: Runner, orders: Orders, timeout: float, home: Path) -> None:
        """Each trial gets a folder in `home` for its notes."""
        self._run, self._orders, self._timeout, self._home = run, orders, timeout, home

    def alone(self, command: Sequence[str]) -> Result:
        return Result(self._try(command)[0])

    def against(self, command: Sequence[str], second: Sequence[str], tolerance: float | None) -> Result:
        """The second command keeps its own data unless that turns out to be other, since a fault may lie there."""
        trial, own = self._try(command, record=True)
        result = Result(trial)
        if trial.error or not trial.steps:
            return result
        steps = {name: read_steps(own / recording_of(name)) for name in trial.models}
        overflows = {name: [at for at, step in enumerate(steps[name]) if not step.is_finite] for name in steps}
        names = [next(iter(some[0].shapes)) for some in steps.values() if some]
        for fed in _feedings(result, batches := own / BATCHES):
            indices, tensors = str(batches) * (fed == "indices"), str(batches) * (fed == "tensors")
            other, folder = self._try(second, record=True, skip=overflows, indices=indices, feed=tensors, names=names)
            if result.other:
                other.new_files = result.other.new_files = sorted({*result.other.new_files, *other.new_files})
            if other.error and result.comparison:
                result.comparison.obstacle += f" When it was fed this one's, {other.error}" * (fed == "tensors")
                continue
            result.other = other
            if other.error:
                break
            folders = _paired(trial, own, other, folder)
            each = {name: against.compare(*pair, tolerance, fed) for name, pair in folders.items()}
            earlier, result.comparison = result.comparison, against.joined(each)
            if earlier and (why := earlier.left_out.get(against.FURTHER_INPUTS)):
                result.comparison.left_out[against.FURTHER_INPUTS] = f"{why}, so the other command was given this one's"
            if not (result.comparison.wants_samples or result.comparison.wants_noise) or trial.findings:
                break
        return result

    def resumed(self, command: Sequence[str], second: Sequence[str]) -> Result:
        files = Overlay(token := secrets.token_hex(4).upper())
        try:
            trial, own = self._try(command, states=True, files=token, probes=False)
            result = Result(trial, flag="--resumed")
            if trial.error or not trial.steps:
                return result
            written = [*trial.new_files, *files.changed_files()]
            result.other, other = self._try(second, states=True, files=token, start=None)
        finally:
            files.clean_up()
        if result.other.error and not written:  # It has most likely failed to open what is not there.
            result.resume = Resume(obstacle=resume.no_checkpoint(trial.steps))
        elif not result.other.error:
            folders = _paired(trial, own, result.other, other)
            result.resume = resume.joined({name: resume.compare(*pair, written) for name, pair in folders.items()})
        return result

    def _try(self, command: Sequence[str], **changes: object) -> tuple[Trial, Path]:
        folder = Path(tempfile.mkdtemp(dir=self._home))
        orders = dataclasses.replace(self._orders, **changes)  # type: ignore[arg-type]
        return self._run(command, orders, folder, self._timeout), folder


def _feedings(result: Result, batches: Path) -> Iterator[Feeding]:
    """From the least that the second command can be given to the most, by what `result` has shown meanwhile."""
    yield ""
    if result.comparison and result.comparison.wants_samples and any(batches.glob(INDICES)):
        yield "indices"
    yield "tensors"


def _paired(first: Trial, own: Path, second: Trial, other: Path) -> dict[str, tuple[Path, Path]]:
    """The models' recordings, in their order, since two scripts may call them differently."""
    theirs = map(recording_of, [*second.models, *["?"] * len(first.models)])
    return {name: (own / recording_of(name), other / next(theirs)) for name in first.models}
