"""Seeing the forward of each custom `autograd.Function`, which no mode is shown.

Scripts and the compiler keep `apply` as a bound method, so it is `forward` that is wrapped: it is looked up anew.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.autograd.function import Function, FunctionCtx

from gradtap.engines.hooks import subclasses
from gradtap.internals import Autograd
from gradtap.trace.events import Operation

COMPILED = "CompiledFunction"


class CustomFunctions:
    def __init__(self, begin: Callable[..., Operation], end: Callable[[Operation], None]) -> None:
        self._begin, self._end = begin, end
        self._originals: dict[tuple[type, str], Any] = {}
        self._without_context: Operation | None = None
        self.running: list[Operation] = []

    def wrap(self, only: str = "") -> None:
        for cls in subclasses(Function):
            for name, wrapped in ("forward", self._forward), ("setup_context", self._setup_context):
                is_wanted = cls is not Function and cls.__name__ == (only or cls.__name__)
                if is_wanted and name in vars(cls) and (cls, name) not in self._originals:
                    self._originals[cls, name], original = vars(cls)[name], getattr(cls, name)
                    setattr(cls, name, staticmethod(functools.wraps(original)(wrapped(cls, original))))

    def unwrap(self) -> None:
        while self._originals:
            (cls, name), original = self._originals.popitem()
            setattr(cls, name, original)

    def _forward(self, cls: type, original: Callable[..., Any]) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            context: Any = args[0] if args and isinstance(args[0], FunctionCtx) else None
            if context is not None and not hasattr(context, "next_functions"):  # The script has made one up.
                return original(*args, **kwargs)
            operation = self._begin(cls if context is None else Autograd.function(context), args[context is not None :])
            operation.node = context if context is not None and context.next_functions else None
            operation.awaits_context = context is None
            self.running.append(operation)
            try:
                operation.result = original(*args, **kwargs)
            finally:
                self.running.pop()
            if context is None:
                self._without_context = operation
            else:
                self._end(operation)
            return operation.result

        return forward

    def _setup_context(self, _: type, original: Callable[..., Any]) -> Callable[..., Any]:
        def setup_context(context: Any, *args: Any, **kwargs: Any) -> Any:
            operation, self._without_context = self._without_context, None
            if operation:
                operation.node = context if getattr(context, "next_functions", ()) else None
                operation.awaits_context = False
                self._end(operation)
            return original(context, *args, **kwargs)

        return setup_context
