"""Where a watch's figures go: the log, the loggers and the warnings."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import secrets
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import NamedTuple

from gradtap.catching import catching
from gradtap.findings.warning import warn
from gradtap.kernels.blocks import HOST
from gradtap.logs.format import format_step, with_end, with_figures, with_gap
from gradtap.logs.incidents import Incident, without_step
from gradtap.logs.judge import Judge
from gradtap.logs.loggers import PREFIX, Logger, import_clients
from gradtap.logs.record import Record
from gradtap.logs.writer import LogWriter
from gradtap.ops.histograms import Histogram
from gradtap.ops.statistics import Stats
from gradtap.places import users_line
from gradtap.record.queue import BackgroundQueue

MANY_KEYS = 1000

MOST_UNWRITTEN = 64 << 20
"""The characters that may wait for a disk that has stalled."""
_MOST_UNSENT = 4096


class _Unwritten(NamedTuple):
    step: int
    number: int
    text: str


class Line(NamedTuple):
    """All that is known of one step."""

    record: Record
    rows: Stats
    ratios: dict[str, float]
    histograms: dict[str, Histogram]


class Outputs:
    """The log, the loggers and the warnings. Each fails on its own, and is tried again at the next step."""

    def __init__(self, log: LogWriter, loggers: Sequence[Logger], every: int, background: bool, turn: str) -> None:
        self._log, self._loggers, self.judge, self._every = log, loggers, Judge(), every
        self.folder, self.command, self._line, self._last_text = log.path.parent, "-- COMMAND", users_line(), ""
        self._prefix = PREFIX + f"{turn}/" * bool(turn)
        self._is_new, self._lines, self._own_tag = not os.path.lexists(log.path), 0, 1 << 24 | secrets.randbits(24)
        self._writing = BackgroundQueue(self, HOST) if background else None
        """Whatever may block has a thread of its own, so that the ranks never wait for the first one's disk."""
        self._unwritten: deque[_Unwritten] = deque()
        self._postponed: deque[list[Callable[[], None]]] = deque(maxlen=_MOST_UNSENT)
        """By step, what is left for the training thread to send."""
        self._occurrences: Counter[object] = Counter()
        self._is_prepared = False
        self._discarded: dict[int, int] = {}
        """Since the last line. See `Record.discarded`."""
        self.last_count: int | None = None
        """The `StepRecord.count` of the last line that was written, or of the one that would precede the first."""

    @property
    def tag(self) -> int:
        """For the names of saved inputs. It is 0 unless another job may have left some in the folder, on any host."""
        return 0 if self._is_new and self._log.path.parent == self.folder else self._own_tag

    def from_the_log(self, name: str) -> str:
        """The way to a file in the folder, which the log may have had to leave to another job."""
        return os.path.relpath(self.folder / name, self._log.path.parent)

    def prepare(self) -> None:
        """On the training thread, before a line. What fails here fails again when it is sent, and is told then."""
        if self._writing is not None and not self._is_prepared:
            self._is_prepared = True
            with catching():
                import_clients(self._loggers)

    def log(self, line: Line, count: int, facts: Mapping[str, object]) -> None:
        line.record.discarded, self._discarded = self._discarded, {}
        text, self._lines = format_step(*line), self._lines + 1
        if len(text) * len(self._unwritten) > MOST_UNWRITTEN:
            with self._excused(self._log, str(self._log.path), line.record.step):
                raise TimeoutError("the disk is too far behind the training")
        else:
            self._unwritten.append(_Unwritten(line.record.step, count, text))
            self._do(functools.partial(self._write, self._unwritten, facts))

    def finish(self) -> None:
        if self._writing is not None:
            self._writing.drain()
        self.catch_up(math.inf)
        self._do(self._log.close)

    def note_discarded(self, step: int) -> None:
        """A gradient that is not finite has had no step."""
        self._discarded[step] = self._discarded.get(step, 0) + 1
        if self._discarded[step] == 1:
            self._tell(without_step(step, 1))

    def amend(self, step: int, figures: Mapping[str, float]) -> None:
        def replace() -> None:
            with self._excused(self._log, str(self._log.path), step):
                self._replace_last(with_figures(self._last_text, figures))

        self._unwritten = deque()  # Later lines must not be written along with that one.
        self._do(replace)

    def end(self, count: int, error: str) -> None:
        """What the next line would tell goes into the last. `count` is the one that the next would have."""
        discarded, self._discarded = self._discarded, {}

        def replace() -> None:
            # After a rollback, the count does not tell which steps were multiples.
            is_sure = self._every == 1 or self._occurrences["gap"] or self._occurrences[self._log]
            gap = self._gap(self.last_count, count) if is_sure else 0
            if self._last_text and (gap or discarded or error):
                with catching():
                    self._replace_last(with_end(self._last_text, gap, discarded, error))
                    self.last_count = (self.last_count or 0) + gap * self._every

        self._unwritten = deque()
        self._do(replace)

    def _replace_last(self, text: str) -> None:
        old, self._last_text = self._last_text, text
        self._log.replace_last(old, text)

    def _gap(self, last: int | None, count: int) -> int:
        return 0 if last is None else max((count - last - 1) // self._every, 0)

    def withdraw_first_line(self) -> None:
        """Once it has finished, and only from a log that holds nothing else."""
        if self._is_new and self._lines == 1:
            self._do(functools.partial(self._log.path.unlink, missing_ok=True))

    def _do(self, action: Callable[[], None]) -> None:
        action() if self._writing is None else self._writing.put(action)

    def _write(self, unwritten: deque[_Unwritten], facts: Mapping[str, object]) -> None:
        """A step that is missing for whatever reason shows in the counts of the lines around it."""
        lines, texts, path = [unwritten.popleft() for _ in range(len(unwritten))], [], self._log.path
        last = self.last_count
        for line in lines:
            texts.append(with_gap(line.text, self._gap(last, line.number)))
            last = line.number
        if lines:
            with self._excused(self._log, str(path), lines[0].step):
                self._log.append("".join(texts), facts)
                self.last_count, self._last_text = last, texts[-1]
        if self._log.path != path:
            self._warn(f"another watch or job writes to {path}. This watch goes on in {self._log.path}.")

    def tell_of_gap(self, step: int, error: Exception) -> None:
        self._occurrences["gap"] += 1
        if self._occurrences["gap"] == 1:
            self._warn(
                f"watch could not measure step {step} ({type(error).__name__}: {error}) Training goes on, and later "
                "steps are tried again. The log counts such gaps, and they are not warned of again."
            )

    def tell_of_omission(self, what: str, step: int, error: Exception) -> None:
        self._occurrences[what] += 1
        if self._occurrences[what] == 1:
            self._warn(f"watch leaves {what} out of step {step}, and of any like it: {error}")

    def catch_up(self, steps: float) -> None:
        """On the training thread: send the figures of some steps to the loggers that the script itself uses."""
        while self._postponed and (steps := steps - 1) >= 0:
            for send in self._postponed.popleft():
                send()

    def announce(self, line: Line, incidents: Sequence[Incident]) -> None:
        """Tell the loggers, and warn of what is found."""
        record, rows, ratios, histograms = line
        if self._loggers:
            figures = {f"{self._prefix}norm": record.norm}
            if record.clip != 1:
                figures[f"{self._prefix}clip"] = record.clip
            figures.update((f"{self._prefix}norm/{name}", stat.norm) for name, stat in rows.items())
            figures.update((f"{self._prefix}ratio/{name}", ratio) for name, ratio in ratios.items())
            for key, values in (("update", record.updates), ("surprise", record.surprises)):
                named = zip(record.names, values, strict=False)
                figures.update((f"{self._prefix}{key}/{name}", value) for name, value in named if not math.isnan(value))
            own = {"loss": record.loss} | {f"lr/{at}": rate for at, rate in enumerate(record.lr)} | dict(record.figures)
            for name, activation in record.activations.items():
                own |= {f"activation_{key}/{name}": value for key, value in activation._asdict().items()}
            figures.update((self._prefix + key, value) for key, value in own.items() if value is not None)
            if record.noise:
                figures.update((f"{self._prefix}noise/{key}", value) for key, value in asdict(record.noise).items())
            tagged = {f"{self._prefix}histogram/{name}": histogram for name, histogram in histograms.items()}
            self._warn_of_keys(len(figures) + len(tagged))
            postponed: list[Callable[[], None]] = []
            for logger in self._loggers:
                send = functools.partial(self._send, logger, record.step, figures, tagged)
                if self._writing is not None and logger.is_the_scripts:
                    postponed.append(send)
                elif self._writing is None or len(self._writing) < _MOST_UNSENT:
                    self._do(send)
            if postponed:
                self._postponed.append(postponed)
        for finding in incidents:
            self._tell(finding)

    def _send(self, logger: Logger, step: int, figures: dict[str, float], histograms: dict[str, Histogram]) -> None:
        with self._excused(logger, logger.name, step):
            logger.write(step, figures, histograms)

    def _warn_of_keys(self, count: int) -> None:
        if count >= MANY_KEYS and not self._occurrences["keys"]:
            self._occurrences["keys"] += 1
            self._warn(
                f"watch is about to send {count:,} keys a step to {' and '.join(one.name for one in self._loggers)}, "
                "which slows the step and the dashboard. Pass by='layer' or a depth such as by=2, or a larger every=."
            )

    def _excused(self, output: object, name: str, step: int) -> contextlib.AbstractContextManager[None]:
        def tell(error: Exception) -> None:
            self._occurrences[output] += 1
            if math.log10(count := self._occurrences[output]).is_integer():
                lost = f", the {count:,}th that is lost" if count > 1 else ""
                self._warn(
                    f"watch could not write step {step} to {name}{lost} ({type(error).__name__}: {error}). Training "
                    "goes on, and later steps are tried again."
                )

        return catching(tell)

    def _tell(self, finding: Incident) -> None:
        self._occurrences[finding.kind] += 1
        count = self._occurrences[finding.kind]
        closer = f" To look closer: gradtap check --from {finding.first} {self.command}"
        closer *= finding.kind in ("nonfinite", "spike")
        if finding.kind == "overflow":
            if count == 1:
                self._warn(f"{finding} Later routine overflows go to the log alone.")
        elif count < 8:
            self._warn(f"{finding}{closer}")
        elif count.bit_count() == 1:
            self._warn(f"{finding} That makes {count} of this kind; the next warning comes at {2 * count}.{closer}")

    def _warn(self, message: str) -> None:
        warn(message, self._line)
