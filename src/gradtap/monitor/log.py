"""The file `gradients.jsonl`: a header line, then a line a step. docs/monitoring.md describes the format."""

from __future__ import annotations

import codecs
import contextlib
import functools
import itertools
import json
import math
import os
import sys
import time
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from gradtap.errors import BadValueError
from gradtap.monitor.record import Audited, Largest, Record
from gradtap.ops.contributions import NoiseScale
from gradtap.ops.histograms import Histogram
from gradtap.ops.plain import plain
from gradtap.ops.statistics import UNCOUNTED, Stat

FILE_NAME = "gradients.jsonl"
FORMAT, VERSION = "gradtap.gradients", 1

_HEADER_START = f'{{"format":"{FORMAT}",'.encode()
_LONGEST_HEADER = 1 << 16
_NAME_LISTS = ("nonfinite", "zero", "absent")

_compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_quoted = functools.lru_cache(maxsize=1 << 16)(_compact)


# Lines


def format_step(
    record: Record, stats: Mapping[str, Stat], ratios: Mapping[str, float], histograms: Mapping[str, Histogram]
) -> str:
    """One step's line. It is put together as text, since `json` would write 17 digits, and NaN without quotes."""
    rows = []
    for at, (name, stat) in enumerate(stats.items()):
        if math.isfinite(stat.norm):
            figures = (
                f'"norm":{stat.norm:.8g},"mean":{stat.mean:.5g},"std":{stat.std:.5g},'
                f'"min":{stat.min:.5g},"max":{stat.max:.5g}'
            )
        else:
            figures = ",".join(
                f'"{key}":{_number(getattr(stat, key))}' for key in ("norm", "mean", "std", "min", "max")
            )
            figures += "" if stat.nonfinite == UNCOUNTED else f',"nonfinite":{stat.nonfinite}'
        if name in ratios:
            figures += f',"ratio":{_number(ratios[name])}'
        if record.updates and not math.isnan(record.updates[at]):
            figures += f',"update":{_number(record.updates[at], 5)}'
        if record.surprises and not math.isnan(record.surprises[at]):
            figures += f',"surprise":{_number(record.surprises[at], 5)}'
        if name in histograms:
            figures += f',"histogram":{_compact(_sparse(histograms[name]))}'
        rows.append(f'{_quoted(name)}:{{{figures},"zeros":{stat.zeros},"numel":{stat.numel}}}')
    line = f'{{"step":{record.step},"norm":{_number(record.norm)},"time":{time.time():.3f}'
    if record.loss_scale != 1:
        line += f',"loss_scale":{_number(record.loss_scale)}'
    if record.clip != 1:
        line += f',"clip":{_number(record.clip)}'
    if record.gap:
        line += f',"gap":{record.gap}'
    if record.grouped:
        line += ',"grouped":true'
    for key in _NAME_LISTS:
        if names := getattr(record, key):
            line += f',"{key}":{_compact(names)}'
    return f'{line}{_extras(record)},"stats":{{{",".join(rows)}}}}}\n'


def _extras(record: Record) -> str:
    """The keys that only some watches write."""
    found = {
        "skipped": record.skipped,
        "noise": record.noise and record.noise.to_json(),
        "largest": record.largest and plain(record.largest._asdict()),
        "findings": [finding._asdict() for finding in record.findings],
    }
    extras = "".join(f',"{key}":{_compact(value)}' for key, value in found.items() if value)
    if record.experts:
        lists = (f"{_quoted(name)}:[{','.join(_number(x, 5) for x in some)}]" for name, some in record.experts.items())
        extras += f',"experts":{{{",".join(lists)}}}'
    return extras


def _number(value: float, digits: int = 10) -> str:
    return f"{value:.{digits}g}" if math.isfinite(value) else f'"{json.dumps(value)}"'


def _sparse(histogram: Histogram) -> dict[str, dict[str, int]]:
    """The bins that are not empty, each under the power of two at its upper edge."""
    lowest = round(math.log2(Histogram.edges[1]))
    sides = {"negative": histogram.negative, "positive": histogram.positive}
    return {side: {str(at): n for at, n in enumerate(counts, lowest) if n} for side, counts in sides.items()}


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        parsed = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _read_header(file: BinaryIO, path: Path) -> dict[str, Any] | None:
    """None if the file ends before the header does. Raises if it is something else than a log of this version."""
    line = file.readline(_LONGEST_HEADER)
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise BadValueError(f"{path} is in UTF-16, and a gradient log is in UTF-8. Convert it, or move it away.")
    if not line.endswith(b"\n") and _HEADER_START.startswith(line[: len(_HEADER_START)]) and not _parse(line):
        return None
    while line.removeprefix(codecs.BOM_UTF8).isspace():
        line = file.readline(_LONGEST_HEADER)
    header = _parse(line)
    if header is None or header.get("format") != FORMAT:
        raise BadValueError(
            f"{path} is not a gradient log: its first line is not the header that gradtap.watch writes."
        )
    if header.get("version") != VERSION:
        raise BadValueError(
            f"{path} has format version {header.get('version')!r}, and this gradtap knows version {VERSION}. "
            "If a newer gradtap wrote it, upgrade."
        )
    return header


# Writing


class LogWriter:
    """Opens the file anew for each line, so there is nothing to close, and the log may be moved away mid-run."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / FILE_NAME
        self._left: os.stat_result | None = None
        """The file as the last line left it."""

    def require_ours(self) -> None:
        """Raise if something else is in the log's place. What cannot be looked at is left to `append`."""
        directory = self.path.parent
        with contextlib.suppress(OSError):
            if directory.exists() and not directory.is_dir():
                raise BadValueError(f"{directory} is a file. Pass a directory, for watch to put {FILE_NAME} in.")
            if self.path.is_dir() or self.path.is_fifo():
                raise BadValueError(f"{self.path} is not a regular file. Choose another directory.")
            if self.path.is_file():
                with self.path.open("rb") as file:
                    try:
                        _read_header(file, self.path)
                    except BadValueError as error:
                        raise BadValueError(f"{error} It is left as it is; choose another directory.") from None

    def append(self, line: str, facts: Mapping[str, object]) -> None:
        """Add a whole line or nothing. `facts` go into the header, if the file is new."""
        self.require_ours()
        if self._has_other_writer():
            self._move_aside()
        if not self.path.parent.is_dir():
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b", buffering=0) as file:
            end = _mend_tail(file)
            if not end:
                line = f"{_compact({'format': FORMAT, 'version': VERSION, **facts})}\n{line}"
            data = memoryview(line.encode())
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(end)
                raise
            finally:
                self._left = os.fstat(file.fileno())

    def _has_other_writer(self) -> bool:
        if self._left is None or not self.path.is_file():
            return False
        now = self.path.stat()
        return os.path.samestat(now, self._left) and now.st_size > self._left.st_size

    def _move_aside(self) -> None:
        """Of two writers, the one that notices gives way. Making the directory claims it, also between processes."""
        for number in itertools.count(2):
            with contextlib.suppress(FileExistsError):
                (directory := self.path.parent / f"watch-{number}").mkdir()
                self.path, self._left = directory / FILE_NAME, None
                return


def _mend_tail(file: BinaryIO) -> int:
    """Drop what a kill left of a last line, or end the line if it is whole. Returns the new size."""
    size = start = file.seek(0, os.SEEK_END)
    reach = 1  # nearly always, the last byte settles it
    while start:
        reach = min(reach, start)
        start = file.seek(start - reach)
        if (newline := file.read(reach).rfind(b"\n")) >= 0:
            start += newline + 1
            break
        reach = 1 << 16
    if start == size:
        return size
    file.seek(start)
    return size + file.write(b"\n") if _parse(file.read()) else file.truncate(start)


# Reading


@dataclass
class Log:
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


def read_log(path: Path) -> Log:
    """Read a log, or the log in a directory. Of each row it keeps the norm, the update and the surprise alone."""
    try:
        if path.is_dir():
            path /= FILE_NAME
        if not path.is_file():
            raise BadValueError(f"there is no {path}. Pass a directory that gradtap.watch wrote to.")
        with path.open("rb") as file:
            log = Log(path, _read_header(file, path) or {})
            _read_steps(file, log)
    except OSError as error:
        raise BadValueError(f"cannot read {path}: {error.strerror or error}.") from error
    if not log.records:
        cause = f"line {log.damaged[0]} is cut off or damaged" if log.damaged else "wait for the first one"
        raise BadValueError(f"{path} holds no steps: {cause}.")
    return log


def _read_steps(file: BinaryIO, log: Log) -> None:
    by_step: dict[int, Record] = {}
    previous = None
    file.seek(0)
    for number, line in enumerate(file, start=1):
        parsed = _parse(line)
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
            log.restarts.append(record.step)
        by_step[record.step] = previous = record
        if parsed and math.isfinite(record.norm) and record.step >= (log.latest_step or 0):
            log.latest, log.latest_step = parsed["stats"], record.step
    log.records = [by_step[step] for step in sorted(by_step)]


def _record(line: dict[str, Any], previous: Record | None) -> Record:
    line = {key: value for key, value in line.items() if value is not None}  # pandas writes null for a key left out
    step, stats, scale = line["step"], line["stats"], float(line.get("loss_scale", 1))
    if step != int(step) or not 0 <= step < 2**31:  # pandas writes 3 back as 3.0
        raise ValueError(step)
    names = tuple(stats)
    if previous and names == previous.names:
        names = previous.names  # one copy serves all steps
    norms = array("d", [float(row["norm"]) for row in stats.values()])
    nonfinite, zero, absent = (tuple(map(sys.intern, line.get(key, ()))) for key in _NAME_LISTS)
    grouped, clip, gap = bool(line.get("grouped")), float(line.get("clip", 1)), int(line.get("gap", 0))
    record = Record(int(step), float(line["norm"]), names, norms, grouped, scale, nonfinite, zero, absent, clip, gap)
    _read_extras(line, record)
    return record


def _read_extras(line: dict[str, Any], record: Record) -> None:
    record.skipped, rows = str(line.get("skipped", "")), line["stats"].values()
    if noise := line.get("noise"):
        record.noise = NoiseScale(*(float(noise[key]) for key in ("signal", "noise", "scale")))
    if top := line.get("largest"):
        record.largest = Largest(int(top["rank"]), int(top["micro_batch"]), float(top["norm"]), float(top["usual"]))
    for found in line.get("findings", ()):
        names = tuple(sys.intern(str(name)) for name in found.get("names", ()))
        record.findings += (Audited(str(found["kind"]), str(found["message"]), names),)
    if experts := line.get("experts"):
        record.experts = {sys.intern(name): array("f", map(float, some)) for name, some in experts.items()}
    if any("update" in row for row in rows):
        record.updates = array("f", [float(row.get("update", math.nan)) for row in rows])
    if any("surprise" in row for row in rows):
        record.surprises = array("f", [float(row.get("surprise", math.nan)) for row in rows])
