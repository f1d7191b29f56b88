"""`gradtap check`: train a few steps on an engine beside one process, and say what differs.

With a command after `--`, `check_script` takes over.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from gradtap.cli import check_script, options, values
from gradtap.cli.output import json_text, tell_of_new_files
from gradtap.errors import BadValueError
from gradtap.findings import left_out as verdict
from gradtap.sample import launch
from gradtap.sample.omissions import omissions
from gradtap.sample.outcome import Outcome
from gradtap.sample.plan import ENGINES, Plan
from gradtap.text import plural, printable

_NOT_SETUP = ("changes", "notes", "left_out", "measure", "fixed_scale")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = """gradtap check [--steps N] [--from STEP [--guard]] [--against "COMMAND" | --resumed "COMMAND"]
                     -- COMMAND ...
       gradtap check (FILE | --engine ENGINE) [options]"""
    parser.epilog = "Example: gradtap check -- torchrun --nproc-per-node 2 train.py"
    parser.set_defaults(command=None, usage_error=parser.error)
    what = parser.add_mutually_exclusive_group()
    about = "a DeepSpeed or Accelerate config; the flags below override it"
    what.add_argument("file", nargs="?", type=Path, metavar="FILE", help=about)
    what.add_argument("--config", type=Path, metavar="FILE", help="the same as FILE")
    what.add_argument("--engine", type=options.engine, help=f"one of: {', '.join(ENGINES)}")
    parser.add_argument("--trainer", choices=["transformers"], help="train through that library's Trainer")
    parser.add_argument("--steps", type=values.positive_int, default=3, help="steps to check (default: 3)")
    options.add_arguments(parser, default_precision="the config's, or fp32 (fp16 for gemini)")
    check_script.add_arguments(parser)


def split_command(words: list[str]) -> tuple[list[str], list[str] | None]:
    """Ours, and the user's command. A single word after `--` may also be a config whose name begins with a dash."""
    if "--" not in words:
        return words, None
    ours, command = words[: words.index("--")], words[words.index("--") + 1 :]
    is_config = len(command) == 1 and Path(command[0]).is_file() and not _is_program(Path(command[0]))
    return (words, None) if is_config else (ours, command)


def _is_program(path: Path) -> bool:
    return path.suffix.lower() not in (".json", ".yaml", ".yml") and (
        path.suffix in (".py", ".sh") or os.access(path, os.X_OK)
    )


def make_plan(arguments: argparse.Namespace) -> Plan:
    config = arguments.file or arguments.config
    return options.make_plan(arguments, arguments.engine, config=config, trainer=arguments.trainer)


def main(arguments: argparse.Namespace) -> int:
    if arguments.command is not None:
        return check_script.main(arguments)
    given = (getattr(arguments, name) for name in ("against", "sketch_above", "resumed", "start"))
    if arguments.guard or any(value is not None for value in given):
        raise BadValueError(
            "--against, --resumed, --from, --guard and --sketch-above are for your own command. Put it after --."
        )
    if not (arguments.file or arguments.config or arguments.engine):
        arguments.usage_error("one of the arguments FILE --config --engine is required, or a command after --")
    plan = make_plan(arguments)
    with launch.launcher(plan.ranks, arguments.timeout, arguments.logs) as launcher:
        outcome = launcher.run(plan)
        if launcher.speaks:
            _print(plan, outcome, launcher.new_files, arguments)
    return 2 if outcome.refusal else int(bool(outcome.findings))


def _print(plan: Plan, outcome: Outcome, new_files: list[str], arguments: argparse.Namespace) -> None:
    if outcome.refusal or not arguments.json:
        tell_of_new_files("check", new_files)
    if outcome.refusal:
        raise BadValueError(outcome.refusal)
    print(_as_json(plan, outcome, new_files) if arguments.json else _as_text(plan, outcome, arguments.logs), flush=True)


def _as_json(plan: Plan, outcome: Outcome, new_files: list[str]) -> str:
    return json_text(
        ok=not outcome.findings,
        setup={name: value for name, value in vars(plan).items() if name not in _NOT_SETUP},
        changes=plan.changes,
        notes=_notes(plan),
        ran=outcome.ran,
        steps=outcome.steps,
        findings=outcome.findings,
        new_files=new_files,
        left_out=verdict.as_json(omissions(plan, outcome)),
    )


def _as_text(plan: Plan, outcome: Outcome, logs: Path | None) -> str:
    lines = [f"{outcome.ran or plan.engine}: {plan.describe()}"]
    if plan.changes:
        lines += ["", "Changed to run here:", *(f"  {change}" for change in plan.changes)]
    lines += ["", f"Relative error against one process in fp32 (tolerance {plan.tolerance:g}):"] * bool(outcome.steps)
    for step in outcome.steps:
        messages = ", clipped" * step.clipped + f", after {plural(step.overflows, 'overflow')}" * bool(step.overflows)
        lines.append(f"  step {step.number}: gradient {step.gradient:.1e}, update {step.update:.1e}{messages}")
    lines += ["", *(f"FINDING: {finding.message}" for finding in outcome.findings)]
    if not outcome.findings:
        lines.append("OK: the gradients and the updates agree with one process.")
    if any(finding.kind in ("crash", "hang") for finding in outcome.findings):
        lines.append(f"The ranks' output is in {logs}." if logs else "--logs DIR keeps the ranks' output and stacks.")
    return "\n".join(map(printable, lines + _notes(plan) + verdict.as_lines(omissions(plan, outcome))))


def _notes(plan: Plan) -> list[str]:
    return plan.notes + ["No trainer was checked; --trainer transformers does that."] * (not plan.trainer)
