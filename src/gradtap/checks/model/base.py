"""What a check of the model and the loss is, and what it is given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradtap.catching import reason_of
from gradtap.checks.base import AuditedStep
from gradtap.findings.verdict import Verdict
from gradtap.step.tap import Tap
from gradtap.trace.events import Observer
from gradtap.trace.flow import Flow
from gradtap.trace.origins import Origins
from gradtap.trace.tracer import Tracer


class Trace(NamedTuple):
    """What all checks of a process share."""

    verdict: Verdict
    tracer: Tracer
    flow: Flow
    origins: Origins
    looks_closer: bool
    """Whether the user has named the step to begin at."""


class TracedStep(NamedTuple):
    tap: Tap
    audited: AuditedStep | None
    """None in a probe, and where the audit could not see the step."""
    shared: Sequence[Any]
    """What `share` has returned on each rank."""
    is_last: bool
    """Whether the audit ends with it."""

    @property
    def rank(self) -> int:
        return self.tap.binding.ranks.rank


class ModelCheck(Observer):
    """One is made in each process. It needs no other rank: what any of them finds goes into the verdict."""

    priority = 50
    """The lowest is judged first, and probes first."""
    subject: str
    """What it checks, for the list of what was left out."""
    probes_compiled = False
    """Whether its probe is of what the script compiles. Any other runs with the compiler off."""
    most_probes = 1
    ends_with: int | None = None
    """The micro-batch with whose backward its probe ends the trial, if the script must not see that gradient."""

    def __init__(self, trace: Trace) -> None:
        self.verdict, self.trace, self.tracer = trace.verdict, trace, trace.tracer
        self.left_out: dict[str, str] = {}
        self.wants_probe = False
        """Set it to get a step of its own after the audit, in which it may change anything."""
        self.is_probing, self.probes = False, 0

    def step_begins(self, tap: Tap) -> None:
        """The gradient is complete, and the weights are those that forward had."""

    def share(self) -> Any:
        """After a step: a JSON value, for `judge` on all ranks."""

    def judge(self, step: TracedStep) -> None:
        """After a step: tell the verdict what is found. This must not communicate."""

    def conclude(self, step: TracedStep, verdict: Verdict) -> None:
        """After `judge`: what is found if this step is the last. Any may be, so it changes nothing but `verdict`."""

    def failed(self, error: Exception) -> None:
        self.left_out[self.subject] = reason_of(error)
