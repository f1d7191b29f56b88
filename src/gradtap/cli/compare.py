"""`gradtap compare`: each engine's step time, memory and check, measured here or estimated for other hardware."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field

from gradtap.cli import options, values
from gradtap.cli.output import json_text, tell_of_new_files
from gradtap.errors import BadValueError, UnsupportedError
from gradtap.findings import left_out as verdict
from gradtap.sample import launch
from gradtap.sample.estimate import HEADROOM, LEAVES_OUT, engines_in, estimate, recommend
from gradtap.sample.omissions import omissions
from gradtap.sample.outcome import Outcome
from gradtap.sample.plan import ENGINES, Plan
from gradtap.text import format_bytes, plural, printable, table

_TIE = 1.05  # step times or peaks this close are within the noise of a few steps


@dataclass
class Row:
    engine: str
    status: str
    """passed, finding, out of memory, or not run."""
    detail: str = ""
    seconds: float | None = None
    peak_bytes: list[int] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    left_out: list[dict[str, str]] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--engines", type=_engines, metavar="A,B", help=f"default: all that are installed, of {', '.join(ENGINES)}")
    add("--steps", type=values.positive_int, default=5, help="steps to time (default: 5)")
    options.add_arguments(parser, default_precision="bf16")
    add = parser.add_argument_group("for hardware that is not at hand").add_argument
    add("--estimate", action="store_true", help="run nothing, and work memory and traffic out by formula")
    add("--params", type=values.count, help="the number of parameters, such as 2e9 or 500M")
    add("--gpus", type=values.positive_int, help="the number of GPUs")
    add("--memory", type=values.nbytes, help="of each GPU, such as 80GB")


def main(arguments: argparse.Namespace) -> int:
    arguments.precision = arguments.precision or "bf16"
    unused = ("model", "offload", "ranks", "device") if arguments.estimate else ("params", "gpus", "memory")
    if given := [f"--{name}" for name in unused if getattr(arguments, name)]:
        raise BadValueError(f"{given[0]} has no meaning {'with' if arguments.estimate else 'without'} --estimate.")
    return _estimate(arguments) if arguments.estimate else _measure(arguments)


def _engines(text: str) -> list[str]:
    return list(dict.fromkeys(map(options.engine, text.split(","))))


def _measure(arguments: argparse.Namespace) -> int:
    names = arguments.engines or [name for name, kind in ENGINES.items() if options.is_installed(kind.package)]
    plans: dict[str, Plan] = {}
    rows: dict[str, Row] = {}
    for name in names:
        try:
            plans[name] = plan = options.make_plan(arguments, name)
            plan.measure, plan.steps = arguments.steps, 2
        except UnsupportedError as error:
            rows[name] = Row(name, "not run", str(error))
    if not plans:
        raise UnsupportedError(rows[names[0]].detail)
    first = next(iter(plans.values()))
    with launch.launcher(first.ranks, arguments.timeout, arguments.logs) as launcher:
        for name, plan in plans.items():
            rows[name] = _row(plan, outcome := launcher.run(plan))
            if outcome.bad_input:  # the same for every engine
                break
        if launcher.speaks:
            tell_of_new_files("compare", launcher.new_files)
        refused = outcome.bad_input or all(row.status == "not run" for row in rows.values())
        if refused and launcher.speaks:
            raise BadValueError(outcome.refusal)
        if launcher.speaks:
            _print_measured(first, [rows[name] for name in names], arguments.json)
    statuses = {row.status for row in rows.values()}
    return 2 if refused else int("finding" in statuses or "passed" not in statuses)


def _row(plan: Plan, outcome: Outcome) -> Row:
    status, detail = "passed", ""
    if outcome.refusal:
        status, detail = "not run", outcome.refusal
    elif outcome.findings:
        status = "out of memory" if outcome.findings[0].kind == "memory" else "finding"
        detail = outcome.findings[0].message
    left_out = [] if outcome.refusal else verdict.as_json(omissions(plan, outcome))
    return Row(plan.engine, status, detail, outcome.seconds, outcome.peak_bytes, plan.changes, left_out)


def _recommendation(rows: list[Row]) -> tuple[str | None, str]:
    passed = {row.engine: (row.seconds or 0.0, max(row.peak_bytes)) for row in rows if row.status == "passed"}
    if not passed:
        return None, "none, as no engine passed"
    fastest = min(seconds for seconds, _ in passed.values())
    close = [name for name, (seconds, _) in passed.items() if seconds <= _TIE * fastest]
    best, smallest = (min(names, key=lambda name: passed[name][1]) for names in (close, list(passed)))
    why = "the fastest that passed" if len(close) == 1 else f"the smallest of the {len(close)} that tie for fastest"
    why = why if len(passed) > 1 else "the only one that passed"
    saves = passed[best][1] > _TIE * passed[smallest][1]
    return best, f"{best}, {why}" + (f"; {smallest} needs the least memory" if saves else "")


def _print_measured(plan: Plan, rows: list[Row], as_json: bool) -> None:
    best, why = _recommendation(rows)
    if as_json:
        print(json_text(estimate=False, setup=plan.describe(), rows=rows, recommendation=best), flush=True)
        return
    cells = [["engine", "step time", "peak memory per rank", "check"]]
    for row in rows:
        seconds = "-" if row.seconds is None else f"{row.seconds * 1e3:.1f} ms"
        peak = format_bytes(max(row.peak_bytes)) if row.peak_bytes else "-"
        cells.append([row.engine, seconds, peak, printable(row.status + f": {row.detail}" * bool(row.detail))])
    lines = [f"Measured: {plan.describe()}", "", table(cells, left=(0, 3)), "", f"Recommended: {why}."]
    if plan.device == "cpu":
        lines.append("These are CPU figures, and memory is the growth of the process. They do not carry over to GPUs.")
    if not plan.model:
        lines.append("The built-in model is tiny, so this shows the engines' overhead alone. Pass yours with --model.")
    lines += dict.fromkeys(f"Changed to run here: {change}" for row in rows for change in row.changes)
    print("\n".join(lines + verdict.as_lines(_left_out(rows))), flush=True)


def _left_out(rows: list[Row]) -> dict[str, str]:
    """What only some engines left out carries their names."""
    ran = [row for row in rows if row.left_out]
    merged = {}
    for item in (item for row in ran for item in row.left_out):
        engines = [row.engine for row in ran if item in row.left_out]
        merged[item["what"] + f" under {', '.join(engines)}" * (len(engines) < len(ran))] = item["why"]
    return merged


def _estimate(arguments: argparse.Namespace) -> int:
    if missing := [f"--{name}" for name in ("params", "gpus", "memory") if getattr(arguments, name) is None]:
        raise BadValueError(f"--estimate needs {' and '.join(missing)}, as in: --params 2e9 --gpus 8 --memory 80GB")
    precision, accumulation, memory = arguments.precision, arguments.accumulation or 1, arguments.memory
    if wrong := [name for name in arguments.engines or () if name not in engines_in(precision)]:
        raise BadValueError(f"{wrong[0]} does not run in {precision}. Leave it out, or change --precision.")
    names = arguments.engines or engines_in(precision)
    rows = [estimate(name, arguments.params, arguments.gpus, precision, accumulation) for name in names]
    best = [row.engine for row in recommend(rows, memory)]
    if arguments.json:
        inputs = {"parameters": arguments.params, "gpus": arguments.gpus, "memory": memory, "precision": precision}
        found = [{**vars(row), "state": row.state, "fits": row.state <= memory} for row in rows]
        result = {"rows": found, "recommendation": best, "leaves_out": LEAVES_OUT}
        print(json_text(estimate=True, **inputs, accumulation=accumulation, **result))
        return 0

    cells = [["engine", "weights", "gradients", "optimizer", "state", "left", "sent a step"]]
    for row in rows:
        left = format_bytes(memory - row.state) if row.state <= memory else "does not fit"
        sizes = map(format_bytes, (row.weights, row.gradients, row.optimizer, row.state))
        cells.append([row.engine, *sizes, left, format_bytes(row.traffic)])
    hardware = f"{plural(arguments.gpus, 'GPU')} of {format_bytes(memory)}"
    print(f"ESTIMATE, by formula and for each GPU; nothing was run. {arguments.params:,.0f} parameters on {hardware},")
    print(f"{precision}, AdamW, {plural(accumulation, 'micro-batch')} a step.\n\n{table(cells)}\n")
    room = f"{1 - HEADROOM:.0%} of the memory free"
    if best:
        print(f"Recommended: {' or '.join(best)}: the least traffic of those that leave {room}.")
    else:
        print(f"None leaves {room}. Take more GPUs, or offload the optimizer.")
    print("\n".join(["It leaves out:", *(f"  {item}" for item in LEAVES_OUT)]))
    return 0
