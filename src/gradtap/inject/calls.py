"""Seeing the outermost call of any module, which is the one sign of a forward that every script gives.

Torch's global forward hooks would not do. They are listed before the first of them runs, so the hooks that attaching
adds would miss this very call.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gradtap.engines.backward import inside_backward

Listener = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]

listeners: dict[Listener, None] = {}
"""They are told of each outermost call that may lead to a backward."""
dtypes: set[torch.dtype] = set()
"""What modules have returned, while there were listeners."""

_thread = threading.local()
_original = nn.Module.__call__


def listen(listener: Listener) -> None:
    listeners[listener] = None
    nn.Module.__call__ = _call  # type: ignore[method-assign]


def stop_listening(listener: Listener) -> None:
    listeners.pop(listener, None)
    if not listeners and nn.Module.__call__ is _call:
        nn.Module.__call__ = _original  # type: ignore[method-assign]


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return _original(module, *args, **kwargs)
    is_inner, _thread.is_inside = getattr(_thread, "is_inside", False), True
    try:
        if not is_inner and torch.is_grad_enabled() and not inside_backward():
            for listener in list(listeners):
                listener(module, args, kwargs)
        result = _original(module, *args, **kwargs)
    finally:
        _thread.is_inside = is_inner
    if isinstance(result, torch.Tensor):
        dtypes.add(result.dtype)
    return result
