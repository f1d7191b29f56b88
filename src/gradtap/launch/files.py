"""Under `gradtap check`, keeping the job's Python processes from changing any file that existed before.

A write to such a file goes to a *stand-in*: a hidden file beside it, which later reads get too. Removing it is only
noted, and hides it. So the original is never touched, even if the job is killed or a real job is writing to it. New
files are made as usual. The processes of a host share their notes through a folder, with one small file for each.

It imports the standard library alone, since the start-up module loads it in every process.
"""

import builtins
import contextlib
import errno
import functools
import hashlib
import io
import os
import pathlib
import re
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

NEW, REMOVED, STAND_IN = "new", "removed", "stand-in"
PASSING = "passing"
"""Of a new file that is deleted in the end."""
_PROBING = "probing"
_CHANGES = "changes"
"""Until this note is there, the job sees the files as they are."""

_PATH_NAMES = {"f", "filename", "path", "where"}
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SYSTEM = re.compile("/(dev/(?!shm/)|proc/|sys/)")
_CACHES = re.compile(r"/(__pycache__|\.cache|\.triton)/")
_TEMPORARY = re.compile(r"tmp|torchelastic_|torchinductor_|pymp-|gradtap-")

# A tracker reads its own variable. Weights & Biases is also told directly, since a script may pass `mode=`.
_TRACKERS = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "NEPTUNE_MODE": "debug", "CLEARML_OFFLINE_MODE": "1"}


class Protection:
    def __init__(self, variable: str) -> None:
        self._suffix = f".gradtap-{variable[-8:]}"
        self.folder = Path(tempfile.gettempdir(), f"gradtap-files-{variable[-8:]}")
        self._thread = threading.local()

    def install(self) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        trackers = {"MLFLOW_TRACKING_URI": f"file:{self.folder}/mlflow", "COMET_START_ONLINE": "0"}
        os.environ.update(_TRACKERS | trackers | {"COMET_OFFLINE_DIRECTORY": str(self.folder)})
        arounds: dict[str, Callable[..., Any]] = {"open": self._os_open, "truncate": self._truncate}
        arounds |= {"mkdir": self._mkdir, "symlink": self._link, "link": self._link}
        arounds |= dict.fromkeys(("rename", "replace"), self._rename)
        arounds |= dict.fromkeys(("remove", "unlink", "rmdir"), self._remove)
        arounds |= dict.fromkeys(("chmod", "utime"), self._set_attribute)
        arounds |= dict.fromkeys(("stat", "lstat", "readlink"), self._look)
        arounds |= {"access": self._access, "listdir": self._list, "scandir": self._list}
        replacements = {getattr(os, name): (around, "os") for name, around in arounds.items()}
        # Some of the standard library keeps these under names of its own, as pathlib does in Python 3.10.
        holders = [
            os,
            io,
            builtins,
            *map(sys.modules.get, ("bz2", "tarfile")),
            getattr(pathlib, "_NormalAccessor", None),
        ]
        for original, (around, module) in (replacements | {io.open: (self._open, "io")}).items():
            replacement = _Replacement(original, around, self._thread)
            replacement.__module__ = module  # That is where pickle looks for it.
            for holder in filter(None, holders):
                for name in [name for name, value in vars(holder).items() if value is original]:
                    setattr(holder, name, replacement)
            for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                supported.update([replacement] * (original in supported))

    def saving(self, save: Callable[..., Any]) -> Callable[..., Any]:
        """For writers that take a path second, and open it outside Python."""
        return self._redirected(save, 1, os.O_CREAT | os.O_TRUNC)

    def loading(self, load: Callable[..., Any]) -> Callable[..., Any]:
        """For such readers, which take it first. A class stays a class, since annotations may name it."""
        redirected = self._redirected(load, 0, 0)
        if not isinstance(load, type):
            return redirected
        return type(load.__name__, (), {"__new__": lambda _, *args, **kwargs: redirected(*args, **kwargs)})

    def opening(self, init: Callable[..., Any]) -> Callable[..., Any]:
        """For the constructor of such a file, which takes a name and a mode. To h5py, "w-" is Python's "x"."""

        @functools.wraps(init)
        def redirected(file: object, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
            with _inside(self._thread):
                name = self._target(name, _flags("x" if mode == "w-" else mode))
            init(file, name, mode, *args, **kwargs)

        return redirected

    def _redirected(self, function: Callable[..., Any], at: int, flags: int) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def redirected(*args: Any, **kwargs: Any) -> Any:
            with _inside(self._thread):
                if len(args) > at:
                    args = *args[:at], self._target(args[at], flags), *args[at + 1 :]
                else:
                    kwargs |= {key: self._target(kwargs[key], flags) for key in kwargs.keys() & _PATH_NAMES}
            return function(*args, **kwargs)

        return redirected

    def discard_from_now_on(self) -> None:
        """What the job saves in a probe is not what training would have saved, so it must not stay."""
        with contextlib.suppress(FileNotFoundError):
            (self.folder / _PROBING).write_bytes(b"")

    def new_files(self) -> list[str]:
        noted = (path for path in self._noted(NEW) if not self._has(PASSING, path))
        return sorted(str(path) for path in noted if path.is_file() and _matters(path))

    def changed_files(self) -> list[str]:
        """Those that existed, and that the job has written to as far as it can tell."""
        return sorted(str(path.with_name(path.name[1:].removesuffix(self._suffix))) for path in self._noted(STAND_IN))

    def clean_up(self) -> None:
        """Another job may have written to a folder that this one has made."""
        with _inside(self._thread):
            for path in self._noted(STAND_IN):
                if _is_folder(path):
                    shutil.rmtree(path, ignore_errors=True)
                with contextlib.suppress(OSError):
                    path.unlink()
            for path in sorted(self._noted(PASSING), reverse=True):
                with contextlib.suppress(OSError):
                    path.rmdir() if _is_folder(path) else path.unlink()
            shutil.rmtree(self.folder, ignore_errors=True)

    # In the place of Python's functions

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # It is given the name, and goes on to `os.open`.
            with _inside(self._thread, False):
                return original(file, mode, *args, **kwargs)
        return original(self._target(file, _flags(mode)), mode, *args, **kwargs)

    def _os_open(self, original: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        return original(self._target(path, flags, kwargs.get("dir_fd")), flags, *args, **kwargs)

    def _look(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        follows = original.__name__ == "stat" and kwargs.get("follow_symlinks", True) and self._has_changes()
        seen = self._target(path, 0, kwargs.get("dir_fd")) if follows else self._seen(path, kwargs.get("dir_fd"))
        return original(seen, *args, **kwargs)

    def _access(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(FileNotFoundError):
            return self._look(original, path, *args, **kwargs)
        return False

    def _list(self, original: Callable[..., Any], path: Any = None) -> Any:
        if not self._has_changes():
            return original(path)
        given = f"/proc/self/fd/{path}" if isinstance(path, int) else self._seen("." if path is None else path)
        folder, entries = Path(os.path.realpath(os.fsdecode(given))), original(path if isinstance(path, int) else given)
        shown = [entry for entry in entries if self._is_shown(folder / os.fsdecode(getattr(entry, "name", entry)))]
        return shown if isinstance(entries, list) else _Entries(shown)

    def _truncate(self, original: Callable[..., Any], path: Any, length: int) -> Any:
        return original(self._target(path, os.O_WRONLY), length)

    def _mkdir(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if (full := self._path(path, kwargs.get("dir_fd"))) is None:
            original(path, *args, **kwargs)
        elif self._is_gone(full) and _is_folder(full):
            self._note_path(REMOVED, full).unlink(missing_ok=True)
        else:
            original(place := self._place_for(full), *args, **_without_folders(kwargs))
            self._note_new(place)

    def _link(self, original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if (full := self._path(dst, kwargs.get("dir_fd", kwargs.get("dst_dir_fd")))) is None:
            original(src, dst, *args, **kwargs)
            return
        place = self._place_for(full)
        source = _resolved(src, kwargs.get("src_dir_fd"), follow=True) if original.__name__ == "link" else None
        if source and self._existed(source) and not os.path.lexists(place):
            shutil.copy2(self._target(source, 0), place)  # A write under the new name would reach the old file.
        else:
            original(source or src, place, *args, **_without_folders(kwargs))
        self._note_new(place)

    def _set_attribute(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        target = self._target(path, 0, kwargs.get("dir_fd"))
        if not ((full := _resolved(target, kwargs.get("dir_fd"), follow=True)) and self._existed(full)):
            original(target, *args, **kwargs)

    def _remove(self, original: Callable[..., Any], path: Any, *, dir_fd: int | None = None) -> None:
        if (full := self._path(path, dir_fd)) is None:
            original(path, dir_fd=dir_fd)
            return
        seen = Path(self._seen(full))
        if original.__name__ == "rmdir" and _is_folder(seen):
            if self._children(seen):
                raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
            for hidden in () if self._existed(seen) else seen.glob(f".*{self._suffix}"):
                hidden.unlink()
        if self._existed(full):
            self._note(REMOVED, full)
        if not self._existed(seen):
            original(seen)

    def _rename(self, original: Callable[..., Any], src: Any, dst: Any, **folders: int | None) -> None:
        source, target = self._path(src, folders.get("src_dir_fd")), self._path(dst, folders.get("dst_dir_fd"))
        if source is None or target is None:
            original(src, dst, **folders)
        elif source != target:
            self._move(original, source, target, functools.partial(shutil.copy2, follow_symlinks=False))

    def _move(self, rename: Callable[..., Any], source: Path, target: Path, copy: Callable[[Path, Path], Any]) -> None:
        """`copy` is for a file that existed. Those in a folder are only linked to, since there may be many."""
        seen = Path(self._seen(source))
        seen.lstat()
        if _is_folder(seen) and (self._existed(seen) or self._existed(target)):
            if self._is_gone(target) or not os.path.lexists(target):
                self._mkdir(os.mkdir, target)
            folder = Path(self._seen(target))
            if self._children(folder):
                raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(target))
            if self._existed(seen) and not self._existed(folder):
                self._note(PASSING, folder)
            for child in self._children(seen):
                self._move(rename, child, folder / child.name, self._link_for_now)
            self._remove(os.rmdir, source)
            return
        if self._existed(target):
            self._note(STAND_IN, target := self._stand_in(target))
        if self._existed(seen):
            target.unlink(missing_ok=True)
            copy(seen, target)
        else:
            rename(seen, target)
        if self._existed(source):
            self._note(REMOVED, source)
        for path in target, *(target.rglob("*") if _is_folder(target) else ()):
            self._note_new(path)
            if self._has(PASSING, seen / path.relative_to(target)):
                self._note(PASSING, path)

    def _link_for_now(self, source: Path, target: Path) -> None:
        target.symlink_to(source.readlink() if source.is_symlink() else source)
        self._note(PASSING, target)

    # Which file is meant

    def _path(self, given: Any, dir_fd: int | None) -> Path | None:
        """Itself, if it is a link. A folder or a link on the way to it may have a stand-in."""
        if (path := _resolved(given, dir_fd, follow=False)) is None or dir_fd is not None or not self._has_changes():
            return path
        whole = Path(os.fsdecode(given)).absolute()
        folder = next((one for one in reversed(whole.parents) if os.path.lexists(self._stand_in(one))), None)
        return _resolved(self._stand_in(folder) / whole.relative_to(folder), None, follow=False) if folder else path

    def _seen(self, given: Any, dir_fd: int | None = None, *, creates: bool = False) -> Any:
        """What the job takes to be there: its own stand-in, or nothing."""
        if not self._has_changes() or (path := self._path(given, dir_fd)) is None:
            return given
        if os.path.lexists(stand_in := self._stand_in(path)):
            return str(stand_in)
        if not creates and self._has(REMOVED, path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), given)
        return given if path == _resolved(given, dir_fd, follow=False) else str(path)

    def _place_for(self, path: Path) -> Path:
        """For a new folder or link."""
        if self._has(REMOVED, path):
            self._note(STAND_IN, path := self._stand_in(path))
        return path

    def _children(self, folder: Path) -> list[Path]:
        return list(filter(self._is_shown, folder.iterdir()))

    def _is_shown(self, path: Path) -> bool:
        return not path.name.endswith(self._suffix) and not self._is_gone(path)

    def _has_changes(self) -> bool:
        return (self.folder / _CHANGES).exists()

    def _is_gone(self, path: Path) -> bool:
        return self._has(REMOVED, path) and not os.path.lexists(self._stand_in(path))

    def _target(self, given: Any, flags: int, dir_fd: int | None = None) -> Any:
        """What to open in the place of `given`."""
        given = self._seen(given, dir_fd, creates=bool(flags & os.O_CREAT))
        if (own := _resolved(given, dir_fd, follow=False)) is None:
            return given
        is_removed = self._is_gone(own)
        if (path := own if is_removed else _resolved(given, dir_fd, follow=True)) is None:
            return given
        stand_in = self._stand_in(path)
        if os.path.exists(stand_in):  # noqa: PTH110 - unlike Path's, it raises for no name
            return str(stand_in)
        if not flags & _WRITES:
            return given
        try:
            is_regular = is_removed or stat.S_ISREG(path.stat().st_mode)
        except FileNotFoundError:
            # TensorBoard shows every event file as a run.
            if "tfevents" in path.name:
                self._note(STAND_IN, stand_in)
                return str(stand_in)
            self._note_new(path)
            return given
        if is_regular and not self._existed(path) and flags & os.O_TRUNC:
            self._note_new(path)
        if not is_regular or not self._existed(path):
            return given
        if flags & os.O_EXCL and not is_removed:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), given)
        self._note(STAND_IN, stand_in)
        if not flags & os.O_EXCL:
            with contextlib.suppress(FileExistsError), stand_in.open("xb") as copy:
                if not (flags & os.O_TRUNC or is_removed):
                    with path.open("rb") as old:
                        shutil.copyfileobj(old, copy)
        return str(stand_in)

    def _existed(self, path: Path) -> bool:
        is_ours = any(part.endswith(self._suffix) for part in path.parts) or self.folder in path.parents
        return os.path.lexists(path) and not is_ours and not any(self._has(NEW, one) for one in (path, *path.parents))

    def _stand_in(self, path: Path) -> Path:
        return path.parent / f".{path.name[-150:]}{self._suffix}"

    def _note_path(self, kind: str, path: Path) -> Path:
        return self.folder / f"{kind}-{hashlib.blake2b(os.fsencode(path), digest_size=12).hexdigest()}"

    def _note_new(self, path: Path) -> None:
        if not any(part.endswith(self._suffix) for part in path.parts):
            self._note(NEW, path)
            if (self.folder / _PROBING).exists() and _matters(path):
                self._note(PASSING, path)

    def _note(self, kind: str, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):  # The command has cleaned up, and this process is about to end.
            self._note_path(kind, path).write_bytes(os.fsencode(path))
            if kind in (REMOVED, STAND_IN):
                (self.folder / _CHANGES).write_bytes(b"")

    def _has(self, kind: str, path: Path) -> bool:
        return self._note_path(kind, path).exists()

    def _noted(self, kind: str) -> list[Path]:
        texts = []
        for note in self.folder.glob(f"{kind}-*"):
            with contextlib.suppress(FileNotFoundError):
                texts.append(note.read_bytes())
        return [Path(os.fsdecode(text)) for text in texts if text]


class _Entries(contextlib.AbstractContextManager[Any]):
    """As `os.scandir` returns them."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass


class _Replacement:
    """Like the built-in function that it stands for, it does not turn into a method as an attribute of a class."""

    def __init__(self, original: Callable[..., Any], around: Callable[..., Any], thread: threading.local) -> None:
        self.__wrapped__, self._around, self._thread = original, around, thread

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._thread, "is_inside", False):
            return self.__wrapped__(*args, **kwargs)
        with _inside(self._thread):
            return self._around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__name__)


@contextlib.contextmanager
def _inside(thread: threading.local, is_inside: bool = True) -> Iterator[None]:
    before, thread.is_inside = getattr(thread, "is_inside", False), is_inside
    try:
        yield
    finally:
        thread.is_inside = before


def _flags(mode: str) -> int:
    letters = {"w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT, "x": os.O_CREAT | os.O_EXCL, "+": os.O_RDWR}
    return sum(letters.get(letter, 0) for letter in mode)


def _matters(path: Path) -> bool:
    """False for caches and temporary files."""
    temporary = Path(os.path.realpath(tempfile.gettempdir()))
    is_temporary = temporary in path.parents and _TEMPORARY.match(path.relative_to(temporary).parts[0])
    return not is_temporary and not _CACHES.search(f"{path}/")


def _without_folders(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if not name.endswith("dir_fd")}


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _resolved(given: object, dir_fd: int | None, *, follow: bool) -> Path | None:
    """None for a descriptor, a file object or a device."""
    if not isinstance(given, str | bytes | os.PathLike):
        return None
    path = Path(f"/proc/self/fd/{dir_fd}" if dir_fd is not None else "", os.fsdecode(given))
    # /dev/stdout may lead to a file, and is still meant for output.
    if dir_fd is None and _SYSTEM.match(str(path)):
        return None
    path = (
        Path(os.path.realpath(path))
        if follow or path.name in ("", "..")
        else Path(os.path.realpath(path.parent), path.name)
    )
    return None if _SYSTEM.match(str(path)) else path
