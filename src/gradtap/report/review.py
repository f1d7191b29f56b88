"""What is said of one run, in the terminal, in the JSON and on the page. It needs no extra."""

from __future__ import annotations

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gradtap.logs.format import FILE_NAME
from gradtap.logs.incidents import Incident, Kind
from gradtap.logs.judge import findings_of
from gradtap.logs.reader import Log
from gradtap.logs.record import Record
from gradtap.report import notes
from gradtap.text import listed, plural

BADGES = {
    "nonfinite": "NaN / inf",
    "first": "first NaN",
    "origin": "origin",
    "audit": "audit",
    "spike": "spike",
    "expert": "dead expert",
    "absent": "absent",
    "zero": "zero",
    "skipped": "skipped",
    "overflow": "overflow",
    "clip": "clipping",
    "note": "log",
    "fine": "fine",
}
"""The kinds of messages and of marks on a row, the gravest first, and what a reader sees of each."""
UNFOLDED = 3
"""How many messages of one kind show before the rest are folded away."""
MOST_OF_A_KIND = 200

_GRAVEST_FIRST: tuple[Kind, ...] = ("nonfinite", "audit", "spike", "expert", "absent", "zero", "skipped")


class Message(NamedTuple):
    kind: str
    text: str
    finding: Incident | None = None


@dataclass
class Review:
    label: str
    facts: str
    findings: list[Incident]
    messages: list[Message]
    """The gravest first."""


def review(log: Log, label: str) -> Review:
    findings, earlier = notes.overwritten(log, findings_of(log.records))
    doubts = [*notes.doubts_of(log.records), *earlier[:MOST_OF_A_KIND]]
    messages = [*_of_findings(findings), *_clipping(log.records)]
    messages += [Message("note", text) for text in (*doubts, *notes.notes_on(log))]
    if not (findings or doubts):
        messages.append(Message("fine", notes.all_clear(log.records)))
    return Review(label, _facts(log), findings, messages)


def labels_for(paths: Sequence[Path]) -> list[str]:
    """The fewest last parts of the paths that tell the runs apart."""
    homes = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 - resolve() would rename a linked run
    homes = [home.parent if home.name == FILE_NAME else home for home in homes]
    for depth in range(1, max(len(home.parts) for home in homes) + 1):
        labels = [str(Path(*home.parts[-depth:])) for home in homes]
        if len(set(labels)) == len(set(homes)):
            break
    return labels


def labelled(logs: Sequence[Log], label: str) -> list[tuple[Log, str]]:
    """The runs of one file, numbered if there are several."""
    return [(log, f"{label} (run {number})" if len(logs) > 1 else label) for number, log in enumerate(logs, start=1)]


def _facts(log: Log) -> str:
    first, last, header = log.records[0], log.records[-1], log.header
    layouts = {id(record.names): record.names for record in log.records}  # records share their tuple of names
    rows = len(set().union(*layouts.values()))
    facts = [f"steps {first.step} to {last.step}", plural(rows, "group" if last.grouped else "parameter")]
    if len(log.records) <= last.step - first.step:
        facts[0] += f" ({len(log.records):,} recorded)"
    if "engine" in header and isinstance(ranks := header.get("world_size"), int):
        facts.append(f"{header['engine']} on {plural(ranks, 'rank')}")
    return " · ".join(facts)


def _of_findings(findings: Sequence[Incident]) -> Iterator[Message]:
    of_kind = defaultdict(list)
    for finding in findings:
        of_kind[finding.kind].append(finding)
    of_kind["spike"].sort(key=lambda spike: spike.size, reverse=True)
    for kind in _GRAVEST_FIRST:
        yield from (Message(kind, str(finding), finding) for finding in of_kind[kind][:MOST_OF_A_KIND])
        if rest := of_kind[kind][MOST_OF_A_KIND:]:
            yield Message(kind, f"{len(rest):,} more of this kind, at {listed([one.when for one in rest])}.")
    if overflows := of_kind["overflow"]:
        later = f" It came again at {listed([one.when for one in overflows[1:]])}." if overflows[1:] else ""
        yield Message("overflow", f"{overflows[0]}{later}", overflows[0])


def _clipping(records: Sequence[Record]) -> Iterator[Message]:
    if scaled := [record for record in records if math.isfinite(record.clip) and record.clip != 1]:
        most = min(scaled, key=lambda record: record.clip)
        yield Message(
            "clip",
            f"The script scaled the gradient at {len(scaled):,} of {plural(len(records), 'recorded step')}, by a "
            f"median of {statistics.median(record.clip for record in scaled):.3g}. The smallest factor was "
            f"{most.clip:.3g}, at step {most.step}. The norms are from before that.",
        )
    if unknown := [record.step for record in records if not math.isfinite(record.clip)]:
        yield Message(
            "clip",
            f"At step {listed(unknown)} the script changed the gradient by no one factor, and the norms may be from "
            "after that.",
        )
