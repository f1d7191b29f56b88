"""`gradtap diff A B`: how the gradients in one file differ from those in another."""

from __future__ import annotations

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any

from gradtap.cli import values, verdict
from gradtap.cli.as_json import jsonable
from gradtap.ops.save import Saved, load
from gradtap.text import listed, plural, printable, table
from gradtap.verify.comparison import TOLERANCES, Comparison, Finding, Pair, Words, causes_from

_COUNTS = {"world_size": "world size", "accumulation": "accumulation count", "loss_scale": "loss scale"}
_COLUMNS = {"error": "error", "own_error": "own error", "norm_a": "norm in A", "norm_b": "norm in B"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="a file from grads.save(...), taken as the reference")
    parser.add_argument("b", metavar="B", help="the file to compare with it")
    limit = parser.add_mutually_exclusive_group()
    limit.add_argument("--precision", choices=TOLERANCES, default="fp32", help="the lower one of the two runs")
    limit.add_argument("--tolerance", type=values.non_negative, help="the relative error to allow")
    parser.add_argument("--top", type=values.positive_int, default=10, help="rows of the table (default: 10)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON, with all parameters")


def main(arguments: argparse.Namespace) -> int:
    a, b = load(arguments.a), load(arguments.b)
    tolerance = TOLERANCES[arguments.precision] if arguments.tolerance is None else arguments.tolerance
    comparison, findings = _compare(a, b, tolerance)
    ranked, left_out = comparison.ranked(), _left_out(a, b, comparison)
    if arguments.json:
        rows = [_row(comparison, pair) for pair in ranked]
        result = {"format_version": 1, "ok": not findings, "a": a.metadata, "b": b.metadata, "tolerance": tolerance}
        found = {"own_tolerance": comparison.own_tolerance, "findings": findings, "parameters": rows}
        print(json.dumps(jsonable({**result, **found, "left_out": verdict.as_json(left_out)}), indent=2))
        return int(bool(findings))

    print(f"A: {_describe(a)}\nB: {_describe(b)}\n")
    if findings:
        _print_findings(comparison, findings, arguments.top)
    else:
        worst = comparison.worst()
        print(f"OK: {plural(len(ranked), 'parameter')} agree, to {worst:.2g} at worst (tolerance {tolerance:g}).")
    print("\n".join(verdict.as_lines(left_out)))
    return int(bool(findings))


def _print_findings(comparison: Comparison, findings: Sequence[Finding], top: int) -> None:
    ranked, tolerance = comparison.ranked(), comparison.tolerance
    if wrong := [_row(comparison, pair) for pair in ranked if comparison.is_wrong(pair)]:
        cells = [[printable(row["name"]), *(f"{row[key]:.3g}" for key in _COLUMNS)] for row in wrong[:top]]
        print(table([["parameter", *_COLUMNS.values()], *cells]))
        limits = f"{tolerance:g}, or {comparison.own_tolerance:g} on their own scale"
        print(f"{len(wrong)} of {len(ranked)} are beyond the tolerance of {limits}.\n")
    for finding in findings:
        print(f"FINDING: {finding.message}")
    enough = next((name for name, limit in TOLERANCES.items() if _agree(comparison.pairs, limit)), None)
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


def _agree(pairs: Sequence[Pair], tolerance: float) -> bool:
    return not any(map(Comparison(pairs, tolerance).is_wrong, pairs))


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
    return comparison, findings + comparison.findings(words, _causes(a.metadata, b.metadata))


def _causes(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[dict[str, float]]:
    counts, ratios = {}, {}
    for key, noun in _COUNTS.items():
        of_a, of_b = a[key] or 1, b[key] or 1
        if of_a == of_b:
            counts[f"the {noun}"] = of_a
        else:
            counts |= {f"the {noun} of A": of_a, f"the {noun} of B": of_b}
            ratios[f"the ratio of the {noun}s"] = of_b / of_a
    single = causes_from(counts)
    return [*single[:2], *causes_from(ratios), *single[2:]]


def _describe(saved: Saved) -> str:
    facts = saved.metadata
    counts = ", ".join(f"{noun} {facts[key]:g}" for key, noun in _COUNTS.items())
    source = f"{facts['engine']} {facts['engine_version']}"
    return printable(f"{saved.path}: {facts['kind']} of {source}, step {facts['step']}, {counts}")
