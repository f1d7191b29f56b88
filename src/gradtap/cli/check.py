"""`gradtap check`: train a few steps on an engine beside one process, and say what differs."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from gradtap.cli import options, values, verdict
from gradtap.cli.as_json import jsonable
from gradtap.errors import BadValueError
from gradtap.text import plural, printable
from gradtap.verify.launch import Launcher, Outcome
from gradtap.verify.omissions import omissions
from gradtap.verify.plan import ENGINES, Plan

_NOT_SETUP = ("changes", "notes", "left_out", "measure")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    about = "a DeepSpeed or Accelerate config; the flags below override it"
    what.add_argument("file", nargs="?", type=Path, metavar="FILE", help=about)
    what.add_argument("--config", type=Path, metavar="FILE", help="the same as FILE")
    what.add_argument("--engine", type=options.engine, help=f"one of: {', '.join(ENGINES)}")
    parser.add_argument("--trainer", choices=["transformers"], help="train through that library's Trainer")
    parser.add_argument("--steps", type=values.positive_int, default=3, help="steps to compare (default: 3)")
    options.add_arguments(parser, default_precision="the config's, or fp32 (fp16 for gemini)")


def make_plan(arguments: argparse.Namespace) -> Plan:
    config = arguments.file or arguments.config
    return options.make_plan(arguments, arguments.engine, config=config, trainer=arguments.trainer)


def main(arguments: argparse.Namespace) -> int:
    plan = make_plan(arguments)
    with Launcher(plan.ranks, arguments.timeout, arguments.logs) as launcher:
        outcome = launcher.run(plan)
        if outcome.refusal and launcher.speaks:
            raise BadValueError(outcome.refusal)
        if launcher.speaks:
            print(_as_json(plan, outcome) if arguments.json else _as_text(plan, outcome, arguments.logs), flush=True)
    return 2 if outcome.refusal else int(bool(outcome.findings))


def _as_json(plan: Plan, outcome: Outcome) -> str:
    setup = {name: value for name, value in vars(plan).items() if name not in _NOT_SETUP}
    result = {"format_version": 1, "ok": not outcome.findings, "setup": setup, "changes": plan.changes}
    found = {"ran": outcome.ran, "steps": outcome.steps, "findings": outcome.findings}
    left_out = verdict.as_json(omissions(plan, outcome))
    return json.dumps(jsonable({**result, "notes": _notes(plan), **found, "left_out": left_out}), indent=2)


def _as_text(plan: Plan, outcome: Outcome, logs: Path | None) -> str:
    lines = [f"{outcome.ran or plan.engine}: {plan.describe()}"]
    if plan.changes:
        lines += ["", "Changed to run here:", *(f"  {change}" for change in plan.changes)]
    lines += ["", f"Relative error against one process in fp32 (tolerance {plan.tolerance:g}):"] * bool(outcome.steps)
    for step in outcome.steps:
        remarks = ", clipped" * step.clipped + f", after {plural(step.overflows, 'overflow')}" * bool(step.overflows)
        lines.append(f"  step {step.number}: gradient {step.gradient:.1e}, update {step.update:.1e}{remarks}")
    lines += ["", *(f"FINDING: {finding.message}" for finding in outcome.findings)]
    if not outcome.findings:
        lines.append("OK: the gradients and the updates agree with one process.")
    if any(finding.kind in ("crash", "hang") for finding in outcome.findings):
        lines.append(f"The ranks' output is in {logs}." if logs else "--logs DIR keeps the ranks' output and stacks.")
    return "\n".join(map(printable, lines + _notes(plan) + verdict.as_lines(omissions(plan, outcome))))


def _notes(plan: Plan) -> list[str]:
    return plan.notes + ["No trainer was checked; --trainer transformers does that."] * (not plan.trainer)
