"""`torch.cuda.make_graphed_callables` refuses a module that has hooks, so gradtap's are away during that call."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from gradtap.internals import Module

_original = torch.cuda.make_graphed_callables
_owners: weakref.WeakSet[object] = weakref.WeakSet()


def make_way(owner: object) -> None:
    """For as long as this owner of forward hooks, or another, has not stopped."""
    _owners.add(owner)
    _replace(_original, _without_hooks)


def stop_making_way(owner: object) -> None:
    _owners.discard(owner)
    if not _owners:
        _replace(_without_hooks, _original)


def own_keys(table: dict[int, Any]) -> list[int]:
    """Those of gradtap's hooks, in one of a module's tables."""
    return [key for key, hook in table.items() if hasattr(hook, "gradtap_hook")]


def _replace(old: object, new: Any) -> None:
    for home in torch.cuda, torch.cuda.graphs:
        if home.make_graphed_callables is old:
            home.make_graphed_callables = new  # type: ignore[attr-defined]


@functools.wraps(_original)
def _without_hooks(callables: Any, *args: Any, **kwargs: Any) -> Any:
    given = callables if isinstance(callables, tuple) else [callables]
    modules = [module for root in given if isinstance(root, torch.nn.Module) for module in root.modules()]
    tables = [name(module) for module in modules for name in (Module.hooks, Module.pre_hooks)]
    away = [(table, key, table.pop(key)) for table in tables for key in own_keys(table)]
    try:
        return _original(callables, *args, **kwargs)
    finally:
        for table, key, hook in away:
            table[key] = hook
