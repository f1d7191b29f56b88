"""What is worth a word in a run of records. `watch` warns of it as it happens, and the report leads with it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gradtap.monitor.record import Record
from gradtap.text import listed, plural

Kind = Literal["nonfinite", "spike", "absent", "zero", "overflow"]

WINDOW, ENOUGH = 50, 10
"""A norm is compared with the last WINDOW records, once ENOUGH of them have one."""
TOTAL_SPIKE, ROW_SPIKE = 5.0, 20.0
"""How many times its median a norm must be. One parameter is noisier than the total."""
ABOVE_NOISE = 3.0
"""It must also be this many times the upper decile, or a run with heavy tails would be all spikes."""
PATIENCE = 10
"""Records in a row without a gradient until that is flagged. LoRA's A matrices start with a few."""
STUCK = 5
"""Overflows in a row at one loss scale that no scaler's hysteresis explains."""
FUTILE_CUT = 256
"""A loss scale that is this many times below the last that worked, and still fails, is not the cause."""


@dataclass(eq=False)
class Finding:
    """It covers the steps from `first` to `last`, and grows while what it tells of goes on."""

    kind: Kind
    first: int
    last: int
    names: Sequence[str]
    """The parameters or rows, the most telling first."""
    detail: str = ""
    size: tuple[bool, float] = (False, 0.0)
    """Ranks spikes: whether the total norm has it, and how many times the median it is."""
    recovered: set[str] = field(default_factory=set)
    """Those of `names` that have had a gradient since."""

    @property
    def when(self) -> str:
        return f"step {self.first}" if self.first == self.last else f"steps {self.first} to {self.last}"

    def __str__(self) -> str:
        count, names = plural(len(self.names), "parameter"), listed(self.names)
        if self.kind == "spike":
            return f"Spike at {self.when}: {self.detail}"
        if self.kind == "overflow":
            return f"Routine fp16 overflow at {self.when}, in {count}; in backward order: {names}. {self.detail}"
        if self.kind == "nonfinite":
            return f"Real NaN or infinity at {self.when}, in {count}; in backward order: {names}. {self.detail}"
        what = "No gradient" if self.kind == "absent" else "A gradient of exactly zero"
        back = f" {len(self.recovered)} of them had one again later." if self.recovered else ""
        return f"{what} at {self.when}, for {count} with requires_grad=True: {names}.{back} {self.detail}"


_IDLE_ADVICE = {
    "absent": "The loss does not depend on them: look for an unused module or a detach(), or freeze them.",
    "zero": "Look for an unused module, a detach(), a mask, dead activations or underflow.",
}


class Judge:
    """Is shown the records in order. Its memory does not grow with their number."""

    def __init__(self) -> None:
        self._seen = 0
        self._totals: deque[float] = deque(maxlen=WINDOW)
        self._recent: deque[Record] = deque(maxlen=WINDOW)
        self._spike: Finding | None = None
        self._streak: Finding | None = None
        self._scales: deque[float] = deque(maxlen=STUCK)
        self._scale_that_worked = 0.0
        self._idle: dict[Kind, dict[str, tuple[int, int]]] = {"absent": {}, "zero": {}}
        """For each parameter, since which step and for how many records."""
        self._flagged: dict[Kind, dict[str, Finding]] = {"absent": {}, "zero": {}}

    def see(self, record: Record) -> list[Finding]:
        """The findings that begin with this record. An overflow comes a second time if it turns out to be real."""
        if not math.isfinite(record.norm):
            return list(self._nonfinite(record))
        self._seen += 1
        self._streak, self._scale_that_worked = None, record.loss_scale
        self._scales.clear()
        return [*self._spikes(record), *self._idleness("absent", record), *self._idleness("zero", record)]

    def conclude(self) -> list[Finding]:
        """For a run that ended before PATIENCE did: the parameters that never had a gradient."""
        if not 3 <= self._seen < PATIENCE:
            return []
        return [finding for kind in self._idle for finding in self._flag(kind, self._seen, self._recent[-1].step)]

    def _nonfinite(self, record: Record) -> Iterator[Finding]:
        self._scales.append(record.loss_scale)
        cause, streak = self._why_real(record), self._streak
        if streak is None:
            routine = f"The loss scale was {record.loss_scale:g}; the step is skipped, and a dynamic scale comes down."
            kind: Kind = "nonfinite" if cause else "overflow"
            self._streak = Finding(kind, record.step, record.step, record.nonfinite, cause or routine)
            yield self._streak
            return
        streak.last = record.step
        if cause and streak.kind == "overflow":
            streak.kind, streak.names, streak.detail = "nonfinite", record.nonfinite, cause
            yield streak

    def _why_real(self, record: Record) -> str:
        """Empty as long as the loss scale explains it. A NaN alone proves nothing: backward makes one of inf - inf."""
        scale, worked = record.loss_scale, self._scale_that_worked
        everywhere = all(math.isnan(norm) for norm in record.norms if norm)
        where = (
            "Every gradient is NaN, so look at the batch, the forward pass and the loss."
            if everywhere
            else "Look at the first one named, and at what follows it in the forward pass."
        )
        if scale == 1 and not self._streak and worked <= 1:
            return f"There is no loss scale to blame. {where}"
        if scale <= 1 or scale * FUTILE_CUT <= worked:
            return f"Lowering the loss scale to {scale:g} did not help. {where}"
        if self._scales.count(scale) == STUCK:
            return f"The loss scale stays at {scale:g}, so no step is applied. If it is fixed, lower it. {where}"
        if everywhere and scale <= worked:
            return f"The loss scale of {scale:g} has worked before. {where}"
        return ""

    def _spikes(self, record: Record) -> Iterator[Finding]:
        if self._recent and self._recent[-1].names != record.names:
            self._recent.clear()
        rows = self._spiking_rows(record)
        total = _excess(record.norm, self._totals, TOTAL_SPIKE)
        self._totals.append(record.norm)
        self._recent.append(record)
        if total:
            size, names = (True, total), self._largest_rows(record)
            detail = f"the total norm reached {record.norm:.3g}, {total:,.0f} times its recent median."
            detail += f" Most of it is in {listed(names)}." if names else ""
        elif rows:
            names = sorted(rows, key=rows.__getitem__, reverse=True)
            size = False, rows[names[0]]
            detail = f"the norm of {names[0]} reached {size[1]:,.0f} times its recent median."
            detail += f" Also high: {listed(names[1:])}." if names[1:] else ""
        else:
            self._spike = None
            return
        if self._spike is None:
            self._spike = Finding("spike", record.step, record.step, names, detail, size)
            yield self._spike
        self._spike.last = record.step
        if size > self._spike.size:
            self._spike.names, self._spike.detail, self._spike.size = names, detail, size

    def _spiking_rows(self, record: Record) -> dict[str, float]:
        if len(self._recent) < ENOUGH:
            return {}
        # Only a row that has just doubled is worth a median.
        pairs = enumerate(zip(record.norms, self._recent[-1].norms, strict=True))
        jumped = [(at, norm) for at, (norm, before) in pairs if norm > 2 * before]
        sizes = ((at, _excess(norm, [old.norms[at] for old in self._recent], ROW_SPIKE)) for at, norm in jumped)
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

    def _idleness(self, kind: Kind, record: Record) -> Iterator[Finding]:
        before, flagged = self._idle[kind], self._flagged[kind]
        idle = self._idle[kind] = {}
        for name in getattr(record, kind):
            since, count = before.get(name, (record.step, 0))
            idle[name] = since, count + 1
        for name, finding in list(flagged.items()):
            if name in idle:
                finding.last = record.step
            else:
                finding.recovered.add(name)
                del flagged[name]
        return self._flag(kind, PATIENCE, record.step)

    def _flag(self, kind: Kind, records: int, step: int) -> Iterator[Finding]:
        if names := [name for name, (_, count) in self._idle[kind].items() if count == records]:
            finding = Finding(kind, self._idle[kind][names[0]][0], step, names, _IDLE_ADVICE[kind])
            self._flagged[kind].update(dict.fromkeys(names, finding))
            yield finding


def findings_of(records: Iterable[Record]) -> list[Finding]:
    """All findings of a finished run, in the order in which they came up."""
    judge = Judge()
    found = dict.fromkeys(finding for record in records for finding in judge.see(record))
    return [*found, *judge.conclude()]


def _excess(norm: float, history: Iterable[float], factor: float) -> float:
    """How many times the median `norm` is, if that makes it a spike; else 0. Steps without a gradient do not count."""
    usual = sorted(value for value in history if value > 0)
    if len(usual) < ENOUGH:
        return 0.0
    median, decile = usual[len(usual) // 2], usual[(len(usual) - 1) * 9 // 10]
    return norm / median if norm > factor * median and norm > ABOVE_NOISE * decile else 0.0
