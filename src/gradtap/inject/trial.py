"""Inside a process under `gradtap check`: report after each step, and halt once there have been enough."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import time
from dataclasses import dataclass

from gradtap.inject import notes
from gradtap.inject.orders import Orders
from gradtap.step.tap import Tap
from gradtap.text import plural
from gradtap.verify.audit.auditor import Audit
from gradtap.verify.comparison import Finding

SPARE_STEPS = 40
"""How many steps may overflow or be skipped. A loss scale that starts at 2**32 takes about half as many to settle."""

_GRACE = 15.0


@dataclass
class _Model:
    engine: str
    ranks: int
    parameters: int
    audits: list[Audit]
    """A model that gets another optimizer is attached anew."""
    steps_seen: int = 0

    @property
    def steps(self) -> int:
        return sum(audit.steps for audit in self.audits)


_models: dict[int, _Model] = {}
_findings: list[Finding] = []
"""Those that were made without an attachment."""


def step_ended(number: int, tap: Tap, audit: Audit) -> None:
    """`number` tells the process's models apart."""
    model = _models.setdefault(number, _Model(tap.engine.name, tap.binding.ranks.size, len(tap.catalog.trainable), []))
    model.audits += [audit] * (audit not in model.audits)
    model.steps_seen += 1
    steps = Orders.received().steps
    # One more step settles what the last one has only made suspect.
    has_enough = model.steps > steps or (model.steps == steps and not audit.has_doubts)
    report(done=has_enough or model.steps_seen >= steps + SPARE_STEPS)


def found(finding: Finding) -> None:
    """For a fault that leaves nothing to attach to."""
    _findings.append(finding)
    report(done=True)


def report(*, done: bool) -> None:
    models = list(_models.values())
    findings = list(_findings)
    left_out: dict[str, str] = {}
    for at, model in enumerate(models, start=1):
        label = f" of model {at} ({plural(model.parameters, 'parameter')})" * (len(models) > 1)
        for audit in model.audits:
            findings += audit.findings
            left_out |= {what + label: why for what, why in audit.unchecked.items()}
    result = {
        "done": done,
        "ran": " and ".join(dict.fromkeys(model.engine for model in models)),
        "ranks": max((model.ranks for model in models), default=0),
        "parameters": sum(model.parameters for model in models),
        "steps": max((model.steps for model in models), default=0),
        "findings": list(map(dataclasses.asdict, findings)),
        "left_out": left_out,
    }
    if done:
        sys.stdout.flush()
        sys.stderr.flush()
    if notes.speaks():
        notes.note(notes.RESULT, json.dumps(result))
    if done:
        halt()


def halt() -> None:
    """The script must not go on to evaluate or to save. The command ends it, unless it is on another node."""
    time.sleep(_GRACE)
    os._exit(0)
