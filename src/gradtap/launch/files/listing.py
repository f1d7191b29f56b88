"""What `os.scandir` gives the job, where the entries on the disk would tell it something else."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Entries(Iterator[Any], contextlib.AbstractContextManager[Any]):
    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass


class Entry:
    """It asks Python's functions each time, and so the overlay."""

    def __init__(self, name: Any, path: Any, file: Path) -> None:
        self.name, self.path, self._file = name, path, file

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self._file.stat(follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self._file.lstat().st_ino

    def is_symlink(self) -> bool:
        return self._file.is_symlink()

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return (follow_symlinks or not self.is_symlink()) and self._file.is_dir()

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return (follow_symlinks or not self.is_symlink()) and self._file.is_file()

    def is_junction(self) -> bool:
        return False
