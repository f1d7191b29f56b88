"""The page's data for logs that are still being written."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gradtap.errors import BadValueError
from gradtap.logs.reader import Log, LogReader, NoStepsError, logs_in
from gradtap.logs.record import Record
from gradtap.report.page import page_data
from gradtap.report.review import labelled, labels_for
from gradtap.report.summary import Summary, summarise


class _Summarised(NamedTuple):
    records: list[Record]
    files: int
    summary: Summary


class Follower:
    def __init__(self, given: Sequence[Path]) -> None:
        """Reads what is there. It waits for a log that is not, and raises for a file that is no log."""
        self.data = ""
        self._given = given
        self._readers: dict[Path, LogReader] = {}
        self._runs: dict[str, _Summarised] = {}
        self._notices: list[str] = []
        if errors := self.refresh():
            raise errors[0]

    def refresh(self) -> list[BadValueError]:
        """Brings `data` up to date. Returns the errors of the logs that cannot be read, which the page shows too."""
        paths = logs_in(self._given)
        self._readers = {path: self._readers.get(path) or LogReader(path, growing=True) for path in paths}
        runs, notices, errors = {}, [], []
        for path, label in zip(paths, labels_for(paths), strict=True):
            try:
                logs = self._readers[path].read()
            except NoStepsError:
                notices.append(f"Waiting for the first step in {path}.")
            except BadValueError as error:
                errors.append(error)
                notices.append(str(error))
            else:
                for number, (log, name) in enumerate(labelled(logs, label)):
                    key = f"{path}:{number}"
                    runs[key] = self._summarised(key, log, name)
        is_same = list(runs) == list(self._runs) and all(run is self._runs[key] for key, run in runs.items())
        if not is_same or notices != self._notices:
            self._runs, self._notices = runs, notices
            self.data = page_data([run.summary for run in runs.values()], notices)
        return errors

    def _summarised(self, key: str, log: Log, label: str) -> _Summarised:
        known, files = self._runs.get(key), len(self._readers)
        if known and known.records is log.records and (known.summary.label, known.files) == (label, files):
            return known
        summary = summarise(log, label, files)
        summary.drawing["key"] = key  # The page knows the run by this, since another run can change its label.
        return _Summarised(log.records, files, summary)
