"""Saved gradients: a safetensors file, with gradtap's own facts as JSON under the metadata key "gradtap"."""

from __future__ import annotations

import contextlib
import ctypes
import difflib
import functools
import json
import os
import struct
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError, safe_open

from gradtap.errors import BadValueError, GradtapError, UnknownNameError
from gradtap.layout.catalog import Entry

FORMAT_VERSION = 1

_DTYPES = {"F32": torch.float32, "F64": torch.float64}

_FIELDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("kind", "engine", "engine_version"), str),
    **dict.fromkeys(("step", "world_size", "accumulation"), int),
    "loss_scale": (int, float),
    "names": list,
}


class Writer:
    """Streams tensors into a temporary file, which takes the place of `path` only once it is whole.

    The safetensors library wants all tensors in memory at once, so the header is written here.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # As with open(), a symbolic link is written through and not replaced.
        self._path = Path(os.path.realpath(path))
        self._partial = self._path.parent / f".{self._path.name[:48]}.{uuid.uuid4().hex[:8]}.partial"
        with self._explained():
            if self._path.is_dir():
                raise IsADirectoryError("it is a directory; give the name of a file")
            if self._path.exists() and not self._path.is_file():
                raise OSError("it is a device, a pipe or a socket; give the name of a file")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file: BinaryIO = self._partial.open("wb")

    def begin(self, entries: Sequence[Entry], present: Sequence[bool], facts: Mapping[str, Any]) -> None:
        names = [entry.name for entry in entries]
        metadata = {"format_version": FORMAT_VERSION, **facts, "names": names}
        header: dict[str, Any] = {"__metadata__": {"format": "pt", "gradtap": json.dumps(metadata)}}
        offset = 0
        for entry in (entry for entry, has in zip(entries, present, strict=True) if has):
            dtype = "F64" if entry.dtype == torch.float64 else "F32"
            header[entry.name] = {"dtype": dtype, "shape": entry.shape, "data_offsets": [offset, offset + entry.nbytes]}
            offset += entry.nbytes
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with self._explained():
            self._file.write(struct.pack("<Q", len(text)) + text)

    def append(self, tensor: torch.Tensor) -> None:
        tensor = tensor.cpu().contiguous()
        with self._explained():
            self._file.write((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()) if tensor.nbytes else b"")

    def commit(self) -> None:
        with self._explained():
            self._file.flush()
            os.fsync(self._file.fileno())
            self._file.close()
            self._partial.replace(self._path)

    def discard(self) -> None:
        """Remove the temporary file, if it is still there."""
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):  # The error that led here matters more than one in cleaning up.
            self._partial.unlink()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = error.strerror or error
            raise GradtapError(f"cannot save to {self._path}: {reason}. Nothing there was replaced.") from error


class Saved(Mapping[str, torch.Tensor | None]):
    """A saved file as a mapping by name, in the model's order. Tensors are read when they are asked for.

    A parameter that had no gradient maps to None, as it did in the run.
    """

    metadata: dict[str, Any]
    """`format_version`, `kind`, `engine`, `engine_version`, `step`, `world_size`, `accumulation`, `loss_scale` and,
    unless the file is older than that key, `precision`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise BadValueError(f"{self.path} is not a file. Pass the path that was given to grads.save(...).")
        try:
            self._file = safe_open(self.path, framework="pt")
            self._descriptor = os.open(self.path, os.O_RDONLY)  # It stays this file if a later save replaces the path.
        except (SafetensorError, OSError) as error:
            raise BadValueError(
                f"{self.path} is truncated, unreadable or not a safetensors file ({error}). "
                "Write it again with grads.save(...)."
            ) from error
        weakref.finalize(self, os.close, self._descriptor)
        self._size = os.fstat(self._descriptor).st_size
        self._stored = set(self._file.keys())
        self.metadata = self._read_metadata()
        self._names = dict.fromkeys(self.metadata.pop("names"))

    def _read_metadata(self) -> dict[str, Any]:
        foreign = BadValueError(f"{self.path} is a safetensors file, but not one from grads.save(...).")
        try:
            metadata = json.loads((self._file.metadata() or {})["gradtap"])
        except (KeyError, ValueError, RecursionError) as error:
            raise foreign from error
        if not isinstance(metadata, dict) or not isinstance(version := metadata.get("format_version"), int):
            raise foreign
        if version > FORMAT_VERSION:
            raise BadValueError(
                f"{self.path} has format version {version}, and this gradtap reads up to {FORMAT_VERSION}. "
                "Upgrade gradtap."
            )
        if not all(isinstance(metadata.get(key), kind) for key, kind in _FIELDS.items()):
            raise foreign
        if not all(isinstance(name, str) for name in metadata["names"]) or self._stored.difference(metadata["names"]):
            raise foreign
        return metadata

    def __getitem__(self, name: str) -> torch.Tensor | None:
        if name not in self._names:
            close = ", ".join(map(repr, difflib.get_close_matches(str(name), self._names)))
            raise UnknownNameError(f"{self.path} has no parameter called {name!r}." + f" Close: {close}." * bool(close))
        # The library maps the file, so without a copy a write to the result would show in later reads.
        return self._file.get_tensor(name).clone() if name in self._stored else None

    def require_unchanged(self) -> None:
        """A later `save` to the path leaves this file alone, but another program may have cut it short."""
        if os.fstat(self._descriptor).st_size != self._size:
            raise BadValueError(f"{self.path} has changed in size since it was loaded. Load it again.")

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """None for a parameter that had no value."""
        return tuple(self._header[1][name]["shape"]) if name in self._stored else None

    def read_view(self, name: str, place: torch.Tensor) -> torch.Tensor:
        """The elements at the offset and strides of `place`. Only the stretch of the file that they span is read."""
        start, header = self._header
        extent = 1 + sum((size - 1) * stride for size, stride in zip(place.shape, place.stride(), strict=True))
        values = torch.empty(extent, dtype=_DTYPES[header[name]["dtype"]], device="cpu")
        offset = start + header[name]["data_offsets"][0] + place.storage_offset() * values.element_size()
        buffer = (ctypes.c_char * values.nbytes).from_address(values.data_ptr())
        if os.preadv(self._descriptor, [buffer], offset) != values.nbytes:
            raise GradtapError(f"cannot read {name!r} from {self.path}: the file ends before it does.")
        return values.as_strided(place.shape, place.stride())

    @functools.cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        """Where the data begins, and each tensor's place in it. The library has checked it, but does not show it."""
        (length,) = struct.unpack("<Q", os.pread(self._descriptor, 8, 0))
        header = json.loads(os.pread(self._descriptor, length, 8))
        if any(header[name]["dtype"] not in _DTYPES for name in self._stored):
            raise BadValueError(f"{self.path} has been converted to another dtype. Pass a file from grads.save(...).")
        return 8 + length, header

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        facts = self.metadata
        return f"<Saved: {len(self)} {facts.get('kind')} of {facts.get('engine')}, step {facts.get('step')}>"


def load(path: str | os.PathLike[str]) -> Saved:
    """Open a file from `Gradients.save` as a lazy mapping. Needs no process group, and unpickles nothing."""
    return Saved(path)
