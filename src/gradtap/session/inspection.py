"""Running the checks of the model and the loss: beside the audit, and then in steps of their own, the probes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradtap.checks import all_checks
from gradtap.checks.base import AuditedStep
from gradtap.checks.model.base import ModelCheck, Trace, TracedStep
from gradtap.checks.model.nonfinite import NonFinite
from gradtap.findings.finding import Finding
from gradtap.findings.verdict import Verdict
from gradtap.session.calls import ModuleCalls
from gradtap.step.callbacks import Handle
from gradtap.step.tap import Tap
from gradtap.trace.events import Observer
from gradtap.trace.flow import Flow
from gradtap.trace.origins import Origins
from gradtap.trace.tracer import Tracer

THE_MODEL = "the model and the loss"


class Inspection:
    def __init__(self, calls: ModuleCalls, looks_closer: bool) -> None:
        self._calls, self._own, self.tracer = calls, Verdict(), Tracer()
        self.trace = Trace(self._own, self.tracer, Flow(self.tracer), Origins(self.tracer), looks_closer)
        self._checks = [check(self.trace) for check in all_checks(ModelCheck)]
        self.observers: list[Observer] = []
        """Others, which are shown every step."""
        self._active: Sequence[ModelCheck] = self._checks
        self.has_begun = self._has_traced = self._has_run_eagerly = False
        self._wanted: set[int] = set()
        """The checks that want a probe on some rank, by their places in the list."""
        self._under_way = ""
        self.verdict = Verdict()
        """What all ranks have found."""
        self.conclusion = Verdict()
        """What they would find besides, if the script were to end after the last step."""

    def begin(self, step: int) -> None:
        if not self.has_begun:
            self.has_begun, self.tracer.micro_batch, self._own.step = True, 0, step
            self._start(self._checks, is_eager=self.trace.looks_closer)

    def follow(self, tap: Tap) -> None:
        self.tracer.names.follow(tap)
        Handle((tap.callbacks.announced, lambda: self._step_begins(tap)))
        Handle((tap.callbacks.cleared, self.tracer.gradient_cleared))

    def add(self, check: ModelCheck) -> None:
        """For one that only some trials have. All ranks must add it, before the first step."""
        self._checks.append(check)
        self._checks.sort(key=lambda one: one.priority)

    def _start(self, checks: Sequence[ModelCheck], *, is_eager: bool) -> None:
        self._active = checks
        shared = [self.trace.flow, self.trace.origins] if checks is self._checks else []
        self.tracer.start([*self.observers, *shared, *checks], is_eager=is_eager)
        self._calls.trace(self.tracer if self.tracer.is_on else None)

    def _step_begins(self, tap: Tap) -> None:
        self.tracer.end_forward()
        for check in self._active if self.has_begun else ():
            with self.tracer.excusing(check):
                check.step_begins(tap)

    def step_ended(self, tap: Tap, step: int, audited: AuditedStep | None, *, is_last: bool) -> None:
        """Collective."""
        self._own.begin(step)
        (conclusion := self._own if is_last else Verdict()).begin(step)
        traced, self.tracer.passes = self.tracer.passes, 0
        ranks = tap.binding.ranks
        shared: list[Any] = [[None] * len(self._active)] * ranks.size
        shared[ranks.rank] = [self._excused(check, check.share) for check in self._active]
        try:
            shared = from_each_rank(tap, shared[ranks.rank])
        finally:  # Where a rank has run out of input, the others must not take this step for a part of the next.
            for at, check in enumerate(self._active):
                seen = TracedStep(tap, audited, [one[at] for one in shared], is_last)
                self._excused(check, check.judge, seen)
                self._excused(check, check.conclude, seen, conclusion)
            for part in self.tracer, self.trace.flow, self.trace.origins:
                part.step_ended()
        self._own.unchecked |= {what: why for check in self._checks for what, why in check.left_out.items()}
        own = {
            "verdict": self._own.as_json(),
            "conclusion": conclusion.as_json(),
            "wanted": [at for at, check in enumerate(self._checks) if check.wants_probe],
            "traced": bool(traced),
            "compiles": self.tracer.compiles,
        }
        self.conclusion, self._own.step = Verdict(), step + 1  # A check may tell of the next forward at once.
        for theirs in from_each_rank(tap, own):
            self._take_over(theirs)
        if self._active is self._checks:
            self._start(self._checks, is_eager=False)

    def of_unfinished_step(self, rank: int) -> Finding | None:
        """None in a probe, which may spoil the loss."""
        check = next((one for one in self._active if isinstance(one, NonFinite)), None)
        return check.of_unfinished_step(rank) if check else None

    def _take_over(self, theirs: dict[str, Any]) -> None:
        self.verdict.take_over(theirs["verdict"])
        self.conclusion.take_over(theirs["conclusion"])
        self._wanted.update(theirs["wanted"])
        self._has_traced |= theirs["traced"]
        self.tracer.compiles |= theirs["compiles"]

    @property
    def _waiting(self) -> list[ModelCheck]:
        wanted = (self._checks[at] for at in sorted(self._wanted))
        return [check for check in wanted if check.probes < check.most_probes]

    @property
    def pending(self) -> list[str]:
        """What the probes that are still to come would check."""
        eager = [THE_MODEL] * (self.tracer.compiles and not self._has_traced and not self._has_run_eagerly)
        return eager + [check.subject for check in self._waiting]

    @property
    def unfinished(self) -> list[str]:
        """That, and what the probe that is under way checks."""
        return [*filter(None, [self._under_way]), *self.pending]

    @property
    def is_probe_over(self) -> bool:
        """After a backward."""
        return any(one.is_probing and one.ends_with == self.tracer.micro_batch - 1 for one in self._active)

    def begin_probe(self) -> bool:
        """False if none is left. A script that compiles is traced only now, when running out of memory loses little."""
        if not (pending := self.pending):
            if not self._has_traced:
                self.verdict.unchecked[THE_MODEL] = "no forward of a module was seen with its backward"
            return False
        self._under_way = pending[0]
        if pending[0] == THE_MODEL:
            self._has_run_eagerly = True
            self._start(self._checks, is_eager=True)
            return True
        check = self._waiting[0]
        for other in self._checks:
            other.is_probing = other is check
        check.probes += 1
        self._start([check], is_eager=not check.probes_compiled)
        return True

    def _excused(self, check: ModelCheck, method: Callable[..., Any], *args: Any) -> Any:
        with self.tracer.excusing(check):
            return method(*args)
        return None


def from_each_rank(tap: Tap, value: object) -> list[Any]:
    """Collective."""
    with tap.monitors_call("the checks of the trial") as call:
        pass
    return call.ranks.from_each(value)
