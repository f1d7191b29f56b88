"""How a test job has fared. It travels from the ranks as JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradtap.findings.finding import Finding


@dataclass(frozen=True)
class Step:
    """The worst relative errors of one step."""

    number: int
    gradient: float
    update: float
    clipped: bool
    overflows: int
    small_gradients: Sequence[str] = ()
    """The parameters whose gradient could not be told from rounding."""
    small_updates: Sequence[str] = ()


@dataclass
class Outcome:
    ran: str | None = None
    """The engine and its version, as gradtap found it on the ranks."""
    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    seconds: float | None = None
    peak_bytes: list[int] = field(default_factory=list)
    refusal: str | None = None
    """Why the job could not run, where that is no fault of the engine."""
    bad_input: bool = False
    """Whether the refusal is about the user's model or config, which no other engine would take either."""

    def encode(self) -> str:
        return json.dumps(self, default=vars)

    @classmethod
    def decode(cls, text: str | bytes) -> Outcome:
        outcome = cls(**(fields := json.loads(text)))
        outcome.steps = [Step(**step) for step in fields["steps"]]
        outcome.findings = [Finding(**finding) for finding in fields["findings"]]
        return outcome
