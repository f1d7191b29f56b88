"""Observing torch's clip functions, which get the gradient as the script means it.

Scripts import them by name, often before they attach. So what is replaced is not the name, but the function inside
torch's own `no_grad` wrapper, and only for as long as something observes it.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import CellType
from typing import Any, Protocol

import torch
from torch.nn.utils import clip_grad

from gradtap.engines.backward import inside_backward
from gradtap.engines.base import Engine
from gradtap.engines.events import WITHOUT_GRADIENT, Event, Phase
from gradtap.internals import Clipping


class Observer(Protocol):
    def clipping_begins(self, parameters: Sequence[torch.Tensor], by_norm: bool, norm: object) -> None:
        """`norm` is what the clipping takes for the total norm, where it is told one."""


class _Observer:
    def __init__(self, engine: Engine[Any]) -> None:
        self._engine = engine
        self._exposed = engine.exposed(engine.slots)
        groups = [group for one in engine.torch_optimizers() for group in getattr(one, "param_groups", ())]
        self._trained = {id(p) for group in groups for p in group["params"] if p.requires_grad}
        self._own = self._trained | {id(slot.parameter) for slot in engine.slots}

    def clipping_begins(self, parameters: Sequence[torch.Tensor], by_norm: bool, norm: object) -> None:
        """A replayed CUDA graph runs no hook, and compiled autograd tells no end, but a clipping shows both.

        It also shows that the script takes what a failed backward has left.
        """
        if self._own.isdisjoint(given := set(map(id, parameters))) or inside_backward():
            return
        self._engine.backward.poll()
        listener = self._engine.listener
        is_unseen = listener.phase in (*WITHOUT_GRADIENT, Phase.INTERRUPTED)
        if is_unseen and any(gradient is not None for gradient in self._exposed()):
            listener.report(Event.BACKWARD_INFERRED)
        is_alike = by_norm and self._trained <= given
        listener.report(Event.CLIPPING_BEGAN if is_alike else Event.PARTIAL_CLIPPING_BEGAN)


class _Compiled:
    has_clipped = False
    """Whether a compiled function has called one of them. All that a graph lets through is this assignment."""


compiled = _Compiled()
_observers: weakref.WeakSet[Observer] = weakref.WeakSet()
_listeners: weakref.WeakSet[Observer] = weakref.WeakSet()
_originals: list[tuple[CellType, Any]] = []


def observe(engine: Engine[Any]) -> None:
    """Report each clipping of this engine's parameters, until its hooks are removed."""
    _install()
    _observers.add(observer := _Observer(engine))
    engine.hooks.on_removal(functools.partial(_stop_observing, observer))


def listen(observer: Observer) -> None:
    """For as long as it lives, tell it of each call, before any engine. It may attach one, which is then told too."""
    _install()
    _listeners.add(observer)


def _install() -> None:
    if not _originals:
        # Since torch 2.6, `clip_grad_norm_` leaves the scaling to `clip_grads_with_norm_`.
        for function in (Clipping.with_norm(clip_grad) or clip_grad.clip_grad_norm_, clip_grad.clip_grad_value_):
            for cell in function.__closure__ or ():
                if callable(cell.cell_contents):
                    _originals.append((cell, cell.cell_contents))
                    cell.cell_contents = _observed(cell.cell_contents, function is not clip_grad.clip_grad_value_)


def _stop_observing(observer: _Observer) -> None:
    _observers.discard(observer)
    while _originals and not (_observers or _listeners):
        cell, original = _originals.pop()
        cell.cell_contents = original


def is_a_limit(*args: object, max_norm: object = None, **_: object) -> bool:
    """Given what follows the parameters in such a call. With infinity, a script is only asking for the norm."""
    limit = args[0] if args else max_norm
    return not (isinstance(limit, float) and limit == math.inf)


def _observed(clip: Callable[..., Any], by_norm: bool) -> Callable[..., Any]:
    @functools.wraps(clip)
    def observed(parameters: torch.Tensor | Iterable[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            compiled.has_clipped = True
        elif is_a_limit(*args, **kwargs):
            given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            parameters = given or parameters  # Torch warns of a generator that is spent.
            for told in _listeners, _observers:
                for reference in list(map(weakref.ref, told)):  # A discarded model must be free to go meanwhile.
                    if observer := reference():
                        observer.clipping_begins(given, by_norm, args[1] if args[1:] else kwargs.get("total_norm"))
        return clip(parameters, *args, **kwargs)

    return observed
