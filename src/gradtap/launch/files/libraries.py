"""Wrappers for what reaches files without Python's functions: libraries in C, the compiler, and `import`."""

import contextlib
import errno
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

from .databases import uri_for
from .interruptions import inside
from .overlay import Overlay, flags_of, resolved

_PATH_NAMES = {"f", "filename", "path", "where", "source"}

# A tracker reads its own variable. Weights & Biases is also told directly, since a script may pass `mode=`.
_TRACKERS = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "NEPTUNE_MODE": "debug", "CLEARML_OFFLINE_MODE": "1"}


class Libraries:
    def __init__(self, files: Overlay) -> None:
        self._files = files

    def silence_trackers(self) -> None:
        trackers = {"MLFLOW_TRACKING_URI": f"file:{self._files.folder}/mlflow", "COMET_START_ONLINE": "0"}
        os.environ.update(_TRACKERS | trackers | {"COMET_OFFLINE_DIRECTORY": str(self._files.folder)})

    def building(self, build: Callable[..., Any]) -> Callable[..., Any]:
        """For what writes sources for a compiler, which would otherwise see the old ones.

        Torch's own cache is brought up to date. A folder of the user's is not, and the build goes elsewhere.
        """

        @functools.wraps(build)
        def unprotected(*args: Any, **kwargs: Any) -> Any:
            import inspect  # It is slow to import, and torch has done that by now.

            call = inspect.signature(build).bind(*args, **kwargs)
            with inside():
                if call.arguments.get("build_directory"):
                    (folder := self._files.folder / f"build-{call.arguments['name']}").mkdir(exist_ok=True)
                    call.arguments["build_directory"] = str(folder)
                return build(*call.args, **call.kwargs)

        return unprotected

    def importing(self, get_code: Callable[..., Any]) -> Callable[..., Any]:
        """A script may write a module anew and then import it, as Transformers does with a model's own code."""

        def redirected(loader: SourceFileLoader, fullname: str) -> Any:
            seen = loader.path
            with inside(), contextlib.suppress(FileNotFoundError):
                seen = self._files.target(seen, 0) if self._files.has_changes() else seen
            if seen == loader.path:
                return get_code(loader, fullname)
            return loader.source_to_code(loader.get_data(seen), loader.path)

        return redirected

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
        def redirected(opened: object, *args: Any, **kwargs: Any) -> None:
            name = args[0] if args else kwargs.pop("file" if "file" in kwargs else "name", None)
            mode = args[1] if args[1:] else kwargs.get("mode", "r")
            with inside():
                name = self._files.target(name, flags_of("x" if mode == "w-" else mode))
            init(opened, name, *args[1:], **kwargs)

        return redirected

    def saving_into(self, save: Callable[..., Any]) -> Callable[..., Any]:
        """For such writers that take a folder second. They fill another, from which the files are moved."""

        @functools.wraps(save)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            key = "base_dir" if "base_dir" in kwargs else "folder"
            given: Any = args[1] if args[1:] else kwargs.get(key)
            with inside():
                folder = resolved(given, None, follow=True)
                has_old_files = folder and any(one.is_file() and self._files.existed(one) for one in folder.rglob("*"))
            if not has_old_files:
                return save(*args, **kwargs)
            with tempfile.TemporaryDirectory(dir=self._files.folder) as room:
                result = save(args[0], room, *args[2:], **kwargs) if args[1:] else save(*args, **kwargs | {key: room})
                shutil.copytree(room, given, dirs_exist_ok=True)
            return [name.replace(room, os.fspath(given), 1) for name in result] if result else result

        return redirected

    def mapping(self, new: Callable[..., Any]) -> Callable[..., Any]:
        """For `numpy.memmap`, which opens for writing unless it is told not to."""

        @functools.wraps(new)
        def redirected(cls: type, filename: Any, *args: Any, **kwargs: Any) -> Any:
            with inside():
                is_data_set = (path := resolved(filename, None, follow=True)) and self._files.is_large(path)
            if not is_data_set or (args[1] if args[1:] else kwargs.get("mode", "r+")) not in ("r+", "readwrite"):
                return new(cls, filename, *args, **kwargs)
            kwargs |= dict(zip(("dtype", "mode", "offset", "shape", "order"), args, strict=False))
            try:
                return new(cls, filename, **kwargs | {"mode": "c"})
            except OSError as error:
                if error.errno != errno.ENOMEM:
                    raise
                return new(cls, filename, **kwargs | {"mode": "r"})

        return redirected

    def sharing(self, from_file: Callable[..., Any]) -> Callable[..., Any]:
        """For torch's mapped files, where a write reaches the file if it is `shared`."""

        @functools.wraps(from_file)
        def redirected(filename: Any, shared: bool | None = False, *args: Any, **kwargs: Any) -> Any:
            with inside():
                if (path := resolved(filename, None, follow=True)) and self._files.is_large(path):
                    shared = False
                filename = self._files.target(filename, os.O_RDWR | os.O_CREAT if shared else 0)
            return from_file(filename, bool(shared), *args, **kwargs)

        return redirected

    def connecting(self, connect: Callable[..., Any]) -> Callable[..., Any]:
        """For `sqlite3.connect`, whose eighth argument is `uri`."""

        @functools.wraps(connect)
        def redirected(database: Any, *args: Any, **kwargs: Any) -> Any:
            with inside():
                uri = uri_for(self._files, database, args[6] if args[6:] else kwargs.get("uri", False))
            return connect(uri, *args[:6], **kwargs | {"uri": True}) if uri else connect(database, *args, **kwargs)

        return redirected

    def _redirected(self, function: Callable[..., Any], at: int, flags: int) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def redirected(*args: Any, **kwargs: Any) -> Any:
            with inside():
                if len(args) > at:
                    args = *args[:at], self._files.target(args[at], flags), *args[at + 1 :]
                else:
                    kwargs |= {key: self._files.target(kwargs[key], flags) for key in kwargs.keys() & _PATH_NAMES}
            return function(*args, **kwargs)

        return redirected
