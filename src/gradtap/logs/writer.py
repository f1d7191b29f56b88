"""Appending to `gradients.jsonl`."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from gradtap.catching import catching, raise_interruption
from gradtap.errors import BadValueError
from gradtap.logs.format import FILE_NAME, format_header, parse, read_header


class LogWriter:
    """It follows the path and not the file, so the log may be moved away mid-run."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / FILE_NAME
        self._file: BinaryIO | None = None
        """Stays open for its lock, which tells another job that this one is still running."""
        self._left: os.stat_result | None = None
        """The file as the last line left it."""

    def require_ours(self) -> None:
        """Raise if something else is in the log's place. What cannot be looked at is left to `append`."""
        directory = self.path.parent
        with catching(kind=OSError):
            if directory.exists() and not directory.is_dir():
                raise BadValueError(f"{directory} is a file. Pass a directory, for watch to put {FILE_NAME} in.")
            if self.path.is_dir() or self.path.is_fifo():
                raise BadValueError(f"{self.path} is not a regular file. Choose another directory.")
            if self.path.is_file():
                with self.path.open("rb") as file:
                    try:
                        read_header(file, self.path)
                    except BadValueError as error:
                        raise BadValueError(f"{error} It is left as it is; choose another directory.") from None

    def append(self, lines: str, facts: Mapping[str, object]) -> None:
        """Add whole lines or nothing. `facts` go into the header, if the file is new."""
        file = self._opened()
        end = _mend_tail(file)
        data = memoryview((lines if end else format_header(facts) + lines).encode())
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            with contextlib.suppress(OSError):
                file.truncate(end)
            raise
        finally:
            self._left = os.fstat(file.fileno())

    def replace_last(self, old: str, new: str) -> None:
        """Unless the file ends otherwise by now."""
        if self._growth():
            return
        file, data = self._opened(), old.encode()
        start = file.seek(max(file.seek(0, os.SEEK_END) - len(data), 0))
        if start and file.read() == data:
            file.truncate(start)
            self._left = os.fstat(file.fileno())
            self.append(new, {})

    def close(self) -> None:
        if self._file:
            self._close()
        self._file = None

    def _growth(self) -> int:
        """In bytes, since the last line. It is negative too if the file is gone, or is another."""
        now = self.path.stat() if self._left and self.path.is_file() else None
        return now.st_size - self._left.st_size if now and self._left and os.path.samestat(now, self._left) else -1

    def _opened(self) -> BinaryIO:
        growth = self._growth()
        if self._file and growth == 0 and _lock(self._file):
            return self._file
        self.close()
        self.require_ours()
        if growth > 0:
            self._move_aside()
        while True:
            if not self.path.parent.is_dir():
                self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = file = self.path.open("a+b", buffering=0)
            self._close = weakref.finalize(self, file.close)
            self._close.atexit = False
            if _lock(file):
                return file
            self.close()
            self._move_aside()

    def _move_aside(self) -> None:
        """Of two writers, the one that notices gives way. Making the directory claims it, also between processes."""
        for number in itertools.count(2):
            with contextlib.suppress(FileExistsError):
                (directory := self.path.parent / f"watch-{number}").mkdir()
                self.path, self._left = directory / FILE_NAME, None
                return


def _lock(file: BinaryIO) -> bool:
    """False if another process has it. Unlike `flock`'s, this lock does not live on in forked data loaders."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            raise_interruption(error)
            return error.errno not in (errno.EACCES, errno.EAGAIN)  # Some file systems have no locks.
    return True


def _mend_tail(file: BinaryIO) -> int:
    """Drop what a kill left of a last line, or end the line if it is whole. Returns the new size."""
    size = start = file.seek(0, os.SEEK_END)
    reach = 1  # nearly always, the last byte settles it
    while start:
        reach = min(reach, start)
        start = file.seek(start - reach)
        if (newline := file.read(reach).rfind(b"\n")) >= 0:
            start += newline + 1
            break
        reach = 1 << 16
    if start == size:
        return size
    file.seek(start)
    return size + file.write(b"\n") if parse(file.read()) else file.truncate(start)
