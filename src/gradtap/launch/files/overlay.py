"""Which file a name means to the job, and the notes that its processes share on that."""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

NEW, REMOVED, STAND_IN = "new", "removed", "stand-in"
PASSING = "passing"
"""Of a new file that is deleted in the end."""
_PROBING = "probing"
_CHANGES = "changes"
"""Until this note is there, the job sees the files as they are."""

MOVED = "/."
"""Begins the path in a link that stands for an old file, whose folder the job has renamed."""

_MOST_BYTES, _MOST_LINKS = 1 << 30, 40

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SYSTEM = re.compile("/(dev/(?!shm/)|proc/|sys/)")
_CACHES = re.compile(r"/(__pycache__|\.cache|\.triton|[A-Z2-7]{52})/")
"""The last is one of Triton's entries, wherever TRITON_CACHE_DIR puts it."""
_TEMPORARY = re.compile(r"tmp|torchelastic_|torchinductor_|pymp-|gradtap-")


class Overlay:
    def __init__(self, variable: str) -> None:
        self.suffix = f".gradtap-{variable[-8:]}"
        self.folder = Path(tempfile.gettempdir(), f"gradtap-files-{variable[-8:]}")
        self._thread, self._here = threading.local(), Path("/")
        with contextlib.suppress(FileNotFoundError):
            self._here = Path.cwd()

    def discard_from_now_on(self) -> None:
        """What the job saves in a probe is not what training would have saved, so it must not stay."""
        with contextlib.suppress(FileNotFoundError):
            (self.folder / _PROBING).write_bytes(b"")

    def new_files(self) -> list[str]:
        noted = (path for path in self._noted(NEW) if not self.has(PASSING, path))
        return sorted(str(path) for path in noted if path.is_file() and _matters(path, self._here))

    def changed_files(self) -> list[str]:
        """Those that existed, and that the job has written to as far as it can tell."""
        stand_ins = (path for path in self._noted(STAND_IN) if path.name.endswith(self.suffix))
        return sorted(str(path.with_name(path.name[1:].removesuffix(self.suffix))) for path in stand_ins)

    def clean_up(self) -> None:
        """Another job may have written to a folder that this one has made."""
        for path in self._noted(STAND_IN):
            if is_folder(path):
                shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                path.unlink()
        for path in sorted(self._noted(PASSING), reverse=True):
            with contextlib.suppress(OSError):
                path.rmdir() if is_folder(path) else path.unlink()
        shutil.rmtree(self.folder, ignore_errors=True)

    # Which file is meant

    def path(self, given: Any, dir_fd: int | None) -> Path | None:
        """Itself, if it is a link. A folder or a link on the way to it may have a stand-in."""
        if (path := resolved(given, dir_fd, follow=False)) is None or dir_fd is not None or not self.has_changes():
            return path
        whole = Path(os.fsdecode(given)).absolute()
        folder = next((one for one in reversed(whole.parents) if os.path.lexists(self.stand_in(one))), None)
        return resolved(self.stand_in(folder) / whole.relative_to(folder), None, follow=False) if folder else path

    def seen(self, given: Any, dir_fd: int | None = None, *, creates: bool = False) -> Any:
        """What the job takes to be there: its own stand-in, or nothing."""
        if not self.has_changes() or (path := self.path(given, dir_fd)) is None:
            return given
        if os.path.lexists(stand_in := self.stand_in(path)):
            return str(stand_in)
        if not creates and self.has(REMOVED, path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), given)
        return given if path == resolved(given, dir_fd, follow=False) else str(path)

    def place_for(self, path: Path) -> Path:
        """For a new folder or link."""
        if self.has(REMOVED, path):
            self.note(STAND_IN, path := self.stand_in(path))
        return path

    def children(self, folder: Path) -> list[Path]:
        return list(filter(self.is_shown, folder.iterdir()))

    def is_shown(self, path: Path) -> bool:
        return self.suffix not in path.name and not self.is_gone(path)

    def has_changes(self) -> bool:
        return (self.folder / _CHANGES).exists()

    def is_gone(self, path: Path) -> bool:
        return self.has(REMOVED, path) and not os.path.lexists(self.stand_in(path))

    def target(self, given: Any, flags: int, dir_fd: int | None = None) -> Any:
        """What to open in the place of `given`."""
        given = self.seen(given, dir_fd, creates=bool(flags & os.O_CREAT))
        if (own := resolved(given, dir_fd, follow=False)) is None:
            return given
        if link := _moved_link_behind(own):  # It leads to the old file itself, whatever has that name now.
            if flags & _WRITES and not flags & os.O_EXCL:
                self._copy(link, link, is_empty=bool(flags & os.O_TRUNC))
            return given
        if (path := own if self.is_gone(own) else resolved(given, dir_fd, follow=True)) is None:
            return given
        if (is_removed := self.is_gone(path)) and not flags & os.O_CREAT:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), given)
        stand_in = self.stand_in(path)
        if os.path.exists(stand_in):  # noqa: PTH110 - unlike Path's, it raises for no name
            return str(stand_in)
        if not flags & _WRITES:
            return given
        try:
            is_regular = is_removed or stat.S_ISREG(path.stat().st_mode)
        except FileNotFoundError:
            # TensorBoard shows every event file as a run.
            if "tfevents" in path.name:
                self.note(STAND_IN, stand_in)
                return str(stand_in)
            self.note_new(path)
            return given
        if is_regular and not self.existed(path) and flags & os.O_TRUNC:
            self.note_new(path)
        if not is_regular or not self.existed(path):
            return given
        if flags & os.O_EXCL and not is_removed:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), given)
        self.note(STAND_IN, stand_in)
        if not (flags & os.O_EXCL or is_removed):
            self._copy(path, stand_in, is_empty=bool(flags & os.O_TRUNC))
        return str(stand_in)

    def _copy(self, old: Path, place: Path, *, is_empty: bool) -> None:
        """Another rank may open it at the same moment, so it gets its name only once it is whole."""
        with contextlib.suppress(FileNotFoundError), self.locked("copying"):
            if place.exists() and not _is_moved(place):
                return
            self.note(STAND_IN, part := self.stand_in(place.with_name(os.urandom(8).hex())))
            part.touch(0o600)
            if not is_empty:
                shutil.copyfile(old, part)
            with contextlib.suppress(PermissionError):  # Some file systems have no modes.
                shutil.copymode(old, part)
            part.replace(place)
            self.withdraw(STAND_IN, part)

    def is_large(self, path: Path) -> bool:
        """Whether it is an old file that the job has not changed, and too large to copy in case it does."""
        is_old = self.existed(path) and not self.has(REMOVED, path) and not self.stand_in(path).exists()
        return is_old and path.stat().st_size > _MOST_BYTES

    def existed(self, path: Path) -> bool:
        is_ours = any(part.endswith(self.suffix) for part in path.parts) or path.is_relative_to(self.folder)
        return os.path.lexists(path) and not is_ours and not any(self.has(NEW, one) for one in (path, *path.parents))

    def stand_in(self, path: Path) -> Path:
        return path.parent / f".{path.name[-150:]}{self.suffix}"

    # The notes

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """A signal handler may ask for a lock that its own thread holds, and must not wait for that."""
        if name in (held := vars(self._thread)):
            yield
            return
        with (self.folder / name).open("w") as lock:
            try:
                held[name] = True
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # A child that was forked meanwhile keeps the file open.
                held.pop(name, None)

    def withdraw(self, kind: str, path: Path) -> None:
        self._note_path(kind, path).unlink(missing_ok=True)

    def note_new(self, path: Path) -> None:
        if not any(part.endswith(self.suffix) for part in path.parts):
            self.note(NEW, path)
            if (self.folder / _PROBING).exists() and _matters(path, self._here):
                self.note(PASSING, path)

    def note(self, kind: str, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):  # The command has cleaned up, and this process is about to end.
            if kind == STAND_IN:  # That may have been another rank's command, and then this one's is still to come.
                self.folder.mkdir(mode=0o700, exist_ok=True)
            self._note_path(kind, path).write_bytes(os.fsencode(path))
            if kind in (REMOVED, STAND_IN):
                (self.folder / _CHANGES).write_bytes(b"")

    def has(self, kind: str, path: Path) -> bool:
        return self._note_path(kind, path).exists()

    def _noted(self, kind: str) -> list[Path]:
        texts = []
        for note in self.folder.glob(f"{kind}-*"):
            with contextlib.suppress(FileNotFoundError):
                texts.append(note.read_bytes())
        return [Path(os.fsdecode(text)) for text in texts if text]

    def _note_path(self, kind: str, path: Path) -> Path:
        return self.folder / f"{kind}-{hashlib.blake2b(os.fsencode(path), digest_size=12).hexdigest()}"


def _matters(path: Path, here: Path) -> bool:
    """False for caches and temporary files. The folders that lead to the working directory count as neither."""
    here, temporary = here if here in path.parents else Path("/"), Path(os.path.realpath(tempfile.gettempdir()))
    is_in_temporary = temporary in path.parents and temporary not in here.parents
    is_temporary = is_in_temporary and _TEMPORARY.match(path.relative_to(temporary).parts[0])
    return not is_temporary and not _CACHES.search(f"/{path.relative_to(here)}/")


def _is_moved(path: Path) -> bool:
    return os.path.islink(path) and os.readlink(path).startswith(f"{MOVED}/")  # noqa: PTH114, PTH115 - Path tidies it


def _moved_link_behind(path: Path | None) -> Path | None:
    for _ in range(_MOST_LINKS):
        if path is None or not os.path.islink(path):  # noqa: PTH114 - unlike Path's, it raises for no name
            break
        if _is_moved(path):
            return path
        path = resolved(path.parent / path.readlink(), None, follow=False)
    return None


def flags_of(mode: str) -> int:
    letters = {"w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT, "x": os.O_CREAT | os.O_EXCL, "+": os.O_RDWR}
    return sum(letters.get(letter, 0) for letter in mode)


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def resolved(given: object, dir_fd: int | None, *, follow: bool) -> Path | None:
    """None for a descriptor, a file object or a device."""
    if not isinstance(given, str | bytes | os.PathLike):
        return None
    path = Path(f"/proc/self/fd/{dir_fd}" if dir_fd is not None else "", os.fsdecode(given))
    # /dev/stdout may lead to a file, and is still meant for output.
    if dir_fd is None and _SYSTEM.match(str(path)):
        return None
    if follow or path.name in ("", ".."):
        path = Path(os.path.realpath(path))
    else:
        path = Path(os.path.realpath(path.parent), path.name)
    return None if _SYSTEM.match(str(path)) else path
