"""What the page draws of one run. assets/data.js reads it."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gradtap.logs.incidents import Incident, split_expert
from gradtap.logs.reader import Log
from gradtap.logs.record import Activation, Record
from gradtap.report.briefs import place_of
from gradtap.report.notes import holes
from gradtap.report.review import BADGES, Review, review
from gradtap.report.signals import Signals
from gradtap.report.thinning import Columns, medians, span_edges, thin

CELLS = 1_100_000
"""The values that all runs' curves and heat maps share. Each takes 11 bytes of the page."""
EXPERT_CELLS = CLOSE_UP_CELLS = CELLS // 4
TOTAL_POINTS = 20_000
ROW_POINTS = 600
"""About as many as a heat map has pixels."""
MOST_HOLES = 200
AROUND = 15
"""How many records are shown on each side of a finding."""

_RATIOS = {"update": "updates", "surprise": "surprises"}
_SUDDEN = ("nonfinite", "spike", "skipped", "overflow")


@dataclass
class Summary(Review):
    drawing: dict[str, Any]
    views: dict[Incident, tuple[int, int]]
    """For each finding that has a message, the first and the last step to show."""


def summarise(log: Log, label: str, runs: int) -> Summary:
    """`runs` is how many share the page."""
    records, said = log.records, review(log, label)
    findings = said.findings
    tables = _Tables(records, spiking={step for one in findings if one.size[0] for step in _steps_of(records, one)})
    columns = tables.columns
    around = {message.finding: _around(records, message.finding) for message in said.messages if message.finding}
    spans = min(ROW_POINTS, max(CELLS // runs // tables.width, 1))
    sudden = [some for finding, some in around.items() if finding.kind in _SUDDEN] if spans < len(records) else []

    drawing = tables.thinned(records, spans, min(TOTAL_POINTS, CELLS // 10 // runs))
    drawing["total"] |= {"names": tables.totals}
    drawing["rows"] |= {"names": columns.rows, "medians": medians(records, columns.row_norms)}
    drawing["layers"] |= {"names": columns.layers, "medians": medians(records, columns.layer_norms)}
    drawing |= {
        "label": label,
        "facts": said.facts,
        "modules": _modules(records, columns),
        "closeUps": tables.close_ups(sudden, CLOSE_UP_CELLS // runs),
        "experts": _experts(records, columns, findings, EXPERT_CELLS // runs),
        "events": [_event(finding) for finding in findings if finding.kind in (*_SUDDEN, "audit")],
        "holes": sorted(holes(records), key=lambda hole: hole[0] - hole[1])[:MOST_HOLES],
        "flags": _flags(findings, columns.rows),
        "latestStep": log.latest_step,
        "latest": [_latest(log.latest.get(name, {})) for name in columns.rows],
    }
    views = {finding: (some[0].step, some[-1].step) for finding, some in around.items()}
    return Summary(label, said.facts, findings, said.messages, drawing, views)


class _Tables:
    """All that is drawn for the total, the rows and the layers, of the whole run or of some of its steps."""

    def __init__(self, records: Sequence[Record], spiking: Container[int]) -> None:
        self.columns, self._signals = Columns(records), Signals(records, spiking)
        self.totals = ["total", "clipped"] if any(record.clip != 1 for record in records) else ["total"]
        self._ratios = {key: field for key, field in _RATIOS.items() if any(getattr(one, field) for one in records)}
        self._activations = Activation._fields if self.columns.modules else ()
        gradients = (len(self.columns.rows) + len(self.columns.layers)) * (1 + len(self._ratios))
        self.width = max(gradients + len(self.columns.modules) * len(self._activations) + len(self._signals), 1)
        """How many values a span takes."""

    def thinned(self, records: Sequence[Record], spans: int, total_points: int) -> dict[str, Any]:
        columns, count = self.columns, len(self.totals)
        tables = {
            "records": len(records),
            "edges": span_edges(records, spans),
            "total": thin(records, total_points, lambda one: np.array([one.norm, one.norm * abs(one.clip)][:count])),
            "rows": thin(records, spans, columns.row_norms),
            "layers": thin(records, spans, columns.layer_norms),
            "activations": {key: thin(records, spans, partial(columns.activations, key)) for key in self._activations},
            "signals": self._signals.thinned(records[0].step, records[-1].step, total_points),
        }
        for key, field in self._ratios.items():
            tables[key] = {
                "rows": thin(records, spans, partial(columns.row_ratios, field)),
                "layers": thin(records, spans, partial(columns.layer_ratios, field)),
            }
        return tables

    def close_ups(self, wanted: Iterable[Sequence[Record]], cells: int) -> list[dict[str, Any]]:
        """Every step of each stretch, for as many stretches as fit into `cells` values."""
        found = []
        for some in {(some[0].step, some[-1].step): some for some in wanted}.values():
            if len(some) * self.width <= cells:
                cells -= len(some) * self.width
                found.append(self.thinned(some, len(some), len(some)))
        return found


def _position(records: Sequence[Record], step: int) -> int:
    return bisect.bisect_left(records, step, key=lambda record: record.step)


def _steps_of(records: Sequence[Record], finding: Incident) -> list[int]:
    return [record.step for record in records[_position(records, finding.first) : _position(records, finding.last + 1)]]


def _around(records: Sequence[Record], finding: Incident) -> Sequence[Record]:
    """Of a long NaN, only the beginning is of interest."""
    first, last = _position(records, finding.first), _position(records, finding.last)
    if finding.kind in _SUDDEN:
        last = first if finding.peak is None else _position(records, finding.peak)
    return records[max(first - AROUND, 0) : last + AROUND + 1]


def _event(finding: Incident) -> dict[str, Any]:
    source, origin = finding.source, finding.origin
    return {
        "kind": finding.kind,
        "first": finding.first,
        "last": finding.last,
        "inTotal": finding.size[0],
        "words": place_of(finding) or finding.audit_kind,
        "origin": origin and (origin.weight or origin.module),
        "brokenIn": source.place if source and not math.isfinite(source.largest.norm) else None,
    }


def _flags(findings: Sequence[Incident], rows: Sequence[str]) -> list[list[str]]:
    """The kinds of findings that name each row. A group gets those of the parameters under its name."""
    flags: defaultdict[str, set[str]] = defaultdict(set)
    known, origins = set(rows), set()

    def row_of(name: str) -> str:
        while name and name not in known:
            name = name.rpartition(".")[0]
        return name

    for finding in (one for one in findings if one.kind != "overflow"):
        first = finding.began_in if finding.spread_until is not None else 0
        for at, name in enumerate(finding.names):
            row = row_of(parts[0] if finding.kind == "expert" and (parts := split_expert(name)) else name)
            flags[row].update([finding.kind, "first"] if at < first else [finding.kind])
        if finding.origin:
            origins.add(finding.origin.weight or finding.origin.module)
    for origin in origins:
        for row in (row_of(origin), *(name for name in rows if name.startswith(f"{origin}."))):
            flags[row].add("origin")
    return [[kind for kind in BADGES if kind in flags[name]] for name in rows]


def _modules(records: Sequence[Record], columns: Columns) -> dict[str, Any]:
    usual = {key: medians(records, partial(columns.activations, key)) for key in Activation._fields}
    return {"names": columns.modules, "medians": usual}


def _experts(
    records: Sequence[Record], columns: Columns, findings: Sequence[Incident], cells: int
) -> dict[str, Any] | None:
    if not (count := sum(columns.experts.values())):
        return None
    spans = min(ROW_POINTS, max(cells // count, 1))
    # Thinning keeps the highest norm and so can hide a short death. The page draws these stretches on top.
    dead = [
        [*parts, finding.first, finding.ended.get(name, finding.last)]
        for finding in findings
        if finding.kind == "expert"
        for name in finding.names
        if (parts := split_expert(name))
    ]
    norms = thin(records, spans, columns.expert_norms)
    return {"owners": list(columns.experts.items()), "norms": norms, "edges": span_edges(records, spans), "dead": dead}


def _latest(row: dict[str, Any]) -> dict[str, Any]:
    figures = {key: row[key] for key in ("norm", "ratio", "zeros", "numel") if _is_finite(row.get(key))}
    if isinstance(histogram := row.get("histogram"), dict):
        figures["histogram"] = {
            side: {power: count for power, count in counts.items() if _is_finite(count)}
            for side, counts in histogram.items()
            if isinstance(counts, dict)
        }
    return figures


def _is_finite(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
