"""Noticing `.to()`, `.cuda()`, `.half()` and their like, which all go through a module's `_apply`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from gradtap.engines.hooks import Hooks
from gradtap.internals import Module


class Converted(Protocol):
    def poll(self) -> None: ...

    def converted(self) -> None: ...


class _Conversions:
    """All attachments of a module share one, or those that were dropped without `detach` would pile up on it."""

    def __init__(self, module: nn.Module) -> None:
        self.engines: weakref.WeakSet[Converted] = weakref.WeakSet()
        self.hooks = Hooks()
        self.hooks.wrap(module, Module.apply.text, self._apply)

    def _apply(self, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for engine in list(self.engines):
            engine.poll()
        result = apply(*args, **kwargs)
        for engine in list(self.engines):
            engine.converted()
        return result


# By the id of the module, which keeps its entry alive.
_conversions: weakref.WeakValueDictionary[int, _Conversions] = weakref.WeakValueDictionary()


def watch_conversions(module: nn.Module, engine: Converted, hooks: Hooks) -> None:
    shared = _conversions[id(module)] = _conversions.get(id(module)) or _Conversions(module)
    shared.engines.add(engine)

    def leave() -> None:
        shared.engines.discard(engine)
        if not shared.engines:
            _conversions.pop(id(module), None)
            shared.hooks.remove()

    hooks.on_removal(leave)
