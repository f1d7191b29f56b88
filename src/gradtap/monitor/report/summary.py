"""What the page says and draws of one run."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradtap.monitor.findings import Finding, findings_of
from gradtap.monitor.log import Log
from gradtap.monitor.record import Record
from gradtap.monitor.report.thinning import span_edges, thin_rows, thin_total
from gradtap.text import listed, plural

CELLS = 1_100_000
"""The values that all runs' curves and heat maps share. Each takes 11 bytes of the page."""
TOTAL_POINTS = 20_000
ROW_POINTS = 600
"""Few enough that each column of the heat map gets a pixel, or the screen would drop what thinning kept."""
MOST_OF_A_KIND = 200


class Remark(NamedTuple):
    kind: str
    text: str


@dataclass
class Summary:
    label: str
    facts: str
    remarks: list[Remark]
    """The gravest first."""
    drawing: dict[str, Any]
    """What page.js reads."""


def summarise(log: Log, label: str, runs: int) -> Summary:
    """`runs` is how many share the page."""
    records, findings = log.records, findings_of(log.records)
    rows, layers = thin_rows(records, CELLS // runs, ROW_POINTS)
    flags = defaultdict(set)
    for finding in findings:
        if finding.kind != "overflow":
            for name in finding.names:
                flags[name].add(finding.kind)
    drawing = {
        "label": label,
        "records": len(records),
        "total": thin_total(records, min(TOTAL_POINTS, CELLS // 10 // runs)).for_page(),
        "rows": rows.for_page(),
        "layers": layers.for_page(),
        "edges": span_edges(records, rows.values.shape[1]),
        "events": [[finding.kind, finding.first, finding.last] for finding in findings if _shows_in_total(finding)],
        "flags": [sorted(flags.get(name, ())) for name in rows.names],
        "latestStep": log.latest_step,
        "latest": [_latest(log.latest.get(name, {})) for name in rows.names],
    }
    return Summary(label, _facts(log, len(rows.names)), list(_remarks(log, findings)), drawing)


def _shows_in_total(finding: Finding) -> bool:
    return finding.kind in ("nonfinite", "overflow") or finding.size[0]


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


def _facts(log: Log, rows: int) -> str:
    first, last, header = log.records[0], log.records[-1], log.header
    facts = [f"steps {first.step} to {last.step}", plural(rows, "group" if last.grouped else "parameter")]
    if len(log.records) <= last.step - first.step:
        facts[0] += f" ({len(log.records):,} recorded)"
    if "engine" in header and isinstance(ranks := header.get("world_size"), int):
        facts.append(f"{header['engine']} on {plural(ranks, 'rank')}")
    return " · ".join(facts)


def _remarks(log: Log, findings: Sequence[Finding]) -> Iterator[Remark]:
    of_kind = defaultdict(list)
    for finding in findings:
        of_kind[finding.kind].append(finding)
    of_kind["spike"].sort(key=lambda spike: spike.size, reverse=True)
    for kind in ("nonfinite", "spike", "absent", "zero"):
        yield from (Remark(kind, str(finding)) for finding in of_kind[kind][:MOST_OF_A_KIND])
        if rest := of_kind[kind][MOST_OF_A_KIND:]:
            yield Remark(kind, f"{len(rest):,} more of this kind, at {listed([one.when for one in rest])}.")
    if overflows := of_kind["overflow"]:
        later = f" It came again at {listed([one.when for one in overflows[1:]])}." if overflows[1:] else ""
        yield Remark("overflow", f"{overflows[0]}{later}")
    yield from _clipping(log.records)
    if not math.isfinite(log.records[-1].norm):
        yield Remark("note", f"The log ends at step {log.records[-1].step} with a gradient that is not finite.")
    if gaps := [record for record in log.records if record.gap]:
        lost, steps = plural(sum(record.gap for record in gaps), "step"), listed([record.step for record in gaps])
        yield Remark("note", f"{lost} could not be measured, just before step {steps}, and so went unchecked.")
    if log.restarts:
        yield Remark("note", f"The run went back to step {listed(log.restarts)}. Of a repeated step, the later counts.")
    if log.damaged:
        lines = f"Line{'s' * (len(log.damaged) > 1)} {listed(log.damaged)}"
        yield Remark("note", f"{lines} of the log could not be read. A kill in the middle of a write leaves that.")
    if not findings:
        yield Remark("fine", "No NaN or infinity, no spike, and no parameter that stays without a gradient.")
    if norms := [record.norm for record in log.records if math.isfinite(record.norm)]:
        tenth = max(len(norms) // 10, 1)
        early, late = statistics.median(norms[:tenth]), statistics.median(norms[-tenth:])
        yield Remark("trend", f"The total norm went from about {early:.3g} at the start to {late:.3g} at the end.")


def _clipping(records: Sequence[Record]) -> Iterator[Remark]:
    if scaled := [record for record in records if math.isfinite(record.clip) and record.clip != 1]:
        most = min(scaled, key=lambda record: record.clip)
        yield Remark(
            "clip",
            f"The script scaled the gradient at {len(scaled):,} of {plural(len(records), 'recorded step')}, by a "
            f"median of {statistics.median(record.clip for record in scaled):.3g}. The smallest factor was "
            f"{most.clip:.3g}, at step {most.step}. All norms are from before that, except for the dotted curve.",
        )
    if unknown := [record.step for record in records if not math.isfinite(record.clip)]:
        yield Remark(
            "clip",
            f"At step {listed(unknown)} the script changed the gradient by no one factor, and the norms may be from "
            "after that.",
        )
