"""Where a watch's figures go: the log, the loggers and the warnings."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradtap.errors import GradtapWarning
from gradtap.monitor.findings import Finding, Judge
from gradtap.monitor.log import LogWriter, format_step
from gradtap.monitor.loggers import PREFIX, Logger
from gradtap.monitor.record import Record
from gradtap.ops.histograms import Histogram
from gradtap.ops.statistics import Stats
from gradtap.step.tap import Binding


class Line(NamedTuple):
    """All that is known of one step."""

    record: Record
    rows: Stats
    ratios: dict[str, float]
    histograms: dict[str, Histogram]


class Outputs:
    """The log, the loggers and the warnings. Each fails on its own, and is tried again at the next step."""

    def __init__(self, log: LogWriter, loggers: Sequence[Logger]) -> None:
        self._log, self._loggers, self._judge = log, loggers, Judge()
        self._occurrences: Counter[object] = Counter()

    def log(self, binding: Binding, line: Line) -> None:
        path, engine = self._log.path, binding.engine
        with self._excused(self._log, str(path), line.record.step):
            facts = {"engine": engine.name, "engine_version": engine.version, "world_size": binding.ranks.size}
            self._log.append(format_step(*line), facts)
        if self._log.path != path:
            _warn(f"another watch or job has written to {path}. This watch goes on in {self._log.path}.")

    def tell_of_gap(self, step: int, error: Exception) -> None:
        self._occurrences["gap"] += 1
        if self._occurrences["gap"] == 1:
            _warn(
                f"watch could not measure step {step} ({type(error).__name__}: {error}) Training goes on, and later "
                "steps are tried again. The log counts such gaps, and they are not warned of again."
            )

    def announce(self, line: Line) -> None:
        """Tell the loggers, and warn of what is found."""
        record, rows, ratios, histograms = line
        if self._loggers:
            figures = {f"{PREFIX}norm": record.norm}
            if record.clip != 1:
                figures[f"{PREFIX}clip"] = record.clip
            figures.update((f"{PREFIX}norm/{name}", stat.norm) for name, stat in rows.items())
            figures.update((f"{PREFIX}ratio/{name}", ratio) for name, ratio in ratios.items())
            tagged = {f"{PREFIX}histogram/{name}": histogram for name, histogram in histograms.items()}
            for logger in self._loggers:
                with self._excused(logger, logger.name, record.step):
                    logger.write(record.step, figures, tagged)
        for finding in self._judge.see(record):
            self._tell(finding)

    @contextlib.contextmanager
    def _excused(self, output: object, name: str, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._occurrences[output] += 1
            if math.log10(count := self._occurrences[output]).is_integer():
                lost = f", the {count:,}th that is lost" if count > 1 else ""
                _warn(
                    f"watch could not write step {step} to {name}{lost} ({type(error).__name__}: {error}). Training "
                    "goes on, and later steps are tried again."
                )

    def _tell(self, finding: Finding) -> None:
        self._occurrences[finding.kind] += 1
        count = self._occurrences[finding.kind]
        if finding.kind == "overflow":
            if count == 1:
                _warn(f"{finding} Later routine overflows go to the log alone.")
        elif count < 8:
            _warn(str(finding))
        elif count.bit_count() == 1:
            _warn(f"{finding} That makes {count} of this kind; the next warning comes at {2 * count}.")


def _warn(message: str) -> None:
    warnings.warn(message, GradtapWarning, stacklevel=2)
