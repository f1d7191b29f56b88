"""The two hooks on each parameter. They are most of what an idle attachment costs, so mostly they only take a note."""

from __future__ import annotations

from collections.abc import Callable

import torch

from gradtap.engines.hooks import weak

# Autograd calls one run of backward, or of `torch.autograd.grad`, a graph task. Outside any, the id is -1.
current_task = torch._C._current_graph_task_id
NO_TASK = -1


class Lane:
    """What the hooks of one model share. Autograd hides them from the garbage collector, so it holds no model."""

    __slots__ = ("accumulated", "is_open", "offered", "reached", "task")

    def __init__(
        self, offered: Callable[[Leaf, torch.Tensor | None], None], accumulated: Callable[[Leaf], None]
    ) -> None:
        self.offered, self.accumulated = offered, accumulated
        """What is called where a note will not do."""
        self.task: int | None = None
        """The graph task in which an offer is no news, unless it is of None."""
        self.is_open = False
        """Whether an arrival is only noted in `reached`."""
        self.reached: list[Leaf] = []

    def close(self) -> None:
        self.task, self.is_open = None, False

    def take_notes(self) -> list[Leaf]:
        """Autograd's threads for other devices may be adding to them."""
        leaves = self.reached[:]
        del self.reached[: len(leaves)]
        return leaves


class Leaf:
    """A tensor that autograd accumulates into. One small object costs fewer misses of the cache than two closures."""

    __slots__ = ("_lane", "is_urgent", "name")

    def __init__(self, lane: Lane, name: str) -> None:
        self._lane, self.name = lane, name
        self.is_urgent = False
        """Whether its arrival has to be told at once."""

    @weak
    def offered(self, gradient: torch.Tensor | None) -> None:
        if gradient is None or current_task() != self._lane.task:
            self._lane.offered(self, gradient)

    @weak
    def accumulated(self, _: torch.Tensor) -> None:
        if self._lane.is_open and not self.is_urgent:
            self._lane.reached.append(self)
        else:
            self._lane.accumulated(self)
