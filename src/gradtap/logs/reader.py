"""Reading `gradients.jsonl`."""

from __future__ import annotations

import codecs
import math
import os
import sys
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from gradtap.errors import BadValueError
from gradtap.findings.finding import Finding
from gradtap.logs.format import FILE_NAME, FORMAT, NAME_LISTS, ORIGIN_KEYS, VERSION, parse, read_header
from gradtap.logs.record import Activation, Largest, Origin, Record
from gradtap.ops.contributions import NoiseScale


@dataclass
class Log:
    """One run. A file holds several if a job began anew in the same directory."""

    path: Path
    header: dict[str, Any]
    records: list[Record] = field(default_factory=list)
    """In the order of their steps. Of a step that was recorded twice, the later line counts."""
    latest: dict[str, Any] = field(default_factory=dict)
    """All figures by name, of the highest step whose norm is finite."""
    latest_step: int | None = None
    restarts: list[int] = field(default_factory=list)
    """The steps that the run went back to."""
    damaged: list[int] = field(default_factory=list)
    """The numbers of the lines that could not be read."""


def logs_in(path: Path) -> list[Path]:
    """The directory, and those in it that hold a log. `gradtap run` makes one for each of several models."""
    inner = sorted(log.parent for log in path.glob(f"*/{FILE_NAME}"))
    return [path] * (not inner or os.path.lexists(path / FILE_NAME)) + inner


def read_runs(path: Path) -> list[Log]:
    """Read a log, or the log in a directory. Of each row it keeps the norm, the update and the surprise alone."""
    try:
        if path.is_dir():
            path /= FILE_NAME
        if not path.is_file():
            raise BadValueError(f"there is no {path}. Pass a directory that gradtap.watch wrote to.")
        with path.open("rb") as file:
            runs = list(_runs(file, Log(path, read_header(file, path) or {})))
    except OSError as error:
        raise BadValueError(f"cannot read {path}: {error.strerror or error}.") from error
    if not runs[0].records:
        cause = f"line {runs[0].damaged[0]} is cut off or damaged" if runs[0].damaged else "wait for the first one"
        raise BadValueError(f"{path} holds no steps: {cause}.")
    return runs


def _runs(file: BinaryIO, log: Log) -> Iterator[Log]:
    """A resume goes back to a step in the middle, with the same model. Whatever else goes back is another run."""
    by_step: dict[int, Record] = {}
    previous = None
    file.seek(0)
    for number, line in enumerate(file, start=1):
        parsed = parse(line)
        if parsed and (parsed.get("format"), parsed.get("version")) == (FORMAT, VERSION):
            continue  # there are several headers in logs that were joined with `cat`
        if not parsed and line.removeprefix(codecs.BOM_UTF8).isspace():
            continue
        try:
            record = _record(parsed or {}, previous)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            log.damaged.append(number)
            continue
        if previous and record.step <= previous.step:
            if record.step <= min(by_step) or record.names != by_step.get(record.step, record).names:
                log.records = [by_step[step] for step in sorted(by_step)]
                yield log
                log, by_step = Log(log.path, {}), {}  # The header describes the run that began the file.
            else:
                log.restarts.append(record.step)
        by_step[record.step] = previous = record
        if parsed and math.isfinite(record.norm) and record.step >= (log.latest_step or 0):
            log.latest, log.latest_step = parsed["stats"], record.step
    log.records = [by_step[step] for step in sorted(by_step)]
    yield log


def _record(line: dict[str, Any], previous: Record | None) -> Record:
    line = {key: value for key, value in line.items() if value is not None}  # pandas writes null for a key left out
    step, stats, scale = line["step"], line["stats"], float(line.get("loss_scale", 1))
    if step != int(step) or not 0 <= step < 2**31:  # pandas writes 3 back as 3.0
        raise ValueError(step)
    names = tuple(stats)
    if previous and names == previous.names:
        names = previous.names  # one copy serves all steps
    norms = array("d", [float(row["norm"]) for row in stats.values()])
    nonfinite, zero, absent = (tuple(map(sys.intern, line.get(key, ()))) for key in NAME_LISTS)
    grouped, clip, gap = bool(line.get("grouped")), float(line.get("clip", 1)), int(line.get("gap", 0))
    record = Record(int(step), float(line["norm"]), names, norms, grouped, scale, nonfinite, zero, absent, clip, gap)
    _read_extras(line, record)
    return record


def _read_extras(line: dict[str, Any], record: Record) -> None:
    record.skipped, rows = str(line.get("skipped", "")), line["stats"].values()
    record.loss, record.lr = float(line["loss"]) if "loss" in line else None, tuple(map(float, line.get("lr", ())))
    record.figures = {sys.intern(name): float(value) for name, value in line.get("figures", {}).items()}
    record.activations = {
        sys.intern(name): Activation(*(float(row[key]) for key in Activation._fields))
        for name, row in line.get("activations", {}).items()
    }
    if origin := line.get("origin"):
        record.origin = _origin(origin)
    if noise := line.get("noise"):
        record.noise = NoiseScale(*(float(noise[key]) for key in ("signal", "noise", "scale")))
    if top := line.get("largest"):
        record.largest = Largest(int(top["rank"]), int(top["micro_batch"]), float(top["norm"]), float(top["usual"]))
    for found in line.get("findings", ()):
        names = tuple(sys.intern(str(name)) for name in found.get("names", ()))
        record.findings += (Finding(str(found["kind"]), str(found["message"]), names),)
    if experts := line.get("experts"):
        record.experts = {sys.intern(name): array("f", map(float, some)) for name, some in experts.items()}
    if any("update" in row for row in rows):
        record.updates = array("f", [float(row.get("update", math.nan)) for row in rows])
    if any("surprise" in row for row in rows):
        record.surprises = array("f", [float(row.get("surprise", math.nan)) for row in rows])


def _origin(found: dict[str, Any]) -> Origin:
    values: list[Any] = [
        unknown if found.get(key) is None else (int if unknown is None else str)(found[key])
        for key, unknown in zip(ORIGIN_KEYS, Origin(), strict=True)
    ]
    return Origin(*values)
