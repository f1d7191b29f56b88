"""A guard's history, and its place in the optimizer's first parameter group, which every checkpoint holds."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass, field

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


def match_checkpoint(state: object, saved: Container[str], prefix: str = "") -> None:
    """Have a state ask for a history just where a distributed checkpoint has one. `saved` are that one's flat keys."""
    if isinstance(state, list):
        for at, inner in enumerate(state):
            match_checkpoint(inner, saved, f"{prefix}{at}.")
    elif isinstance(state, dict):
        if prefix + KEY in saved:
            state.setdefault(KEY, "")
        else:
            state.pop(KEY, None)
        for key, inner in state.items():
            match_checkpoint(inner, saved, f"{prefix}{key}.")


def encode(histories: Mapping[str, History]) -> str:
    return json.dumps({"version": VERSION, "guards": {name: asdict(one) for name, one in histories.items()}})


def decode(text: str, last_name: str) -> dict[str, History] | None:
    """None if a newer gradtap wrote it. Version 1 has one history, which is that of the guard that was added last."""
    stored = json.loads(text)
    if (version := stored.pop("version")) == 1:
        return {last_name: History(**stored)}
    return {name: History(**one) for name, one in stored["guards"].items()} if version == VERSION else None
