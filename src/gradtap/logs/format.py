"""The file `gradients.jsonl`: a header line, then a line a step. docs/monitoring.md describes the format."""

from __future__ import annotations

import codecs
import functools
import json
import math
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from gradtap.errors import BadValueError
from gradtap.logs.record import Origin, Record
from gradtap.ops.histograms import Histogram
from gradtap.ops.plain import plain
from gradtap.ops.statistics import UNCOUNTED, Stat

FILE_NAME = "gradients.jsonl"
FORMAT, VERSION = "gradtap.gradients", 1

_HEADER_START = f'{{"format":"{FORMAT}",'.encode()
_LONGEST_HEADER = 1 << 16
NAME_LISTS = ("nonfinite", "zero", "absent")
ORIGIN_KEYS = ("module", "pass", "rank", "micro_batch", "sample", "weight", "state", "inputs")

_compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_quoted = functools.lru_cache(maxsize=1 << 16)(_compact)


def format_header(facts: Mapping[str, object]) -> str:
    return _compact({"format": FORMAT, "version": VERSION, **facts}) + "\n"


def with_gap(line: str, gap: int) -> str:
    """How many steps are missing before a line is known only when it is written."""
    return f'{line[:-2]},"gap":{gap}}}\n' if gap > 0 else line


def with_figures(line: str, figures: Mapping[str, float]) -> str:
    """For those that the script gives only after the line was written. A loss of its own replaces the measured one."""
    step = json.loads(line)
    others = step.get("figures", {}) | plain({name: value for name, value in figures.items() if name != "loss"})
    added = ({"figures": others} if others else {}) | ({"loss": plain(figures["loss"])} if "loss" in figures else {})
    return _compact(step | added) + "\n"


def with_end(line: str, gap: int, discarded: Mapping[int, int], error: str) -> str:
    """For what has come after the last line's step."""
    step = json.loads(line)
    counts = Counter(step.get("discarded", {})) + Counter({str(at): count for at, count in discarded.items()})
    added = {"gap_after": step.get("gap_after", 0) + gap, "discarded": counts, "error": error}
    return _compact(step | {key: value for key, value in added.items() if value}) + "\n"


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
    if record.loss is not None:
        line += f',"loss":{_number(record.loss, 8)}'
    if record.lr:
        line += f',"lr":[{",".join(_number(rate, 8) for rate in record.lr)}]'
    if record.loss_scale != 1:
        line += f',"loss_scale":{_number(record.loss_scale)}'
    if record.clip != 1:
        line += f',"clip":{_number(record.clip)}'
    if record.rescaled != 1:
        line += f',"rescaled":{_number(record.rescaled, 5)}'
    if record.grouped:
        line += ',"grouped":true'
    for key in NAME_LISTS:
        if names := getattr(record, key):
            line += f',"{key}":{_compact(names)}'
    return with_gap(f'{line}{_extras(record)},"stats":{{{",".join(rows)}}}}}\n', record.gap)


def _extras(record: Record) -> str:
    """The keys that only some watches write."""
    found = {
        "skipped": record.skipped,
        "discarded": record.discarded,
        "resumed_at": record.resumed_at,
        "ahead": record.ahead,
        "noise": record.noise and record.noise.to_json(),
        "largest": record.largest and plain(record.largest._asdict()),
        "figures": plain(record.figures),
        "origin": record.origin and origin_as_json(record.origin),
        "findings": [{"kind": one.kind, "message": one.message, "names": one.parameters} for one in record.findings],
    }
    extras = "".join(f',"{key}":{_compact(value)}' for key, value in found.items() if value)
    if record.experts:
        lists = (f"{_quoted(name)}:[{','.join(_number(x, 5) for x in some)}]" for name, some in record.experts.items())
        extras += f',"experts":{{{",".join(lists)}}}'
    if record.activations:
        rows = (
            f'{_quoted(name)}:{{"rms":{_number(rms, 5)},"max":{_number(most, 5)},"grad_rms":{_number(grad_rms, 5)}}}'
            for name, (rms, most, grad_rms) in record.activations.items()
        )
        extras += f',"activations":{{{",".join(rows)}}}'
    return extras


def origin_as_json(origin: Origin) -> dict[str, object]:
    return {key: value for key, value in zip(ORIGIN_KEYS, origin, strict=True) if value not in (None, "")}


def _number(value: float, digits: int = 10) -> str:
    return f"{value:.{digits}g}" if math.isfinite(value) else f'"{json.dumps(value)}"'


def _sparse(histogram: Histogram) -> dict[str, dict[str, int]]:
    """The bins that are not empty, each under the power of two at its upper edge."""
    lowest = round(math.log2(Histogram.edges[1]))
    sides = {"negative": histogram.negative, "positive": histogram.positive}
    return {side: {str(at): n for at, n in enumerate(counts, lowest) if n} for side, counts in sides.items()}


def parse(line: bytes) -> dict[str, Any] | None:
    try:
        parsed = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def read_header(file: BinaryIO, path: Path) -> dict[str, Any] | None:
    """None if the file ends before the header does. Raises if it is something else than a log of this version."""
    line = file.readline(_LONGEST_HEADER)
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise BadValueError(f"{path} is in UTF-16, and a gradient log is in UTF-8. Convert it, or move it away.")
    if not line.endswith(b"\n") and _HEADER_START.startswith(line[: len(_HEADER_START)]) and not parse(line):
        return None
    while line.removeprefix(codecs.BOM_UTF8).isspace():
        line = file.readline(_LONGEST_HEADER)
    header = parse(line)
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
