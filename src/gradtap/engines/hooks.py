"""Hooks on the user's own objects, which can all be taken off again."""

from __future__ import annotations

import functools
import gc
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Removable(Protocol):
    def remove(self) -> None: ...


class WeakHook:
    """Calls a method with `bound` first and drops the result, without keeping the method's object alive.

    Autograd holds hooks where the garbage collector cannot see them. A copy or a pickle of this hook does nothing,
    so a model can still be deep-copied for an EMA, or saved whole.
    """

    __torch_unserializable__ = True  # silences torch's warning that a tensor's hooks are not saved

    def __init__(self, method: Any = None, *bound: object) -> None:
        # Not a WeakMethod, which costs more to call than these methods do. They run twice for each parameter.
        self._owner = weakref.ref(method.__self__) if method else lambda: None
        self._function, self._bound = method and method.__func__, bound

    def __call__(self, *args: Any) -> None:
        if (owner := self._owner()) is not None:
            self._function(owner, *self._bound, *args)

    def __reduce__(self) -> tuple[type[WeakHook], tuple[()]]:
        return WeakHook, ()


class Hooks:
    """A set of hooks and wrapped methods."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def add(self, handle: Removable) -> None:
        self._undo.append(handle.remove)

    def wrap(self, target: object, name: str, around: Callable[..., Any]) -> None:
        """Make `target.name(...)` call `around(original, ...)`. Only this one object is changed, never its class."""
        original, previous = getattr(target, name), vars(target).get(name)
        active = [around]

        @functools.wraps(getattr(original, "__func__", original))
        def wrapper(_: object, *args: Any, **kwargs: Any) -> Any:
            return active[0](original, *args, **kwargs) if active else original(*args, **kwargs)

        # A bound method, because torch's LR schedulers take `optimizer.step` apart as one.
        vars(target)[name] = method = types.MethodType(wrapper, target)

        def undo() -> None:
            active.clear()  # if someone has wrapped the wrapper since, it stays and passes calls through
            if vars(target).get(name) is method:
                del vars(target)[name]
                if previous is not None:
                    vars(target)[name] = previous

        self._undo.append(undo)

    def before(self, target: object, name: str, action: Callable[[], object]) -> None:
        def around(original: Callable[..., T], *args: Any, **kwargs: Any) -> T:
            action()
            return original(*args, **kwargs)

        self.wrap(target, name, around)

    def after(self, target: object, name: str, action: Callable[[], object]) -> None:
        def around(original: Callable[..., T], *args: Any, **kwargs: Any) -> T:
            result = original(*args, **kwargs)
            action()
            return result

        self.wrap(target, name, around)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()


def subclasses(cls: type[T]) -> list[type[T]]:
    """The class and all that derive from it."""
    return [cls, *(found for child in cls.__subclasses__() for found in subclasses(child))]


def live_instances(classes: list[type[T]], wanted: Callable[[T], bool]) -> list[T]:
    """The objects of exactly these classes that are still in use. It walks the heap, so call it once an attachment."""

    def search() -> list[T]:
        return [found for found in gc.get_referrers(*classes) if type(found) in classes and wanted(found)]

    if not classes or not search():
        return []
    gc.collect()
    return search()
