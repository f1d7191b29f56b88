"""Reading `gradients.jsonl`."""

from __future__ import annotations

import codecs
import math
import os
import sys
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from gradtap.errors import BadValueError
from gradtap.findings.finding import Finding
from gradtap.logs.format import FILE_NAME, FORMAT, NAME_LISTS, ORIGIN_KEYS, VERSION, parse, read_header
from gradtap.logs.record import Activation, Largest, Origin, Record
from gradtap.ops.contributions import NoiseScale

_DEPTH = 3
"""How deep logs are sought: jobs, the models of each, and a second watch of one."""
_HISTORY = 100
"""So many records are enough to judge the next."""


class NoStepsError(BadValueError):
    """The log is missing or empty, as it is until a job has finished its first step."""


@dataclass
class Log:
    """One run. A file holds several if a job began anew in the same directory."""

    header: dict[str, Any]
    records: list[Record] = field(default_factory=list)
    """In the order of their steps. Of a step that was recorded twice, the later line counts."""
    latest: dict[str, Any] = field(default_factory=dict)
    """All figures by name, of the highest step whose norm is finite."""
    latest_step: int | None = None
    restarts: list[int] = field(default_factory=list)
    """The steps that the run went back to."""
    abandoned: list[list[Record]] = field(default_factory=list)
    """For each of those, the records up to where the run had come, from some steps before it."""
    damaged: list[int] = field(default_factory=list)
    """The numbers of the lines that could not be read."""


def logs_in(paths: Iterable[Path]) -> list[Path]:
    """Each log once, by the first name that it is given."""
    found: dict[str, Path] = {}
    for path in (path for given in paths for path in _logs_below(given)):
        found.setdefault(os.path.realpath(path / FILE_NAME if os.path.isdir(path) else path), path)  # noqa: PTH112
    return list(found.values())


def _logs_below(path: Path) -> list[Path]:
    """The directory, and those below it that hold a log. `gradtap run` makes one for each of several models."""
    inner = sorted(folder for folder in _folders_in(path, _DEPTH) if os.path.lexists(folder / FILE_NAME))
    return [path] * (not inner or os.path.lexists(path / FILE_NAME)) + inner


def _folders_in(path: Path, depth: int) -> Iterator[Path]:
    """Unlike `Path.glob`, this passes over one that vanishes meanwhile, as an old checkpoint does."""
    _, names, _ = next(os.walk(path), ("", [], []))
    for name in names:
        yield path / name
        if depth > 1:
            yield from _folders_in(path / name, depth - 1)


def read_runs(path: Path) -> list[Log]:
    """Read a log, or the log in a directory. Of each row it keeps the norm, the update and the surprise alone."""
    return LogReader(path).read()


class LogReader:
    """Each `read` goes on where the last one stopped, unless the file has been replaced or cut short."""

    def __init__(self, path: Path, *, growing: bool = False) -> None:
        """In a `growing` log, a last line without its end is not damaged, and is left for the next `read`."""
        self._path, self._growing = path, growing
        self._status: os.stat_result | None = None
        self._offset = self._lines = 0
        self._last_line = 0, b""
        """Its offset and its bytes, which show whether it was amended, or the file emptied and written again."""

    def read(self) -> list[Log]:
        """All runs so far. One that has changed has a new list of `records`."""
        path = self._path
        try:
            if path.is_dir():
                path /= FILE_NAME
            if not path.is_file():
                raise NoStepsError(f"there is no {path}. Pass a directory that gradtap.watch wrote to.")
            with path.open("rb") as file:
                if not self._continues(file):
                    self._start(file, path)
                self._read_lines(file)
        except OSError as error:
            raise BadValueError(f"cannot read {path}: {error.strerror or error}.") from error
        if not (first := self._runs.logs[0]).records:
            cause = f"line {first.damaged[0]} is cut off or damaged" if first.damaged else "wait for the first one"
            raise NoStepsError(f"{path} holds no steps: {cause}.")
        return list(self._runs.logs)

    def _continues(self, file: BinaryIO) -> bool:
        status, (at, line) = os.fstat(file.fileno()), self._last_line
        if not (self._offset and self._status and os.path.samestat(status, self._status)):
            return False
        file.seek(at)
        return status.st_size >= self._offset and file.read(len(line)) == line

    def _start(self, file: BinaryIO, path: Path) -> None:
        self._offset = self._lines = file.seek(0)
        self._status = os.fstat(file.fileno())
        self._runs = _Runs(Log(read_header(file, path) or {}))

    def _read_lines(self, file: BinaryIO) -> None:
        file.seek(self._offset)
        for line in file:
            if self._growing and not line.endswith(b"\n"):
                break
            self._last_line = self._offset, line
            self._offset, self._lines = self._offset + len(line), self._lines + 1
            self._runs.add(line, self._lines)
        self._runs.sort()


class _Runs:
    """A resume goes back to a step in the middle, with the same model. Whatever else goes back is another run."""

    def __init__(self, first: Log) -> None:
        self.logs = [first]
        self._by_step: dict[int, Record] = {}
        self._previous: Record | None = None
        self._is_sorted = True
        self._behind = 0
        """By how many steps the lines' own numbers are too low."""

    def add(self, line: bytes, number: int) -> None:
        parsed, log, self._is_sorted = parse(line), self.logs[-1], False
        if parsed and (parsed.get("format"), parsed.get("version")) == (FORMAT, VERSION):
            return  # there are several headers in logs that were joined with `cat`
        if not parsed and line.removeprefix(codecs.BOM_UTF8).isspace():
            return
        try:
            record = _record(parsed or {}, self._previous)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            log.damaged.append(number)
            return
        self._renumber(record)
        if self._previous and record.step <= self._previous.step:
            if record.step <= min(self._by_step) or record.names != self._by_step.get(record.step, record).names:
                log.records = self._records()
                log, self._by_step = Log({}), {}  # The header describes the run that began the file.
                self.logs.append(log)
            else:
                log.restarts.append(record.step)
                records = [one for one in self._records() if one.step <= self._previous.step]
                log.abandoned.append(records[max(sum(one.step < record.step for one in records) - _HISTORY, 0) :])
        self._by_step[record.step] = self._previous = record
        record.attempt = len(log.restarts)
        if parsed and math.isfinite(record.norm) and record.step >= (log.latest_step or 0):
            log.latest, log.latest_step = parsed["stats"], record.step

    def _renumber(self, record: Record) -> None:
        """An optimizer counts only the steps that it applied, so a job that resumes from its count falls behind."""
        previous, count = self._previous or record, record.resumed_at
        goes_back = record.step + self._behind <= previous.step
        if count != previous.resumed_at and record.step > max(self._by_step):
            self._behind = 0  # It has gone on from a count that this log never reached.
        elif goes_back or count not in (0, previous.resumed_at):
            before = [one for one in self._records() if count and one.step + 1 - one.uncounted <= count]
            behind = before[-1].uncounted if before else 0
            self._behind = behind if record.names == previous.names or record.step + behind > previous.step else 0
        has_new_count = goes_back or (count, record.ahead) != (previous.resumed_at, previous.ahead)
        record.uncounted = (self._behind + record.ahead if has_new_count else previous.uncounted) + (
            not record.is_applied
        )
        record.step += self._behind
        record.discarded = {step + self._behind: count for step, count in record.discarded.items()}

    def sort(self) -> None:
        if not self._is_sorted:
            self.logs[-1].records, self._is_sorted = self._records(), True

    def _records(self) -> list[Record]:
        return [self._by_step[step] for step in sorted(self._by_step)]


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
    record.gap_after, record.error = int(line.get("gap_after", 0)), str(line.get("error", ""))
    record.discarded = {int(step): int(count) for step, count in line.get("discarded", {}).items()}
    record.rescaled = float(line.get("rescaled", 1))
    record.resumed_at, record.ahead = int(line.get("resumed_at", 0)), int(line.get("ahead", 0))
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
