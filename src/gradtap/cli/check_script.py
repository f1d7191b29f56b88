"""`gradtap check -- COMMAND`: audit a few steps of the user's own script, perhaps against a second command."""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gradtap.cli import values
from gradtap.errors import BadValueError
from gradtap.findings import left_out as verdict
from gradtap.findings.as_json import jsonable
from gradtap.findings.finding import Finding
from gradtap.launch.orders import Orders, recording_of
from gradtap.launch.supervision import Trial, try_out
from gradtap.text import listed, plural, printable
from gradtap.verify import against
from gradtap.verify.against import Against
from gradtap.verify.comparison import TOLERANCES

SKETCH_ABOVE = 50e6

_OWN_LOOP_FLAGS = ("config", "engine", "trainer", "model", "ranks", "device", "accumulation", "batch_size", "clip")

Runner = Callable[[Sequence[str], Orders, Path, float], Trial]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with -- COMMAND, which also takes --steps, --timeout and --json")
    about = "let the script run at full speed up to this step, and look closer at it"
    group.add_argument("--from", dest="start", type=values.step, metavar="STEP", help=about)
    about = "a second command whose gradients must be the same, such as the script on one process"
    group.add_argument("--against", metavar='"COMMAND"', help=f"{about}; --precision or --tolerance says how nearly")
    about = f"compare sketches in place of values, above so many parameters (default: {SKETCH_ABOVE / 1e6:g}M)"
    group.add_argument("--sketch-above", type=values.count, metavar="N", help=about)


@dataclass
class Result:
    trial: Trial
    other: Trial | None = None
    comparison: Against | None = None

    @property
    def error(self) -> str:
        if self.trial.error or self.other is None:
            return self.trial.error
        if self.other.error:
            return f"under --against, {self.other.error}"
        # A fault such as `duplicates` is itself the reason why the commands differ.
        is_explained = self.findings or not (self.comparison and self.comparison.obstacle)
        return (
            "" if is_explained else f"the commands cannot be compared: {self.comparison and self.comparison.obstacle}"
        )

    @property
    def findings(self) -> list[Finding]:
        theirs = self.other.findings if self.other else []
        own_kinds = {finding.kind for finding in self.trial.findings}
        return [
            *self.trial.findings,
            *(self.comparison.findings if self.comparison else ()),
            *(
                dataclasses.replace(finding, message=f"in the other command, {finding.message}")
                for finding in theirs
                if finding.kind not in own_kinds
            ),
        ]

    @property
    def new_files(self) -> list[str]:
        return sorted({*self.trial.new_files, *(self.other.new_files if self.other else ())})

    @property
    def left_out(self) -> dict[str, str]:
        found = self.trial.left_out | (self.comparison.left_out if self.comparison else {})
        if self.comparison and not self.comparison.errors:
            found["the comparison"] = self.comparison.obstacle
        return found


def main(arguments: argparse.Namespace, run: Runner = try_out) -> int:
    result = examine(arguments, run)
    if arguments.json:
        print(_as_json(arguments, result), flush=True)
    elif not result.error or result.findings:
        print(_as_text(result), flush=True)
    if result.new_files and not arguments.json:
        print(f"gradtap check: the job has left new files: {listed(result.new_files, 10)}", file=sys.stderr)
    if result.error:
        print(f"gradtap check: {printable(result.error)}", file=sys.stderr)
    return 2 if result.error else int(bool(result.findings))


def examine(arguments: argparse.Namespace, run: Runner) -> Result:
    second = _second_command(arguments)
    limit = arguments.sketch_above or SKETCH_ABOVE
    orders = Orders(
        audit=True, steps=arguments.steps, trial=True, start=arguments.start, record=bool(second), sketch_above=limit
    )
    with tempfile.TemporaryDirectory(prefix="gradtap-check-", ignore_cleanup_errors=True) as temporary:
        (own := Path(temporary, "own")).mkdir()
        result = Result(run(arguments.command, orders, own, arguments.timeout))
        if second and not result.trial.error and result.trial.steps:
            folders = {name: recording_of(name) for name in result.trial.models}
            steps = {name: against.read_steps(own / folder) for name, folder in folders.items()}
            overflows = {name: [at for at, step in enumerate(steps[name]) if not step.is_finite] for name in steps}
            (other := Path(temporary, "other")).mkdir()
            result.other = run(second, dataclasses.replace(orders, skip=overflows), other, arguments.timeout)
            if not result.other.error:
                tolerance = arguments.tolerance or TOLERANCES.get(arguments.precision)
                # The models are paired in their order, since two scripts may call them differently.
                theirs = map(recording_of, [*result.other.models, *["?"] * len(folders)])
                pairs = {name: (own / folder, other / next(theirs)) for name, folder in folders.items()}
                result.comparison = against.joined({name: against.compare(*pairs[name], tolerance) for name in pairs})
    return result


def _second_command(arguments: argparse.Namespace) -> list[str]:
    """Also refuses the flags that mean nothing here. No shell runs the command, but it may begin with variables."""
    if not arguments.command:
        raise BadValueError("no command to check. Put it after --, as in: gradtap check -- python train.py")
    given = [name for name in (*_OWN_LOOP_FLAGS, "logs") if getattr(arguments, name) is not None]
    if given := given + ["offload"] * arguments.offload:
        raise BadValueError(f"--{given[0].replace('_', '-')} is for check's own loop. Set that in your command.")
    if arguments.file:
        raise BadValueError(f"check takes either a file ({arguments.file}) or a command after --, not both.")
    if arguments.against is None:
        if given := [name for name in ("precision", "tolerance", "sketch_above") if getattr(arguments, name)]:
            raise BadValueError(f"--{given[0].replace('_', '-')} is for a comparison. Pass --against, or leave it out.")
        return []
    try:
        words = shlex.split(arguments.against)
    except ValueError as error:
        raise BadValueError(f"--against cannot be split into words ({error}). Quote it as for a shell.") from error
    if not words:
        raise BadValueError('--against is empty. Pass a command, as in: --against "python train.py"')
    return ["env", *words] if re.match(r"\w+=", words[0]) else words


def _as_json(arguments: argparse.Namespace, result: Result) -> str:
    trial, other, comparison = result.trial, result.other, result.comparison
    found = {
        "format_version": 1,
        "ok": not (result.error or result.findings),
        "error": result.error or None,
        "command": arguments.command,
        **{name: getattr(trial, name) for name in ("ran", "ranks", "parameters")},
        "audited_steps": trial.steps,
        "findings": result.findings,
        "notes": trial.notes,
        "passed": trial.passed,
        "against": None,
        "new_files": result.new_files,
        "left_out": verdict.as_json(result.left_out),
    }
    if other and comparison:
        found["against"] = {
            **{"command": arguments.against, "ran": other.ran, "ranks": other.ranks},
            **{"tolerance": comparison.tolerance, "by_sketches": comparison.by_sketches},
            "steps": [{"number": step, "gradient": error} for step, error in comparison.errors.items()],
        }
    return json.dumps(jsonable(found), indent=2)


def _as_text(result: Result) -> str:
    trial, other, comparison = result.trial, result.other, result.comparison
    lines = [f"{_job(trial)}: audited {plural(trial.steps, 'step')}"] * bool(trial.ran)
    if other and comparison and comparison.errors:
        means = "sketches" if comparison.by_sketches else "values"
        lines += ["", f"Relative error against {_job(other)}, by {means} (tolerance {comparison.tolerance:g}):"]
        lines += [f"  step {step}: gradient {error:.1e}" for step, error in comparison.errors.items()]
    for finding in result.findings:
        lines += ["", f"FINDING {finding}"]
    for note in trial.notes:
        lines += ["", f"NOTE {note}"]
    if not result.findings:
        passed = [*trial.passed, *["the gradient agrees with the other command's"] * bool(comparison)]
        lines += ["", f"OK: {'; '.join(passed) or 'the gradient reaches the step'}."]
    return "\n".join(map(printable, lines + verdict.as_lines(result.left_out)))


def _job(trial: Trial) -> str:
    models = f" in {plural(len(trial.models), 'model')}" * (len(trial.models) > 1)
    return f"{trial.ran} on {plural(trial.ranks, 'rank')}, {plural(trial.parameters, 'parameter')}{models}"
