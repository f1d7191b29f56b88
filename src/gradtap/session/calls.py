"""Seeing the outermost call of any module, which is the one sign of a forward that every script gives.

Torch's global forward hooks would not do. They are listed before the first of them runs, so the hooks that attaching
adds would miss this very call.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from gradtap import cuda
from gradtap.engines.backward import inside_backward
from gradtap.internals import Module
from gradtap.layout.catalog import Entry
from gradtap.layout.names import derives_from
from gradtap.trace.tracer import Tracer
from gradtap.verify import samples

Listener = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]

_original = nn.Module.__call__


class ModuleCalls:
    def __init__(self) -> None:
        self.listeners: dict[Listener, None] = {}
        """They are told of each outermost call that may lead to a backward."""
        self.dtypes: set[torch.dtype] = set()
        """What modules have returned, while there were listeners."""
        self._inputs: list[tuple[nn.Module, torch.Tensor]] = []
        """The calls that `note_input` has seen, each with the digest of what it was given."""
        self.around: Callable[..., Any] | None = None
        """It is given what makes an outermost call, the module and its arguments."""
        self._tracer: Tracer | None = None
        thread = threading.local()

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or cuda.is_capturing() or (self.around and _is_lightnings_step(module)):
                return _original(module, *args, **kwargs)
            is_inner, thread.is_inside = getattr(thread, "is_inside", False), True
            try:
                if is_inner or not torch.is_grad_enabled() or inside_backward():
                    result = self._run(module, args, kwargs)
                elif self.around:
                    result = self.around(self._run_outermost, module, args, kwargs)
                else:
                    result = self._run_outermost(module, args, kwargs)
            finally:
                thread.is_inside = is_inner
            if isinstance(result, torch.Tensor):
                self.dtypes.add(result.dtype)
            return result

        self._call = call

    def _run_outermost(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for listener in list(self.listeners):
            listener(module, args, kwargs)
        return self._run(module, args, kwargs)

    def _run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._tracer and self._tracer.is_on:
            return self._tracer.call_module(_original, module, args, kwargs)
        return _original(module, *args, **kwargs)

    def listen(self, listener: Listener) -> None:
        self.listeners[listener] = None
        self._install()

    def stop_listening(self, listener: Listener) -> None:
        self.listeners.pop(listener, None)
        self._install()

    def trace(self, tracer: Tracer | None) -> None:
        self._tracer = tracer
        self._install()

    def _install(self) -> None:
        if self.listeners or self._tracer:
            nn.Module.__call__ = self._call  # type: ignore[method-assign]
        elif nn.Module.__call__ is self._call:
            nn.Module.__call__ = _original  # type: ignore[method-assign]

    def note_input(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (digest := samples.digest(args, kwargs)) is not None:
            self._inputs.append((module, digest))

    def forget_inputs(self) -> None:
        self._inputs.clear()

    def take_inputs(self, entries: Sequence[Entry]) -> tuple[torch.Tensor, bool]:
        """The digest of what went into the first layer of a model here, and whether anything did."""
        first = {site.module for site in entries[0].slot.sites} if entries[0].slot else set()
        digests = [digest for module, digest in self._inputs if not first.isdisjoint(module.modules())]
        self._inputs = [(module, digest) for module, digest in self._inputs if first.isdisjoint(module.modules())]
        return sum(digests, samples.nothing()), bool(digests)


def _is_lightnings_step(module: nn.Module) -> bool:
    """Under a wrapper, Lightning runs `training_step` as a forward. On one device that is no call of a module."""
    inner = Module.modules(module).get("module", module)
    is_redirected = getattr(getattr(inner, "forward", None), "__name__", "") == "wrapped_forward"
    return is_redirected and derives_from(inner, "LightningModule") and bool(inner.automatic_optimization)
