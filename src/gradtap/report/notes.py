"""What a log lacks, and what it shows beside the findings."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

from gradtap.logs.incidents import Incident
from gradtap.logs.judge import findings_of
from gradtap.logs.reader import Log
from gradtap.logs.record import Record
from gradtap.logs.spikes import EARLY_SPIKE, ENOUGH, FEW
from gradtap.text import listed, plural

_GROWTH = 10
"""How many times its first level the loss must end at, for a word on that."""


def notes_on(log: Log) -> Iterator[str]:
    records = log.records
    if not math.isfinite(records[-1].norm):
        yield f"The log ends at step {records[-1].step} with a gradient that is not finite."
    if gaps := [record for record in records if record.gap]:
        lost, steps = plural(sum(record.gap for record in gaps), "step"), listed([record.step for record in gaps])
        yield f"{lost} could not be measured, just before step {steps}, and so went unchecked."
    if ends := [record for record in records if record.gap_after]:
        lost, steps = plural(sum(record.gap_after for record in ends), "step"), listed([one.step for one in ends])
        yield f"{lost} could not be measured, from after step {steps} to the job's end, and so went unchecked."
    if lacking := [f"{first} to {last}" if last > first else first for first, last in holes(records, untold=True)]:
        yield f"The log lacks steps {listed(lacking)}, so they went unchecked. A kill loses those that are waiting."
    if log.restarts:
        yield f"The run went back to step {listed(log.restarts)}. Of a repeated step, the later counts."
    if left := next((one for before, one in itertools.pairwise(records) if one.attempt < before.attempt), None):
        yield f"From step {left.step} on, the steps are those from before it went back."
    if log.damaged:
        lines = f"Line{'s' * (len(log.damaged) > 1)} {listed(log.damaged)}"
        yield f"{lines} of the log could not be read. A kill in the middle of a write leaves that."


def doubts_of(records: Sequence[Record]) -> Iterator[str]:
    """What is no finding, and still stands against calling the run fine."""
    if (last := max(records, key=lambda one: (one.attempt, one.step))).error:
        yield f"The job ended with {last.error}, after step {last.step}."
    losses = [one.loss * one.rescaled for one in records if one.loss is not None and math.isfinite(one.loss)]
    if len(losses) >= 2 * ENOUGH and min(losses) > 0:
        first, end = statistics.median(losses[:ENOUGH]), statistics.median(losses[-ENOUGH:])
        if end > _GROWTH * first:
            yield f"The loss has grown over the run, from about {first:.3g} to {end:.3g}."


def all_clear(records: Sequence[Record]) -> str:
    """For a run without findings. It claims no more than was looked at."""
    if len(records) <= FEW:
        return "No NaN or infinity. The log is too short to show a spike, or a parameter that stays without a gradient."
    is_whole = len(records) > records[-1].step - records[0].step and not records[-1].gap_after
    return (
        "No NaN or infinity, no spike, and no parameter that stays without a gradient"
        f"{', in the recorded steps' * (not is_whole)}. Up to step {records[:ENOUGH][-1].step}, only a spike of "
        f"{EARLY_SPIKE:g} times would show, and none before step {records[FEW].step}."
    )


def holes(records: Sequence[Record], *, untold: bool = False) -> Iterator[tuple[int, int]]:
    """The first and the last step of each stretch without records. With `untold`, of those that no `gap` explains."""
    strides = [0, *(after.step - before.step for before, after in itertools.pairwise(records)), 0]
    for at, (before, after) in enumerate(itertools.pairwise(records)):
        usual, known = max(strides[at], strides[at + 2]), (after.gap + before.gap_after) * untold
        if usual and strides[at + 1] >= (2 + known) * usual:
            yield before.step + 1, after.step - 1


def overwritten(log: Log, findings: Sequence[Incident]) -> tuple[list[Incident], list[str]]:
    """The findings that stand, and words on the NaNs and spikes whose first step the run has taken again."""
    by_step, standing, told = {record.step: record for record in log.records}, list(findings), []
    for back, records in zip(log.restarts, log.abandoned, strict=True):
        left = {record.step for record in records if by_step[record.step] is record}
        for old in findings_of(records):
            if old.kind not in ("nonfinite", "spike") or old.first < back or old.first in left:
                continue
            alike = [one for one in standing if one.kind == old.kind and old.first <= one.first <= old.last]
            standing = [one for one in standing if not (one in alike and one.first in left)]
            if not any(one.first == old.first for one in alike):
                told.append(f"Before the run went back to step {back}: {old}")
    return standing, told
