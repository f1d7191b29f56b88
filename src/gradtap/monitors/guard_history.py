"""A guard's history, and its place in the optimizer's first parameter group, which every checkpoint holds."""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from torch.distributed.checkpoint import DefaultLoadPlanner, ReadItem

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


def match_checkpoint(planner: DefaultLoadPlanner, flattened: dict[str, str]) -> None:
    """Have a distributed load ask for a history just where the checkpoint has one.

    A flattened state is put together again by the optimizer's own keys. So its histories go to `flattened`.
    """
    saved, asked = planner.metadata.state_dict_metadata if planner.metadata else {}, planner.state_dict
    for key in [key for key in asked if key.endswith(f".{KEY}") and key not in saved]:
        del asked[key]
    aside, load = set[str](), planner.load_bytes
    for key in (key for key in saved if key.endswith(f".{KEY}") and key not in asked):
        if beside := planner.mappings.get(f"{key.removesuffix(KEY)}params"):
            asked[key], planner.mappings[key] = "", (*beside[:-1], KEY)
        elif f"{key.removesuffix(KEY)}lr" in planner.mappings:
            asked[key] = ""
            aside.add(key)

    def load_bytes(item: ReadItem, value: io.BytesIO) -> None:
        if (key := item.dest_index.fqn) in aside:
            flattened[key] = torch.load(value, weights_only=True)
        else:
            load(item, value)

    if aside:
        vars(planner)["load_bytes"] = load_bytes


def take_flattened(flattened: dict[str, str], names: Collection[str]) -> str:
    """The history that these parameters were saved with. Where two models share their names, there is no telling."""
    keys = [key for key in flattened if key.rpartition("param_groups.")[2].removesuffix(f".{KEY}") in names]
    texts = set(map(flattened.pop, keys))
    return texts.pop() if len(texts) == 1 else ""


def read_from(folder: Path, key: str) -> str:
    """What a distributed checkpoint holds under the key, if that is what the folder is. This does not communicate."""
    if not (folder / ".metadata").is_file():
        return ""
    from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader

    reader, planner = FileSystemReader(folder), DefaultLoadPlanner()
    metadata = reader.read_metadata()
    if not (place := next((one for one in sorted(metadata.state_dict_metadata) if one.endswith(f".{key}")), "")):
        return ""
    planner.set_up_planner(state := {place: ""}, metadata, True)
    reader.set_up_storage_reader(metadata, True)
    reader.read_data(planner.create_local_plan(), planner).wait()
    return state[place]


def encode(histories: Mapping[str, History]) -> str:
    return json.dumps({"version": VERSION, "guards": {name: asdict(one) for name, one in histories.items()}})


def decode(text: str, last_name: str) -> dict[str, History] | None:
    """None if a newer gradtap wrote it. Version 1 has one history, which is that of the guard that was added last."""
    stored = json.loads(text)
    if (version := stored.pop("version")) == 1:
        return {last_name: History(**stored)}
    return {name: History(**one) for name, one in stored["guards"].items()} if version == VERSION else None
