"""`gradtap check -- COMMAND`: audit a few steps of the user's own script, perhaps against a second command."""

from __future__ import annotations

import argparse
import re
import shlex
import sys

from gradtap.cli import values
from gradtap.cli.output import json_text, tell_of_new_files
from gradtap.errors import BadValueError
from gradtap.findings import left_out as verdict
from gradtap.launch import watchdog
from gradtap.launch.examination import Examination, Result, Runner
from gradtap.launch.orders import Orders
from gradtap.launch.supervision import Trial, try_out
from gradtap.text import plural, printable
from gradtap.verify.comparison import TOLERANCES
from gradtap.verify.recorded import SKETCH_ABOVE

_OWN_LOOP_FLAGS = ("config", "engine", "trainer", "model", "ranks", "device", "accumulation", "batch_size", "clip")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with -- COMMAND, which also takes --steps, --timeout and --json")
    about = "let the script run at full speed up to this step, and look closer at it"
    group.add_argument("--from", dest="start", type=values.step, metavar="STEP", help=about)
    about = "up to that step, skip what `run --guard` skips"
    group.add_argument("--guard", action="store_true", help=f"with --from: {about}")
    about = "a second command whose gradients must be the same, such as the script on one process"
    group.add_argument("--against", metavar='"COMMAND"', help=f"{about}; --precision or --tolerance says how nearly")
    about = "a command that resumes from the first one's checkpoint, and must go on as the first does"
    group.add_argument("--resumed", metavar='"COMMAND"', help=about)
    about = f"compare sketches in place of values, above so many parameters (default: {SKETCH_ABOVE / 1e6:g}M)"
    group.add_argument("--sketch-above", type=values.count, metavar="N", help=about)


def main(arguments: argparse.Namespace) -> int:
    result = examine(arguments, try_out)
    if arguments.json:
        print(_as_json(arguments, result), flush=True)
    elif not result.error or result.findings:
        print(_as_text(result), flush=True)
    if not arguments.json:
        tell_of_new_files("check", result.new_files)
    if result.error:
        print(f"gradtap check: {printable(result.error)}", file=sys.stderr)
    return 2 if result.error else int(bool(result.findings))


def examine(arguments: argparse.Namespace, run: Runner) -> Result:
    _refuse_other_flags(arguments)
    limit = arguments.sketch_above or SKETCH_ABOVE
    start, guard = arguments.start, arguments.guard
    orders = Orders(audit=True, steps=arguments.steps, trial=True, start=start, guard=guard, sketch_above=limit)
    with watchdog.home() as home:
        examination = Examination(run, orders, arguments.timeout, home)
        if arguments.against is not None:
            tolerance = arguments.tolerance or TOLERANCES.get(arguments.precision)
            return examination.against(arguments.command, _words(arguments.against, "--against"), tolerance)
        if arguments.resumed is not None:
            return examination.resumed(arguments.command, _words(arguments.resumed, "--resumed"))
        return examination.alone(arguments.command)


def _refuse_other_flags(arguments: argparse.Namespace) -> None:
    if not arguments.command:
        raise BadValueError("no command to check. Put it after --, as in: gradtap check -- python train.py")
    given = [name for name in (*_OWN_LOOP_FLAGS, "logs") if getattr(arguments, name) is not None]
    if given := given + ["offload"] * arguments.offload:
        raise BadValueError(f"--{given[0].replace('_', '-')} is for check's own loop. Set that in your command.")
    if arguments.file:
        raise BadValueError(f"check takes either a file ({arguments.file}) or a command after --, not both.")
    if arguments.guard and arguments.start is None:
        raise BadValueError("--guard is for the steps before --from. Pass --from STEP, or leave it out.")
    if arguments.against is None:
        if given := [name for name in ("precision", "tolerance", "sketch_above") if getattr(arguments, name)]:
            raise BadValueError(f"--{given[0].replace('_', '-')} is for a comparison. Pass --against, or leave it out.")
    elif arguments.resumed is not None:
        raise BadValueError("--against turns dropout off, which a resume has to repeat. Run --resumed by itself.")


def _words(command: str, flag: str) -> list[str]:
    """No shell runs the command, but it may begin with variables."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise BadValueError(f"{flag} cannot be split into words ({error}). Quote it as for a shell.") from error
    if not words:
        raise BadValueError(f'{flag} is empty. Pass a command, as in: {flag} "python train.py"')
    return ["env", *words] if re.match(r"\w+=", words[0]) else words


def _as_json(arguments: argparse.Namespace, result: Result) -> str:
    trial, other, comparison = result.trial, result.other, result.comparison
    found = {
        "ok": not (result.error or result.findings),
        "error": result.error or None,
        "command": arguments.command,
        **{name: getattr(trial, name) for name in ("ran", "ranks", "parameters")},
        "audited_steps": trial.steps,
        "findings": result.findings,
        "notes": trial.notes,
        "passed": trial.passed,
        "against": None,
        "resumed": None,
        "new_files": result.new_files,
        "left_out": verdict.as_json(result.left_out),
    }
    if other and comparison:
        found["against"] = {
            **{"command": arguments.against, "ran": other.ran, "ranks": other.ranks},
            **{"tolerance": comparison.tolerance, "by_sketches": comparison.by_sketches},
            **{"rounding": comparison.rounding, "fed": comparison.was_fed},
            "steps": [
                {"number": step, "gradient": error, "update": comparison.update_errors.get(step)}
                for step, error in comparison.errors.items()
            ],
        }
    if other and (resume := result.resume):
        ran = {"command": arguments.resumed, "ran": other.ran, "ranks": other.ranks}
        found["resumed"] = {**ran, "joins_at": resume.joins_at, "steps": resume.steps}
    return json_text(**found)


def _as_text(result: Result) -> str:
    trial, other, comparison = result.trial, result.other, result.comparison
    lines = [f"{_job(trial)}: audited {plural(trial.steps, 'step')}"] * bool(trial.ranks)
    if other and comparison and comparison.errors:
        means = "sketches" if comparison.by_sketches else "values"
        means += ", on this command's batches" * comparison.was_fed
        measured = "" if comparison.rounding is None else f", where rounding makes {comparison.rounding:.1e}"
        lines += [
            "",
            f"Relative error against {_job(other)}, by {means} (tolerance {comparison.tolerance:.2g}{measured}):",
        ]
        for step, error in comparison.errors.items():
            update = f", update {comparison.update_errors[step]:.1e}" if step in comparison.update_errors else ""
            lines.append(f"  step {step}: gradient {error:.1e}{update}")
    if other and result.resume and result.resume.joins_at is not None:
        lines += [f"Resumed as {_job(other)}: joins at step {result.resume.joins_at}"]
    for finding in result.findings:
        lines += ["", f"FINDING {finding}"]
    for note in trial.notes:
        lines += ["", f"NOTE {note}"]
    if not result.findings:
        passed = list(dict.fromkeys([*trial.passed, *(other.passed if other and result.resume else ())]))
        if comparison:
            agree = "and the update agree" if comparison.update_errors else "agrees"
            passed.append(f"the gradient {agree} with the other command's")
        if result.resume:
            passed.append(f"the resumed run is the saved one for {plural(result.resume.steps, 'step')}")
        lines += ["", f"OK: {'; '.join(passed)}."]
    return "\n".join(map(printable, lines + verdict.as_lines(result.left_out)))


def _job(trial: Trial) -> str:
    models = f" in {plural(len(trial.models), 'model')}" * (len(trial.models) > 1)
    return f"{trial.ran} on {plural(trial.ranks, 'rank')}, {plural(trial.parameters, 'parameter')}{models}"
