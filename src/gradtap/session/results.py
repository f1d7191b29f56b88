"""What a trial has found in each model, put together as the result that it sends to its command."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from gradtap.checks.model.nonfinite import KIND as NONFINITE
from gradtap.findings.finding import Finding, in_the_training, of_model, prefixed
from gradtap.findings.verdict import Verdict
from gradtap.launch.orders import Orders
from gradtap.monitors.auditing import Audit
from gradtap.text import listed

_NO_STEP = "their optimizer took no step in that time. Raise --steps, or have it begin sooner"

_MOST_LOCAL_STEPS = 16
"""How many more steps ranks that have parted get, to average their weights."""


@dataclass
class Model:
    name: str
    engine: str
    ranks: int
    parameters: list[str]
    first_step: int
    audits: list[Audit] = dataclasses.field(default_factory=list)
    """A model that gets another optimizer is attached anew."""
    steps_seen: int = 0
    is_overtaken: bool = False
    """Whether another model came to the step given by `--from` first. This one may have finished long before."""

    @property
    def steps(self) -> int:
        return sum(audit.steps for audit in self.audits)

    def has_enough(self, steps: int) -> bool:
        """One more step settles what the last one has only made suspect."""
        audit = self.audits[-1]
        return self.steps >= steps + (_MOST_LOCAL_STEPS if audit.may_withdraw else audit.wants_next_step)

    def is_missed(self, steps: int) -> bool:
        """Whether nothing can be said of it. An early step is no sample of a model that has changed since."""
        if self.is_overtaken and not self.steps_seen:
            return False
        return bool(self.parameters) and (not self.steps or (self.steps < steps and bool(self.audits[-1].refusal)))

    def unaudited(self) -> str:
        if self.steps:
            return self.audits[-1].refusal.removesuffix(".")
        reasons = (why for audit in self.audits for what, why in audit.unchecked.items() if " at step " in what)
        return "; ".join(dict.fromkeys(reasons)) or "all its steps were skipped" if self.steps_seen else _NO_STEP


def of_audits(
    known: Collection[Model], findings: Sequence[Finding], waiting: Sequence[str], orders: Orders, *, has_ended: bool
) -> dict[str, Any]:
    """`findings` were made without an attachment, and `waiting` are parameters whose optimizers have yet to step."""
    models = [model for model in known if model.steps_seen]
    findings, notes = list(findings), list[Finding]()
    for model in models:
        words = in_the_training(model.name, len(models))
        for audit in model.audits:
            findings += prefixed(audit.findings, words)
            notes += prefixed(audit.notes, words)
    unaudited = _unaudited(known, orders.steps) | (_unsettled(models) if has_ended else {})
    first = min((model.first_step for model in known if not model.is_overtaken), default=0)
    if orders.start is not None and first > orders.start:
        unaudited[f"step {orders.start}"] = f"the job begins at step {first}. Resume it from an earlier checkpoint"
    return {
        "ran": " and ".join(dict.fromkeys(model.engine for model in models)),
        "ranks": max((model.ranks for model in models), default=0),
        "parameters": sum(len(model.parameters) for model in models),
        "models": [model.name for model in models],
        "steps": min((model.steps for model in models if model.steps), default=0),
        "findings": list(map(dataclasses.asdict, findings)),
        "notes": list(map(dataclasses.asdict, notes)),
        "passed": _passed_by_all(models),
        "left_out": _left_out(models) | _overtaken(known, orders.start),
        "unaudited": unaudited | ({listed(waiting): _NO_STEP} if waiting else {}),
    }


def _passed_by_all(models: Sequence[Model]) -> list[str]:
    each = [[what for audit in model.audits for what in audit.passed] for model in models if model.steps]
    return [what for what in dict.fromkeys(each[0]) if all(what in own for own in each)] if each else []


def _left_out(models: Sequence[Model]) -> dict[str, str]:
    return {
        what + of_model(model.name, len(models)): why
        for model in models
        for audit in model.audits
        for what, why in audit.unchecked.items()
    }


def _overtaken(known: Collection[Model], start: int | None) -> dict[str, str]:
    return {
        f"step {start} of {model.name or 'the first model'}": "another model got there first, and this one "
        + ("was audited at earlier steps" if model.steps else "took no step that could be audited")
        for model in known
        if model.is_overtaken
    }


def _unaudited(known: Collection[Model], steps: int) -> dict[str, str]:
    return {
        ("the later steps" if model.steps else listed(model.parameters))
        + f" of {model.name}" * bool(model.name): model.unaudited()
        for model in known
        if model.is_missed(steps) and (model.steps_seen or model.audits[-1].is_active)
    }


def _unsettled(models: Sequence[Model]) -> dict[str, str]:
    return {
        f"the step after the last{of_model(model.name, len(models))}": why
        for model in models
        if model.steps and (why := model.audits[-1].unsettled)
    }


def with_verdict(audited: dict[str, Any], verdict: Verdict) -> dict[str, Any]:
    """The audit's result, and that of the checks of the model."""
    findings: list[dict[str, Any]] = [*audited["findings"], *map(dataclasses.asdict, verdict.findings)]
    result: dict[str, Any] = audited | {
        "findings": sorted(findings, key=lambda finding: finding["step"] or 0),
        "notes": [*audited["notes"], *map(dataclasses.asdict, verdict.notes)],
        "passed": [*audited["passed"], *verdict.passed],
        "left_out": audited["left_out"] | verdict.unchecked,
    }
    if verdict.has(NONFINITE):  # That says why the audit has covered so little.
        result["left_out"] = result["unaudited"] = {}
    return result


def of_all_ranks(results: list[dict[str, Any]]) -> dict[str, Any]:
    """The command takes whichever rank's result comes first, and only some may know of a step or a model."""
    joined = dict(results[0])
    for key in "findings", "notes":
        joined[key] = next((result[key] for result in results if result[key]), [])
    for key in "left_out", "unaudited":
        joined[key] = {what: why for result in results for what, why in result[key].items()}
    return joined
