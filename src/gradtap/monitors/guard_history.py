"""A guard's history, and its place in the optimizer's first parameter group, which every checkpoint holds."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

KEY, VERSION = "gradtap_guard", 2


@dataclass
class History:
    applied: list[float] = field(default_factory=list)
    recent: list[tuple[float, bool]] = field(default_factory=list)
    """The last finite norms, each with whether it was skipped."""


def key_for(selection: frozenset[str] | None) -> str:
    """Several guards may share it. Distributed checkpointing loads a checkpoint only with the keys that it has."""
    return KEY if selection is None else f"{KEY}_{len(selection)}"


def name_for(selection: frozenset[str] | None, number: int) -> str:
    """Tells the guards of one key apart. `number` counts the earlier guards of the same selection."""
    digest = hashlib.blake2b(json.dumps(sorted(selection or ())).encode(), digest_size=6).hexdigest()
    return f"{digest}-{number}"


def make_room(state: Any, paths: Iterable[Sequence[Any]]) -> None:
    """For the histories among a distributed checkpoint's `paths`, since that loads only the keys that are there."""
    for *way, key in (path for path in paths if path[-1] == KEY):
        with contextlib.suppress(LookupError):  # The script does not load that optimizer.
            functools.reduce(operator.getitem, way, state).setdefault(key, "")


def encode(histories: Mapping[str, History]) -> str:
    return json.dumps({"version": VERSION, "guards": {name: asdict(one) for name, one in histories.items()}})


def decode(text: str, last_name: str) -> dict[str, History] | None:
    """None if a newer gradtap wrote it. Version 1 has one history, which is that of the guard that was added last."""
    stored = json.loads(text)
    if (version := stored.pop("version")) == 1:
        return {last_name: History(**stored)}
    return {name: History(**one) for name, one in stored["guards"].items()} if version == VERSION else None
