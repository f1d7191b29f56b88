"""The hooks on each parameter. Autograd's calling of them is most of what an idle attachment costs.

The first hook is shown the gradient that autograd offers. That may be None, or be for `torch.autograd.grad`, and it
takes a second hook to know that it has arrived in `.grad`. But once one offer has arrived, so will all others of that
run of autograd. So most parameters never need the second hook, and their first only takes a note.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.utils.hooks import RemovableHandle

from gradtap.engines.hooks import weak

# Autograd calls one run of backward, or of `torch.autograd.grad`, a graph task. Outside any, the id is -1.
current_task = torch._C._current_graph_task_id
NO_TASK = -1


class Lane:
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

    __slots__ = ("_lane", "_turn", "has_second_hook", "is_urgent", "name")

    def __init__(self, lane: Lane, name: str) -> None:
        self._lane, self.name, self.has_second_hook = lane, name, False
        self.is_urgent = False
        """Whether its arrival has to be told at once."""

    def add_first_hook(self, tensor: torch.Tensor) -> RemovableHandle:
        handle = _register(tensor, tensor.register_hook, self.offered)
        self._turn = handle.id
        return handle

    def add_second_hook(self, tensor: torch.Tensor) -> RemovableHandle:
        """It runs before any that was registered after the first, as if both had been there from the start."""
        handle = _register(tensor, tensor.register_post_accumulate_grad_hook, self.accumulated)
        hooks, self.has_second_hook = handle.hooks_dict_ref() or {}, True
        move_to_end(hooks, [key for key in hooks if self._turn < key < handle.id])
        return handle

    @weak
    def offered(self, gradient: torch.Tensor | None) -> None:
        if gradient is None or current_task() != self._lane.task:
            self._lane.offered(self, gradient)
        elif not self.has_second_hook:
            self._lane.reached.append(self)

    @weak
    def accumulated(self, _: torch.Tensor) -> None:
        if self._lane.task is None or self.is_urgent:
            self._lane.accumulated(self)
        else:
            self._lane.reached.append(self)


def takes_hooks(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and not tensor.is_inference()


def move_to_end(hooks: dict[int, object], keys: list[int]) -> None:
    """Autograd reads the plain dict beneath a tensor's `OrderedDict`, on which its own `move_to_end` has no effect."""
    for key in keys:
        hooks[key] = hooks.pop(key)


def _register(tensor: torch.Tensor, register: Callable[..., RemovableHandle], hook: object) -> RemovableHandle:
    if tensor.requires_grad:
        return register(hook)
    tensor.requires_grad = True  # Torch puts no hook on a frozen tensor, but this one may be unfrozen later.
    handle = register(hook)
    tensor.requires_grad = False
    return handle
