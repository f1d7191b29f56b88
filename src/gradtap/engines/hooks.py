"""Hooks on the user's own objects, which can all be taken off again."""

from __future__ import annotations

import functools
import gc
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch

from gradtap.engines import graphing
from gradtap.internals import Module, Tensor

T = TypeVar("T")


class Removable(Protocol):
    def remove(self) -> None: ...


class WeakHook:
    """Calls a method with `bound` first and drops the result, without keeping the method's object alive.

    Autograd holds hooks where the garbage collector cannot see them. A copy or a pickle of this hook does nothing,
    so a model can still be deep-copied for an EMA, or saved whole.
    """

    __torch_unserializable__ = True  # This silences torch's warning that a tensor's hooks are not saved.
    gradtap_weak = True

    def __init__(self, method: Any = None, *bound: object) -> None:
        # A WeakMethod would cost more to call than these methods do.
        self._owner = weakref.ref(method.__self__) if method else lambda: None
        self._function, self._bound = method and method.__func__, bound

    def __call__(self, *args: Any) -> None:
        if (owner := self._owner()) is not None:
            self._function(owner, *self._bound, *args)

    def __reduce__(self) -> tuple[type[WeakHook], tuple[()]]:
        return WeakHook, ()


def weak(hook: T) -> T:
    """Marks a function as a tensor's hook that, like a `WeakHook`, keeps nothing alive. No copy of a tensor has it."""
    vars(hook).update(__torch_unserializable__=True, gradtap_weak=True)
    return hook


class Hooks:
    """A set of hooks and wrapped methods. A copy or a pickle of an object has none of what was put on it here."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._away: list[Callable[[], object]] = []

    def add(self, handle: Removable) -> None:
        self._undo.append(handle.remove)

    def on_removal(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def wrap(self, target: object, name: str, around: Callable[..., Any]) -> None:
        """Make `target.name(...)` call `around(original, ...)`. Only this one object is changed, never its class."""
        original, previous = getattr(target, name), vars(target).get(name)
        active = [around]

        @functools.wraps(getattr(original, "__func__", original))
        def wrapper(owner: object, /, *args: Any, **kwargs: Any) -> Any:
            if owner is not target:  # A class with a `__deepcopy__` of its own has bound this wrapper to the copy.
                return _rebound(_beneath(previous), target, owner, name)(*args, **kwargs)
            return active[0](original, *args, **kwargs) if active else original(*args, **kwargs)

        # It is a bound method because torch's LR schedulers take `optimizer.step` apart as one.
        self._put(target, name, wrapper)
        # If someone has wrapped the wrapper since, it stays in place and passes calls through.
        self._undo.append(active.clear)

    def before_forward(self, module: torch.nn.Module, hook: Callable[[Any, Any], None]) -> None:
        """`hook` is given the arguments, by position and by name. It is not called while the module is traced."""

        def run(_: object, args: Any, kwargs: Any) -> None:
            if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
                hook(args, kwargs)

        self._add_to_module(module, run, functools.partial(module.register_forward_pre_hook, with_kwargs=True))

    def after_forward(self, module: torch.nn.Module, hook: Callable[[Any], Any]) -> None:
        """`hook` is given the result, and returns what takes its place. It stays outside of `module.compile()`."""

        def run(_: object, __: object, result: Any) -> Any:
            return hook(result)

        if Module.compiled_call(module) is None:
            self._add_to_module(module, run, module.register_forward_hook)
        else:
            self.wrap(module, Module.compiled_call.text, lambda call, *args, **kwargs: hook(call(*args, **kwargs)))

    def _add_to_module(self, module: torch.nn.Module, hook: Any, register: Callable[[Any], Removable]) -> None:
        """TorchScript would try to compile the hook with the module. It asks the module first, so the hook can go."""
        if isinstance(module, torch.jit.ScriptModule):  # It has been compiled already, and takes none.
            return
        hook.gradtap_hook = True
        graphing.make_way(self)
        handles, prepare = [register(hook)], getattr(module, "__prepare_scriptable__", None)

        def make_way(owner: object) -> object:
            while handles:
                handles.pop().remove()
                self._away.append(lambda: handles.append(register(hook)))
            return owner if prepare is None else prepare()

        self.on_removal(lambda: handles.pop().remove() if handles else None)
        # This also makes a copy of the module leave the hook out.
        self._put(module, "__prepare_scriptable__", make_way)

    def come_back(self) -> None:
        """For the forward hooks that have made way for TorchScript."""
        while self._away:
            self._away.pop()()

    def keep_alive(self, target: object, value: object) -> None:
        """Make `target` hold `value`, where no hook does."""
        self._put(target, f"_gradtap_{id(self)}", lambda _: value)

    def _put(self, target: object, name: str, function: Any) -> None:
        attributes: Any = vars(target)
        function.gradtap_replaced, function.gradtap_is_undone = (function, attributes.get(name)), False
        attributes[name] = types.MethodType(function, target)
        attributes.setdefault("__reduce_ex__", types.MethodType(_reduce_plain, target))

        def undo() -> None:
            function.gradtap_is_undone = True
            while _is_ours(top := attributes.get(name)) and top.gradtap_is_undone:
                del attributes[name]
                if (previous := top.gradtap_replaced[1]) is not None:
                    attributes[name] = previous
            if not any(map(_is_ours, attributes.values())):
                attributes.pop("__reduce_ex__", None)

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
        self._away.clear()
        graphing.stop_making_way(self)
        while self._undo:
            self._undo.pop()()


def revive_hooks(tensor: torch.Tensor) -> None:
    """After `torch.utils.swap_tensors`, a tensor still lists its hooks, and autograd no longer calls them.

    Assigning the list registers it anew. One with the user's own hooks is left alone, since those would be dead too.
    """
    for name in (Tensor.hooks, Tensor.post_accumulate_hooks):
        if (hooks := name(tensor)) and all(hasattr(hook, "gradtap_weak") for hook in hooks.values()):
            name.set(tensor, hooks)


def is_wrapped(target: object, name: str) -> bool:
    return _is_ours(vars(target).get(name))


def _is_ours(value: object) -> bool:
    # `functools.wraps` hands the mark on to other people's wrappers, so it names the function that it belongs to.
    return type(value) is types.MethodType and getattr(value, "gradtap_replaced", [None])[0] is value.__func__


def _reduce_plain(target: object, protocol: int) -> Any:
    """What `copy` and `pickle` would get from the object if it had never been attached."""
    reduced = type(target).__reduce_ex__(target, protocol)
    if isinstance(reduced, str):
        return reduced
    build, arguments, *rest = reduced  # A graph of `torch.fx` has its attributes among the arguments.
    arguments = (without_hooks(one) if isinstance(one, dict) and "__reduce_ex__" in one else one for one in arguments)
    state = [without_hooks(one) if isinstance(one, dict) else one for one in rest[:1]]
    return (build, tuple(arguments), *state, *rest[1:])


def without_hooks(attributes: dict[str, Any]) -> dict[str, Any]:
    """An object's attributes as they would be if it had never been attached."""
    state = {name: value for name, value in attributes.items() if name != "__reduce_ex__"}
    for name in [name for name, value in state.items() if _is_ours(value)]:
        state[name] = _beneath(state[name])
        if state[name] is None:
            del state[name]
    for table in (Module.hooks.text, Module.pre_hooks.text) if Module.hooks.text in state else ():
        ours = graphing.own_keys(state[table])
        for name in table, Module.named_pre_hooks.text:
            state[name] = type(state[name])(item for item in state[name].items() if item[0] not in ours)
    return state


def _beneath(value: Any) -> Any:
    while _is_ours(value):
        value = value.gradtap_replaced[1]
    return value


def _rebound(method: Any, original: object, copy: object, name: str) -> Any:
    """What a copy would have had under `name`, where the original had `method` of its own, or None."""
    if method is None:
        return types.MethodType(getattr(type(copy), name), copy)
    return types.MethodType(method.__func__, copy) if getattr(method, "__self__", None) is original else method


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
