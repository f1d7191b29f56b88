"""What is worth a word in a run of records. `watch` warns of it as it happens, and the report leads with it."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from gradtap.logs.incidents import Incident, Kind, Source, many, split_expert, without_step
from gradtap.logs.record import Origin, Record
from gradtap.logs.spikes import ABOVE_NOISE, ENOUGH, WINDOW, Totals, excess, first_to_rise, is_overflow
from gradtap.text import listed, plural, printable

ROW_SPIKE = 20.0
"""How many times its median a row's norm must be. One parameter is noisier than the total."""
TAKES_PART = 2.0
"""Once there is a spike, a row is in it if its norm is this many times its upper decile."""
PATIENCE = 10
"""Records in a row without a gradient until that is flagged. LoRA's A matrices and any expert have a few."""
STUCK = 5
"""Overflows in a row at one loss scale that no scaler's hysteresis explains."""
FUTILE_CUT = 256
"""A loss scale that is this many times below the last that worked, and still fails, is not the cause."""

_NO_LABELS = "Look for a micro-batch without labels, whose mean divides by zero."
_TOO_LARGE = "The loss has outgrown its format, or has the logarithm of zero in it."


class Judge:
    """Is shown the records in order. Its memory does not grow with their number.

    It passes over skipped steps and the audit's findings, which are no news to a script that is running.
    """

    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        self._seen, self._last_step = 0, -1
        self._totals = Totals()
        self._recent: deque[Record] = deque(maxlen=WINDOW)
        self._spike: Incident | None = None
        self._streak: Incident | None = None
        self._bad_loss: Incident | None = None
        self._scales: deque[float] = deque(maxlen=STUCK)
        self._scale_that_worked = 0.0
        self._idle: dict[Kind, dict[str, tuple[int, int]]] = {"absent": {}, "zero": {}, "expert": {}}
        """For each parameter or expert, since which step and for how many records."""
        self._flagged: dict[Kind, dict[str, Incident]] = {kind: {} for kind in self._idle}
        self._previous_step = 0

    def see(self, record: Record, completes: bool = False) -> list[Incident]:
        """The findings that begin with this record. An overflow comes a second time if it turns out to be real.

        With `completes`, the record's origin is what the step alone has shown, and stays only if a finding begins.
        """
        if record.step <= self._last_step:  # The run has gone back to a checkpoint.
            self._begin()
        self._last_step = record.step
        if completes and record.origin:
            record.origin = self._completed(record, record.origin)
        if math.isfinite(record.norm):
            found = self._finite(record)
        else:
            found = [
                *(self._spikes(record) if is_overflow(record.loss, record.loss_scale) else ()),
                *self._nonfinite(record),
            ]
        if completes and not any(one.origin is record.origin and one.kind != "overflow" for one in found):
            record.origin = None
        return found

    def _completed(self, record: Record, origin: Origin) -> Origin:
        if origin.rank is None and not origin.weight and (source := _source(record)) and source.stands_out:
            origin = origin._replace(rank=source.largest.rank, micro_batch=source.largest.micro_batch)
        if record.nonfinite and record.activations and origin.direction == "backward" and origin.sample is None:
            return origin._replace(module=origin.module or record.nonfinite[0].rpartition(".")[0])
        return origin

    def _finite(self, record: Record) -> list[Incident]:
        self._seen += 1
        self._streak, self._scale_that_worked = None, record.loss_scale
        self._scales.clear()
        found = list(self._spikes(record) if math.isfinite(record.loss or 0) else self._nonfinite_loss(record))
        for kind, names in _idle_names(record).items():
            found += self._idleness(kind, names, record)
        self._previous_step = record.step
        return found

    def conclude(self) -> list[Incident]:
        """For a run that ended before PATIENCE did: the parameters that never had a gradient."""
        if not 3 <= self._seen < PATIENCE:
            return []
        return [*self._flag("absent", self._seen, self._recent[-1]), *self._flag("zero", self._seen, self._recent[-1])]

    def _nonfinite(self, record: Record) -> Iterator[Incident]:
        self._scales.append(record.loss_scale)
        cause, streak, names = self._why_real(record), self._streak, record.nonfinite
        if streak is None:
            routine = f"The loss scale was {record.loss_scale:.10g}; the step is skipped, and a dynamic one comes down."
            kind: Kind = "nonfinite" if cause else "overflow"
            self._streak = Incident(kind, record.step, record.step, names, cause or routine, began_in=len(names))
            is_told = not cause and self._spike and self._spike.last == record.step
            self._streak.source, self._streak.origin = _source(record), None if is_told else record.origin
            yield self._streak
            return
        streak.last, known = record.step, len(streak.names)
        streak.include(names)
        if len(streak.names) > known:
            streak.spread_until = record.step
        if cause and streak.kind == "overflow":
            streak.kind, streak.detail = "nonfinite", cause
            if len(names) < streak.began_in:  # The others did overflow, and the lower scale has cured them.
                streak.names, streak.began_in, streak.spread_until = names, len(names), None
            yield streak

    def _nonfinite_loss(self, record: Record) -> Iterator[Incident]:
        if self._bad_loss and self._bad_loss.last == self._previous_step:
            self._bad_loss.last = record.step
        else:
            detail = f"The gradient is finite. {_NO_LABELS if math.isnan(record.loss or 0) else _TOO_LARGE}"
            self._bad_loss = Incident("nonfinite", record.step, record.step, (), detail, origin=record.origin)
            yield self._bad_loss

    def _why_real(self, record: Record) -> str:
        """Empty as long as the loss scale explains it. A NaN alone proves nothing: backward makes one of inf - inf."""
        scale, worked = record.loss_scale, self._scale_that_worked
        everywhere = all(math.isnan(norm) for norm in record.norms if norm)
        has_spread = self._streak and self._streak.began_in < len(record.nonfinite)
        where = (
            "Every gradient is NaN, so look at the batch, the forward pass and the loss."
            if everywhere and not has_spread and not math.isfinite(math.nan if record.loss is None else record.loss)
            else "Look at the first one named, and at what follows it in the forward pass."
        )
        if scale == 1 and worked <= 1 and max(self._scales) == 1:
            return where
        if scale <= 1 or scale * FUTILE_CUT <= worked:
            return f"Lowering the loss scale to {scale:.10g} did not help. {where}"
        if self._scales.count(scale) == STUCK:
            return f"The loss scale stays at {scale:.10g}, so no step is applied. If it is fixed, lower it. {where}"
        if everywhere and scale <= worked:
            return f"The loss scale of {scale:.10g} has worked before. {where}"
        return "The loss is NaN too, so look at the batch and the forward pass." * math.isnan(record.loss or 0)

    def _spikes(self, record: Record) -> Iterator[Incident]:
        if self._recent and self._recent[-1].names != record.names:
            self._recent.clear()
        if is_finite := math.isfinite(record.norm):
            total, of_loss = self._totals.see(record.norm, record.loss, record.lr, record.rescaled)
        else:
            total, of_loss = self._totals.see_overflow(record.loss or 0)
        alone, history = self._spiking_rows(record) if is_finite else {}, [record] * is_finite
        if not (total or of_loss or alone):
            self._recent.extend(history)
            self._spike = None
            return
        risen = self._rises(record, range(len(record.names)), 1, TAKES_PART) if is_finite else {}
        if record.origin and record.activations and not record.origin.direction:
            module, direction = first_to_rise(record, self._recent)
            record.origin = record.origin._replace(module=module, direction=direction)
        now, usual = (record.loss or 0) * record.rescaled, self._totals.usual_loss
        loss = f"the loss rose from about {usual:.3g} to {now:.3g}." if of_loss else ""
        self._recent.extend(history)
        ranked = sorted(risen, key=risen.__getitem__, reverse=True)
        if total:
            size, times, names = (True, total), total, self._largest_rows(record)
            detail = f"the total norm reached {record.norm:.3g}, which is {many(total)} times its recent median."
            where = f"Most of it is in {listed(names, 3 if len(names) <= 3 else 1)}." if names else ""
            if len(ranked) > 1:
                count = plural(len(ranked), "group" if record.grouped else "parameter")
                most = f"{printable(ranked[0])} rose most, to {many(risen[ranked[0]])} times its median"
                where += f" Of {count} that rose, {most}."
            where = f"{loss.capitalize()} {where}".strip()
        elif of_loss:
            size, names, detail = (False, of_loss), [], loss
            times = now / usual if usual > 0 else math.nan
            where = f"The gradient rose most in {listed(ranked, 3)}." if ranked else ""
        else:
            top = max(alone, key=alone.__getitem__)
            times = alone[top]
            size, names, others = (False, times), [top], [name for name in ranked if name != top]
            detail = f"the norm of {printable(top)} reached {many(times)} times its recent median."
            where = f"Also high: {listed(others)}." if others else ""
        is_new = self._spike is None
        spike = self._spike = self._spike or Incident("spike", record.step, record.step, ())
        spike.last, names = record.step, names + ranked
        if size > spike.size:
            spike.detail, spike.where, spike.size, spike.peak = detail, where, size, record.step
            spike.times = times
            spike.names, names = names, list(spike.names)
        spike.include(names)
        # A bad batch comes first. What follows it may be higher, but comes from the weights that it has spoilt.
        source = _source(record)
        if source and (not spike.source or (source.stands_out and not spike.source.stands_out)):
            spike.source = source
        spike.origin = spike.origin or record.origin
        if is_new:
            yield spike

    def _spiking_rows(self, record: Record) -> dict[str, float]:
        if len(self._recent) < ENOUGH:
            return {}
        # Only a row that has just doubled is worth a median.
        pairs = enumerate(zip(record.norms, self._recent[-1].norms, strict=True))
        return self._rises(
            record,
            [at for at, (norm, before) in pairs if norm > 2 * before],
            ROW_SPIKE * self._totals.doubt,
            ABOVE_NOISE,
        )

    def _rises(self, record: Record, rows: Iterable[int], medians: float, deciles: float) -> dict[str, float]:
        sizes = (
            (at, excess(record.norms[at], [old.norms[at] for old in self._recent], medians, deciles)) for at in rows
        )
        return {record.names[at]: size for at, size in sizes if size}

    @staticmethod
    def _largest_rows(record: Record) -> list[str]:
        """The fewest rows that hold two thirds of the squared norm."""
        names, share = [], 0.0
        for norm, name in sorted(zip(record.norms, record.names, strict=True), reverse=True):
            names.append(name)
            if (share := share + (norm / record.norm) * (norm / record.norm)) >= 2 / 3:
                break
        return names

    def _idleness(self, kind: Kind, names: Iterable[str], record: Record) -> Iterator[Incident]:
        before, flagged = self._idle[kind], self._flagged[kind]
        idle = self._idle[kind] = {}
        for name in names:
            since, count = before.get(name, (record.step, 0))
            idle[name] = since, count + 1
        for name, finding in list(flagged.items()):
            if name in idle:
                finding.last = record.step
            else:
                finding.ended[name] = self._previous_step
                del flagged[name]
        return self._flag(kind, PATIENCE, record)

    def _flag(self, kind: Kind, records: int, record: Record) -> Iterator[Incident]:
        if names := [name for name, (_, count) in self._idle[kind].items() if count == records]:
            finding = Incident(kind, self._idle[kind][names[0]][0], record.step, names)
            if kind == "expert":
                owners = (owner for owner, _ in filter(None, map(split_expert, names)))
                finding.experts = {owner: len(record.experts[owner]) for owner in owners}
            self._flagged[kind].update(dict.fromkeys(names, finding))
            yield finding


def findings_of(records: Iterable[Record]) -> list[Incident]:
    """All findings of a finished run: the judge's in the order in which they came up, and then those that it logged."""
    records, found = list(records), dict[Incident, None]()
    judge = first = Judge()
    for at, record in enumerate(records):
        if at and record.attempt < records[at - 1].attempt:  # What an earlier attempt has left does not follow on.
            judge = Judge()
        found |= dict.fromkeys(judge.see(record))
    concluded = judge.conclude() if judge is first else []
    discarded = [without_step(*one) for record in records for one in record.discarded.items()]
    return [*found, *concluded, *discarded, *_skips(records), *_audited(records)]


def _skips(records: Sequence[Record]) -> list[Incident]:
    """Records in a row that were skipped for one reason make one finding."""
    found: list[Incident] = []
    previous = ""
    for record in records:
        if record.skipped and _gist(record.skipped) == previous:
            found[-1].last, found[-1].count = record.step, found[-1].count + 1
        elif record.skipped:
            found.append(Incident("skipped", record.step, record.step, (), record.skipped))
        previous = _gist(record.skipped)
    return found


def _audited(records: Sequence[Record]) -> list[Incident]:
    """A fault of the script is found at every audited step, and is told once, with its first figures."""
    found: dict[tuple[str, str], Incident] = {}
    for record in records:
        for kind, message, names in ((one.kind, one.message, one.parameters) for one in record.findings):
            if (known := found.get(key := (kind, _gist(message)))) is None:
                found[key] = Incident("audit", record.step, record.step, names, message, audit_kind=kind)
                continue
            known.last, known.count = record.step, known.count + (record.step > known.last)
            known.include(names)
    return list(found.values())


def _gist(text: str) -> str:
    """The text without its figures, which differ from step to step."""
    return re.sub(r"-?\d[\d,.]*(e[-+]?\d+)?", "#", text)


def _idle_names(record: Record) -> dict[Kind, Sequence[str]]:
    """Where a whole parameter is zero, the router is not to blame, and its experts are not named again."""
    if not record.experts:
        return {"absent": record.absent, "zero": record.zero, "expert": ()}
    owners = {name: parts[0] for name in record.zero if (parts := split_expert(name)) and parts[0] in record.experts}
    whole = {*record.zero, *record.absent}
    return {
        "absent": record.absent,
        "zero": [name for name in record.zero if name not in owners],
        "expert": [name for name, owner in owners.items() if owner not in whole],
    }


def _source(record: Record) -> Source | None:
    return Source(record.step, record.largest) if record.largest else None
