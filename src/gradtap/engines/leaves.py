"""The hooks on each parameter. Autograd's calling of them is most of what an idle attachment costs.

The first hook is shown the gradient that autograd offers. Unless that is for `torch.autograd.grad`, it is about to
arrive in `.grad`, so mostly this hook is all, and it only takes a note. A second hook runs after the arrival. A
parameter gets it where that very moment matters, or where the first hook cannot be relied on.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable

import torch
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from gradtap.catching import raise_interruption
from gradtap.engines.hooks import weak
from gradtap.internals import Core

# Autograd calls one run of backward, or of `torch.autograd.grad`, a graph task. Outside any, the id is -1.
current_task, current_node = Core.current_task(Core.module()), Core.current_node(Core.module())
_will_execute = Core.will_execute(Core.module())
NO_TASK = -1


class HookState:
    """What the hooks of one model share. Autograd hides them from the garbage collector, so it holds no model."""

    __slots__ = ("accumulated", "offered", "reached", "task")

    def __init__(
        self, offered: Callable[[Leaf, torch.Tensor | None], None], accumulated: Callable[[Leaf], None]
    ) -> None:
        self.offered, self.accumulated = offered, accumulated
        """What is called where a note will not do."""
        self.task: int | None = None
        """The graph task that is known to accumulate, while a note in `reached` will do for an arrival."""
        self.reached: list[Leaf] = []

    def close(self) -> None:
        self.task = None

    def take_notes(self) -> list[Leaf]:
        """Autograd's threads for other devices may be adding to them."""
        leaves = self.reached[:]
        del self.reached[: len(leaves)]
        return leaves


class Leaf:
    """A tensor that autograd accumulates into. One small object costs fewer misses of the cache than two closures."""

    __slots__ = ("__weakref__", "_hook_state", "_number", "has_second_hook", "is_urgent", "name")

    def __init__(self, hook_state: HookState, name: str) -> None:
        self._hook_state, self.name, self.has_second_hook = hook_state, name, False
        self.is_urgent = False
        """Whether its arrival has to be told at once."""
        self._number = next(_numbers)
        _by_number[self._number] = self

    def add_first_hook(self, tensor: torch.Tensor) -> RemovableHandle:
        return _register(tensor, tensor.register_hook, self.offered)

    def add_second_hook(self, tensor: torch.Tensor) -> RemovableHandle:
        self.has_second_hook = True
        return _register(tensor, tensor.register_post_accumulate_grad_hook, self.accumulated)

    @weak
    def offered(self, gradient: torch.Tensor | None) -> None:
        if is_dynamo_compiling() and type(gradient) is torch.Tensor:
            torch.ops.gradtap.hook(_WRITTEN, self._number, gradient, False)
        elif gradient is None or current_task() != self._hook_state.task:
            self._hook_state.offered(self, gradient)
        elif not self.has_second_hook:
            self._hook_state.reached.append(self)

    @weak
    def accumulated(self, tensor: torch.Tensor) -> None:
        if is_dynamo_compiling() and type(tensor) is torch.nn.Parameter:
            torch.ops.gradtap.hook(_WRITTEN, self._number, tensor.detach(), True)
        elif self._hook_state.task is None or self.is_urgent:
            self._hook_state.accumulated(self)
        else:
            self._hook_state.reached.append(self)


def _run_hook(_: torch.Tensor, number: int, tensor: torch.Tensor, is_second: bool) -> None:
    if leaf := _by_number.get(number):
        (leaf.accumulated if is_second else leaf.offered)(tensor)


# Compiled autograd traces hooks, but not into an operator. It keeps one that claims to write to a tensor.
_numbers, _by_number = itertools.count(), weakref.WeakValueDictionary[int, Leaf]()
_WRITTEN = torch.zeros(1, device="cpu")
_operators = torch.library.Library("gradtap", "FRAGMENT")
_operators.define("hook(Tensor(a!) written, int number, Tensor tensor, bool is_second) -> ()")
_operators.impl("hook", _run_hook, "CompositeExplicitAutograd")
_operators.impl("hook", lambda *_: None, "Meta")


def takes_hooks(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.is_leaf and not tensor.is_inference()


def will_accumulate(tensor: torch.Tensor) -> bool | None:
    """Asked from the tensor's first hook. None if there is no telling, as where the tensor itself is the root.

    Torch refuses the question under `torch.autograd.grad`, which answers it.
    """
    try:
        node = current_node() or get_gradient_edge(tensor).node  # Compiled autograd has none.
        return _will_execute(node) or None
    except RuntimeError as error:
        raise_interruption(error)
        return False


def _register(tensor: torch.Tensor, register: Callable[..., RemovableHandle], hook: object) -> RemovableHandle:
    if tensor.requires_grad:
        return register(hook)
    tensor.requires_grad = True  # Torch puts no hook on a frozen tensor, but this one may be unfrozen later.
    handle = register(hook)
    tensor.requires_grad = False
    return handle
