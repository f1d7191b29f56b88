"""Python's functions on files, made to go through the overlay."""

import abc
import builtins
import contextlib
import errno
import functools
import io
import os
import pathlib
import shutil
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from .interruptions import inside, keep_handlers_outside, thread
from .libraries import Libraries
from .listing import Entries, Entry
from .overlay import MOVED, PASSING, REMOVED, STAND_IN, Overlay, flags_of, is_folder, resolved
from .presence import mark_protected


class Protection:
    def __init__(self, variable: str) -> None:
        self._files = Overlay(variable)
        self.libraries = Libraries(self._files)

    def install(self) -> None:
        mark_protected()
        keep_handlers_outside()
        self._files.folder.mkdir(mode=0o700, exist_ok=True)
        get_code = self.libraries.importing(SourceFileLoader.get_code)
        SourceFileLoader.get_code = get_code  # type: ignore[method-assign]
        arounds: dict[str, Callable[..., Any]] = {"open": self._os_open, "truncate": self._truncate}
        arounds |= {"mkdir": self._mkdir, "symlink": self._link, "link": self._link}
        arounds |= dict.fromkeys(("rename", "replace"), self._rename)
        arounds |= dict.fromkeys(("remove", "unlink", "rmdir"), self._remove)
        arounds |= dict.fromkeys(("chmod", "utime", "setxattr"), self._set_attribute)
        arounds |= dict.fromkeys(("stat", "lstat", "readlink", "listxattr", "getxattr"), self._look)
        arounds |= {"access": self._access, "listdir": self._list, "scandir": self._list}
        replacements = {getattr(os, name): (around, "os") for name, around in arounds.items() if hasattr(os, name)}
        # Some of the standard library keeps these under names of its own, as pathlib does in Python 3.10.
        holders = [
            os,
            io,
            builtins,
            *map(sys.modules.get, ("bz2", "tarfile")),
            getattr(pathlib, "_NormalAccessor", None),
        ]
        for original, (around, module) in (replacements | {io.open: (self._open, "io")}).items():
            replacement = _Replacement(original, around)
            replacement.__module__ = module  # That is where pickle looks for it.
            for holder in filter(None, holders):
                for name in [name for name, value in vars(holder).items() if value is original]:
                    setattr(holder, name, replacement)
            for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                supported.update([replacement] * (original in supported))
        members = {"__init__": self.libraries.opening(io.FileIO.__init__), "__module__": "io"}
        vars(io)["FileIO"] = _LikeItsBase("FileIO", (io.FileIO,), members)

    # In the place of Python's functions

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # It is given the name, and goes on to `os.open`.
            with inside(False):
                return original(file, mode, *args, **kwargs)
        return original(self._files.target(file, flags_of(mode)), mode, *args, **kwargs)

    def _os_open(self, original: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        return original(self._files.target(path, flags, kwargs.get("dir_fd")), flags, *args, **kwargs)

    def _look(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        dir_fd = kwargs.get("dir_fd")
        follows = original.__name__ == "stat" and kwargs.get("follow_symlinks", True) and self._files.has_changes()
        seen = self._files.target(path, 0, dir_fd) if follows else self._files.seen(path, dir_fd)
        return original(seen, *args, **kwargs)

    def _access(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(FileNotFoundError):
            return self._look(original, path, *args, **kwargs)
        return False

    def _list(self, original: Callable[..., Any], path: Any = None) -> Any:
        if not self._files.has_changes():
            return original(path)
        given = f"/proc/self/fd/{path}" if isinstance(path, int) else self._files.seen("." if path is None else path)
        folder, entries = Path(os.path.realpath(os.fsdecode(given))), original(path if isinstance(path, int) else given)
        found = [(entry, folder / os.fsdecode(getattr(entry, "name", entry))) for entry in entries]
        found = [(entry, file) for entry, file in found if self._files.is_shown(file)]
        if isinstance(entries, list):
            return [name for name, _ in found]
        named = "" if isinstance(path, int) else "." if path is None else os.fspath(path)
        return Entries([self._entry(entry, named, file) for entry, file in found])

    def _entry(self, entry: os.DirEntry[Any], folder: Any, file: Path) -> Any:
        """The real one may give the path of a stand-in away, or describe the old file."""
        path = os.path.join(folder, entry.name)  # noqa: PTH118 - it must stay as the script has written it
        is_true = path == entry.path and not os.path.lexists(self._files.stand_in(file))
        return entry if is_true else Entry(entry.name, path, file)

    def _truncate(self, original: Callable[..., Any], path: Any, length: int) -> Any:
        return original(self._files.target(path, os.O_WRONLY), length)

    def _mkdir(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if (full := self._files.path(path, kwargs.get("dir_fd"))) is None:
            original(path, *args, **kwargs)
        elif self._files.is_gone(full) and is_folder(full):
            self._files.withdraw(REMOVED, full)
        else:
            original(place := self._files.place_for(full), *args, **_without_folders(kwargs))
            self._files.note_new(place)

    def _link(self, original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if (full := self._files.path(dst, kwargs.get("dir_fd", kwargs.get("dst_dir_fd")))) is None:
            original(src, dst, *args, **kwargs)
            return
        place = self._files.place_for(full)
        source = resolved(src, kwargs.get("src_dir_fd"), follow=True) if original.__name__ == "link" else None
        if source and self._files.existed(source) and not os.path.lexists(place):
            shutil.copy2(self._files.target(source, 0), place)  # A write under the new name would reach the old file.
        else:
            original(source or src, place, *args, **_without_folders(kwargs))
        self._files.note_new(place)

    def _set_attribute(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        target = self._files.target(path, 0, kwargs.get("dir_fd"))
        if not ((full := resolved(target, kwargs.get("dir_fd"), follow=True)) and self._files.existed(full)):
            original(target, *args, **kwargs)

    def _remove(self, original: Callable[..., Any], path: Any, *, dir_fd: int | None = None) -> None:
        if (full := self._files.path(path, dir_fd)) is None:
            original(path, dir_fd=dir_fd)
            return
        seen = Path(self._files.seen(full))
        if original.__name__ == "rmdir" and is_folder(seen):
            if self._files.children(seen):
                raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
            for hidden in () if self._files.existed(seen) else seen.glob(f".*{self._files.suffix}"):
                hidden.unlink()
        if self._files.existed(full):
            self._files.note(REMOVED, full)
        if not self._files.existed(seen):
            original(seen)

    def _rename(self, original: Callable[..., Any], src: Any, dst: Any, **folders: int | None) -> None:
        source = self._files.path(src, folders.get("src_dir_fd"))
        target = self._files.path(dst, folders.get("dst_dir_fd"))
        if source is None or target is None:
            original(src, dst, **folders)
        elif source != target:
            self._move(original, source, target, functools.partial(shutil.copy2, follow_symlinks=False))

    def _move(self, rename: Callable[..., Any], source: Path, target: Path, copy: Callable[[Path, Path], Any]) -> None:
        """`copy` is for a file that existed. Those in a folder are only linked to, since there may be many."""
        seen = Path(self._files.seen(source))
        seen.lstat()
        if is_folder(seen) and (self._files.existed(seen) or self._files.existed(target)):
            if self._files.is_gone(target) or not os.path.lexists(target):
                self._mkdir(os.mkdir, target)
            folder = Path(self._files.seen(target))
            if self._files.children(folder):
                raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(target))
            if self._files.existed(seen) and not self._files.existed(folder):
                self._files.note(PASSING, folder)
            for child in self._files.children(seen):
                self._move(rename, child, folder / child.name, self._link_for_now)
            self._remove(os.rmdir, source)
            return
        if self._files.existed(target):
            self._files.note(STAND_IN, target := self._files.stand_in(target))
        if self._files.existed(seen):
            target.unlink(missing_ok=True)
            copy(seen, target)
        else:
            rename(seen, target)
        if self._files.existed(source):
            self._files.note(REMOVED, source)
        for path in target, *(target.rglob("*") if is_folder(target) else ()):
            self._files.note_new(path)
            if path.name.endswith(self._files.suffix):
                self._files.note(STAND_IN, path)
            if self._files.has(PASSING, seen / path.relative_to(target)):
                self._files.note(PASSING, path)

    def _link_for_now(self, source: Path, target: Path) -> None:
        target.symlink_to(source.readlink() if source.is_symlink() else f"{MOVED}{source}")
        self._files.note(PASSING, target)


class _LikeItsBase(abc.ABCMeta):
    """Python's own files stay instances of the class that is replaced."""

    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(cls.__base__ if cls is io.FileIO else cls, instance)  # type: ignore[arg-type]


class _Replacement:
    """Like the built-in function that it stands for, it does not turn into a method as an attribute of a class."""

    def __init__(self, original: Callable[..., Any], around: Callable[..., Any]) -> None:
        self.__wrapped__, self._around = original, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if thread.is_inside:
            return self.__wrapped__(*args, **kwargs)
        with inside():
            return self._around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__name__)


def _without_folders(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if not name.endswith("dir_fd")}
