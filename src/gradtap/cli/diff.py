"""`gradtap diff A B`: how the gradients in one file differ from those in another."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradtap.cli import values
from gradtap.cli.output import json_text
from gradtap.errors import BadValueError
from gradtap.findings import left_out as verdict
from gradtap.findings.finding import Finding
from gradtap.ops.save import Saved, load
from gradtap.text import listed, plural, printable, table
from gradtap.verify.comparison import COUNTS, TOLERANCES, Comparison, Pair, Words, causes_between
from gradtap.verify.files import saved_steps

_COLUMNS = {"error": "error", "own_error": "own error", "norm_a": "norm in A", "norm_b": "norm in B"}

_OVERFLOW = "Under a loss scale that may be a routine overflow, whose step is skipped. Start from a lower scale.\n"
_MAY_BE_ROUNDING = (
    "no verdict: at step {} the runs differ by {:.2g}, in no pattern. That is near the tolerance of {:g}, and may be "
    "this model's rounding in 16 bits. `gradtap check --against` measures that; or pass --tolerance."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a", metavar="A", help="the reference: a file from grads.save(...), or a directory from run --save"
    )
    parser.add_argument("b", metavar="B", help="the file or directory to compare with it")
    limit = parser.add_mutually_exclusive_group()
    limit.add_argument("--precision", choices=TOLERANCES, help="the lower one of the two runs (default: as saved)")
    limit.add_argument("--tolerance", type=values.non_negative, help="the relative error to allow")
    parser.add_argument("--top", type=values.positive_int, default=10, help="rows of the table (default: 10)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON, with all parameters")


def main(arguments: argparse.Namespace) -> int:
    a, b = Path(arguments.a), Path(arguments.b)
    tolerance = TOLERANCES.get(arguments.precision) if arguments.tolerance is None else arguments.tolerance
    if a.is_dir() and b.is_dir():
        return _diff_directories(a, b, tolerance, arguments)
    diff = _Diff(load(arguments.a), load(arguments.b), tolerance)
    if arguments.json:
        print(json_text(**diff.as_json()))
    else:
        diff.print(arguments.top)
        print("\n".join(verdict.as_lines(diff.left_out)))
    return int(bool(diff.findings))


class _Diff:
    def __init__(self, a: Saved, b: Saved, tolerance: float | None) -> None:
        usual = max(map(_tolerance_of, (a, b)))
        self._a, self._b = a, b
        self._comparison, self.findings = _compare(a, b, usual if tolerance is None else tolerance)
        self.left_out, pairs = _left_out(a, b, self._comparison), self._comparison.pairs
        sides = enumerate((b, a))
        overflows = [one.metadata["loss_scale"] > 1 and any(pair.nonfinite[at] for pair in pairs) for at, one in sides]
        self._may_overflow, self.overflows = any(overflows), all(overflows)
        """Whether one run has under a loss scale, and whether both have."""
        if tolerance is None and usual > TOLERANCES["fp32"] and self._comparison.may_be_rounding(self.findings):
            raise BadValueError(_MAY_BE_ROUNDING.format(a.metadata["step"], self._comparison.worst(), usual))

    def as_json(self) -> dict[str, Any]:
        comparison = self._comparison
        result = {"ok": not self.findings, "a": self._a.metadata, "b": self._b.metadata}
        limits = {"tolerance": comparison.tolerance, "own_tolerance": comparison.own_tolerance}
        found = {"findings": self.findings, "parameters": [_row(comparison, pair) for pair in comparison.ranked()]}
        return {**result, **limits, **found, "left_out": verdict.as_json(self.left_out)}

    def print(self, top: int) -> None:
        print(f"A: {_describe(self._a)}\nB: {_describe(self._b)}\n")
        if self.findings:
            _print_findings(self._comparison, self.findings, top)
            print(end=_OVERFLOW * self._may_overflow)
        else:
            count, worst = plural(len(self._comparison.pairs), "parameter"), self._comparison.worst()
            print(f"OK: {count} agree, to {worst:.2g} at worst (tolerance {self._comparison.tolerance:g}).")


def _tolerance_of(saved: Saved) -> float:
    """TF32 has the digits of fp16. An older file does not say what it was computed in."""
    precision = str(saved.metadata.get("precision", "fp32"))
    return TOLERANCES.get("fp16" if precision == "tf32" else precision, TOLERANCES["fp32"])


def _diff_directories(a: Path, b: Path, tolerance: float | None, arguments: argparse.Namespace) -> int:
    """Step by step, until one differs. From then on the runs have other weights, so their gradients must differ."""
    of_a, of_b = saved_steps(a), saved_steps(b)
    for directory, files in ((a, of_a), (b, of_b)):
        if not files and (models := _models_in(directory)):
            raise BadValueError(f"{directory} holds several models. Pass one of {listed(models)}, and its like.")
        if not files:
            raise BadValueError(
                f"{directory} has no saved steps. Pass a directory from `gradtap run --save`, or a file."
            )
    if not (shared := [step for step in of_a if step in of_b]):
        raise BadValueError(
            f"A has the steps {listed(list(of_a))} and B has {listed(list(of_b))}, with none in common. To compare two "
            "of them, pass their files."
        )
    diffs, overflows = dict[int, _Diff](), list[int]()
    for step in shared:
        if (diff := _Diff(load(of_a[step]), load(of_b[step]), tolerance)).overflows:
            overflows.append(step)
            continue
        diffs[step] = diff
        if diff.findings:
            break
    if not diffs:
        raise BadValueError("all the steps overflowed in both runs. Save more with --steps, or lower the loss scale.")
    findings = [dataclasses.replace(one, step=step) for step, diff in diffs.items() for one in diff.findings]
    left_out = {f"step {step}": "it is in only one directory" for step in sorted({*of_a} ^ {*of_b})}
    left_out |= {f"step {step}": "the runs have parted by then" for step in shared if step not in diffs}
    left_out |= {f"step {step}": "it overflowed in both runs, and was skipped" for step in overflows}
    left_out |= dict.fromkeys([*_models_in(a), *_models_in(b)], "pass it by itself")
    left_out |= {what: why for diff in diffs.values() for what, why in diff.left_out.items()}
    if arguments.json:
        steps = [{"step": step, **diff.as_json()} for step, diff in diffs.items()]
        print(json_text(ok=not findings, findings=findings, steps=steps, left_out=verdict.as_json(left_out)))
    else:
        for at, diff in enumerate(diffs.values()):
            print(end="\n" * bool(at))
            diff.print(arguments.top)
        print("\n".join(verdict.as_lines(left_out)))
    return int(bool(findings))


def _models_in(directory: Path) -> list[str]:
    return [str(path) for path in sorted(directory.glob("*/")) if saved_steps(path)]


def _print_findings(comparison: Comparison, findings: Sequence[Finding], top: int) -> None:
    ranked, tolerance = comparison.ranked(), comparison.tolerance
    if wrong := [_row(comparison, pair) for pair in ranked if comparison.is_wrong(pair)]:
        cells = [[printable(row["name"]), *(f"{row[key]:.3g}" for key in _COLUMNS)] for row in wrong[:top]]
        print(table([["parameter", *_COLUMNS.values()], *cells]))
        limits = f"{tolerance:g}, or {comparison.own_tolerance:g} on their own scale"
        print(f"{len(wrong)} of {len(ranked)} are beyond the tolerance of {limits}.\n")
    for finding in findings:
        print(f"FINDING: {finding.message}")
    enough = next((name for name, limit in TOLERANCES.items() if comparison.agrees_within(limit)), None)
    if enough and {finding.kind for finding in findings} == {"differs"}:
        print(f"Rounding in {enough} would explain that. If either run used it, pass --precision {enough}.")


def _left_out(a: Saved, b: Saved, comparison: Comparison) -> dict[str, str]:
    compared = {pair.name for pair in comparison.pairs}
    empty = [pair.name for pair in comparison.pairs if not (pair.norm or pair.reference_norm or any(pair.nonfinite))]
    return {
        **dict.fromkeys([name for name in (*a, *b) if name not in compared], "not in both files with one shape"),
        **dict.fromkeys(empty, "all zeros or without a gradient in both files"),
        **dict.fromkeys(comparison.too_small(), "too small beside the largest tensor to be told from rounding"),
        "other steps, the optimizer, and parameters that were not saved": "the files do not hold them",
        "whether the runs had the same weights and data": "the files do not record it",
    }


def _row(comparison: Comparison, pair: Pair) -> dict[str, Any]:
    norms = {"norm_a": pair.reference_norm, "norm_b": pair.norm}
    return {"name": pair.name, "error": comparison.error(pair), **norms, "own_error": comparison.own_error(pair)}


def _compare(a: Saved, b: Saved, tolerance: float) -> tuple[Comparison, list[Finding]]:
    findings, pairs, shapes = [], [], {}
    for label, names in (("B", [name for name in a if name not in b]), ("A", [name for name in b if name not in a])):
        if names:
            findings.append(Finding("missing", f"missing from {label}: {listed(names)}", names))
    for name in (name for name in a if name in b):
        reference, value = a[name], b[name]
        if reference is not None and value is not None and reference.shape != value.shape:
            shapes[name] = f"{name} ({list(reference.shape)} in A, {list(value.shape)} in B)"
        else:
            pairs.append(Pair.of(name, value, reference))
    if shapes:
        findings.append(Finding("shape", f"the shapes differ: {listed(list(shapes.values()))}", list(shapes)))
    comparison = Comparison(pairs, tolerance)
    words = Words("B", "A", "B is all zeros or has no gradient, unlike A")
    return comparison, findings + comparison.findings(words, causes_between(a.metadata, b.metadata, ("A", "B")))


def _describe(saved: Saved) -> str:
    facts = saved.metadata
    counts = ", ".join(f"{noun} {facts[key]:g}" for key, noun in COUNTS.items())
    precision = f", in {facts['precision']}" if "precision" in facts else ""
    source = f"{facts['engine']} {facts['engine_version']}"
    return printable(f"{saved.path}: {facts['kind']} of {source}, step {facts['step']}, {counts}{precision}")
