"""Where in a script something happens."""

from __future__ import annotations

import enum
import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

_OURS = (str(Path(__file__).parent) + os.sep, str(Path(torch.__file__).parent) + os.sep, "<frozen", "<eval_with")
_ENGINES = re.compile(
    r"/(torch/(distributed|amp|optim|nn/parallel)|deepspeed/(runtime|comm|utils)|colossalai/(zero|amp|booster|tensor)"
    r"|megatron/core/(distributed|optimizer|pipeline_parallel))/"
)


class Author(enum.Enum):
    TORCH = enum.auto()
    """Also Python's and gradtap's own code."""
    ENGINE = enum.auto()
    LIBRARY = enum.auto()
    USER = enum.auto()


class Place(NamedTuple):
    module: str = ""
    location: str = ""
    """The user's innermost file and line."""
    inside: str = ""
    """The same of a library that the user's line has called."""

    def __str__(self) -> str:
        lines = ", called from ".join(filter(None, (self.inside, self.location)))
        if self.module:
            return f"in {self.module}" + f" ({lines})" * bool(lines)
        return f"at {lines}" if lines else "in the script"

    @property
    def fields(self) -> dict[str, Any]:
        """For a `Finding`."""
        return {"module": self.module or None, "location": self.location or None}


def here(module: str = "") -> Place:
    inside = ""
    for author, file, line in _frames():
        if author is Author.USER:
            return Place(module, f"{_short(file)}:{line}", inside)
        if author is Author.LIBRARY and not inside:
            inside = f"{Path(file).name}:{line}"
    return Place(module, inside)


def users_line() -> tuple[str, int]:
    """The file and the line that a warning is about. On a thread of gradtap's own, that is only gradtap's."""
    frames = list(_frames())
    return next((frame for frame in frames if frame[0] is Author.USER), frames[0])[1:]


def stack_level() -> int:
    """The same line, for `warnings.warn`."""
    frames = list(_frames())  # The first is this function's.
    return next((level for level, frame in enumerate(frames) if frame[0] is Author.USER), 2)


def is_engine_calling() -> bool:
    """Between a wrapper and the operation of one of torch's own layers, there may be no line of the user's."""
    authors = (author for author, file, _ in _frames() if author is not Author.TORCH or _is_layer(file))
    return next(authors, None) is Author.ENGINE


@functools.cache
def author_of(file: str) -> Author:
    if _ENGINES.search(file):
        return Author.ENGINE
    if file.startswith(_OURS):
        return Author.TORCH
    if "-packages" in file:
        return Author.LIBRARY
    return Author.TORCH if file.startswith(sysconfig.get_path("stdlib")) else Author.USER


@functools.cache
def _is_layer(file: str) -> bool:
    return Path(file).parent == Path(torch.nn.modules.__file__).parent and Path(file).name != "module.py"


def definition_of(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return f"{_short(code.co_filename)}:{code.co_firstlineno}" if code else ""


def _frames() -> Iterator[tuple[Author, str, int]]:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        yield author_of(file := frame.f_code.co_filename), file, frame.f_lineno


@functools.cache
def _short(file: str) -> str:
    return Path(file).name if "-packages" in file else file.removeprefix(f"{Path.cwd()}{os.sep}")
