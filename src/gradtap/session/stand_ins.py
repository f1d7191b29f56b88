"""Loops in which no optimizer steps after backward. One that does nothing is stepped for them, at the right moment."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gradtap.api.attach import world
from gradtap.engines.events import Event
from gradtap.engines.pytorch import dtensor
from gradtap.engines.pytorch.optimizers import parameters_of
from gradtap.engines.wrappers import live_modules
from gradtap.errors import UnsupportedError
from gradtap.internals import Overrides
from gradtap.layout.names import derives_from
from gradtap.record.measurement import UNREDUCED_BYTES
from gradtap.session.session import Session
from gradtap.step.turns import FIRST_STEPS
from gradtap.trace.events import Graph

_MOST_BACKWARDS = 128
"""After so many with no update, there is nothing to follow."""

_SEARCHES = (1, 2, 3, 8, 32)
"""The backwards after which the heap is walked, for parameters that have a gradient."""

_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_"}


class StandIn(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        super().__init__(list(parameters), {})

    def step(self) -> None:  # type: ignore[override]
        """Its hooks are all that it is for."""


def _retire(session: Session, optimizer: Any, most_steps: int = 1) -> None:
    for tap in session.bound():
        if optimizer in tap.engine.optimizers:
            session.seen.difference_update(tap.engine.optimizers)
            session.monitoring.give_up(tap, most_steps)
    session.seen.add(optimizer)
    session.optimizers.pop(id(optimizer), None)


class StepsInBackward:
    """Each optimizer frees its gradient, so copies go back into `.grad` for a moment, once backward is over."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._copies: dict[torch.Tensor, torch.Tensor] = {}
        self._parameters: dict[torch.Tensor, None] = {}
        self._stand_in: StandIn | None = None
        self._is_refused = False
        self._of_this_model: weakref.WeakSet[Any] = weakref.WeakSet()
        """The optimizers that existed when the stand-in was made. A later one belongs to the next model of a sweep."""

    def optimizer_steps(self, optimizer: Any) -> None:
        if id(optimizer) in self._session.optimizers:
            self._take_over(optimizer)
        for parameter in () if self._is_refused else parameters_of(optimizer):
            if parameter.grad is not None:
                self._copies[parameter] = parameter.grad.detach().clone()

    def _take_over(self, optimizer: Any) -> None:
        """Those of a single parameter are taken to be of a kind, also if this backward does not reach them."""
        session = self._session
        alike = [one for one in session.optimizers.values() if one is optimizer or len([*parameters_of(one)]) == 1]
        if optimizer not in self._of_this_model:
            self._parameters, self._of_this_model = {}, weakref.WeakSet(session.optimizers.values())
        for one in filter(None, [*alike, self._stand_in]):
            _retire(session, one)
        self._parameters |= {parameter: None for one in alike for parameter in parameters_of(one)}
        is_large = not session.trial and sum(parameter.nbytes for parameter in self._parameters) > UNREDUCED_BYTES
        self._stand_in, self._is_refused = None, is_large or ((group := world()) is not None and group.size() > 1)
        if self._is_refused:
            limit = f"up to {UNREDUCED_BYTES >> 20} MB of gradient" if is_large else "on one process"
            raise UnsupportedError(
                "the optimizers step inside backward, so the whole gradient exists at no moment. That is followed "
                f"only {limit}. Step after backward."
            )
        self._stand_in = StandIn(self._parameters)

    def around(self, backward_ended: Callable[[], None]) -> None:
        copies, self._copies = self._copies, {}
        left = {parameter: parameter.grad for parameter in copies}
        try:
            for parameter, copy in copies.items():
                parameter.grad = copy
            for tap in self._session.bound() if copies else ():
                if self._stand_in in tap.engine.optimizers:
                    tap.lifecycle.report(Event.SETTLED)
            backward_ended()
            if copies and self._stand_in:
                self._stand_in.step()
        finally:
            for parameter, gradient in left.items():
                parameter.grad = gradient


class StepsByHand(TorchFunctionMode):
    """With no optimizer, a step begins at the first write to a weight. This looks on from backward to forward."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._is_over = session, False
        self._stand_in: StandIn | None = None
        self._weights: dict[int, torch.Tensor] = {}
        """By their addresses, since `p.data` is another object each time."""
        self._reached: dict[torch.Tensor, None] = {}
        """The parameters that the first backwards have given a gradient."""
        self._written: dict[torch.Tensor, None] = {}
        self._backwards = self._last_update = self._steps = 0
        self._forward_hook: Any = None

    def end(self, most_steps: int = 1) -> None:
        """The script has an optimizer after all, or cannot be followed. The log of so few steps is dropped."""
        self._is_over, self._weights, self._reached, self._written = True, {}, {}, {}
        self._leave()
        if self._stand_in:
            _retire(self._session, self._stand_in, most_steps)
        self._stand_in = None

    def around(self, backward_ended: Callable[[], None], losses: Sequence[torch.Tensor]) -> None:
        self._leave()
        if not self._is_over:
            self._choose_parameters(losses)
        backward_ended()
        if self._stand_in and not self._forward_hook:
            self._weights = {_address(p): p for p in self._reached if p.numel()}
            self._forward_hook = nn.modules.module.register_module_forward_pre_hook(lambda *_: self._leave())
            self.__enter__()

    def _choose_parameters(self, losses: Sequence[torch.Tensor]) -> None:
        """At first those with a gradient. The first step shows which of them the script means."""
        written, self._written = self._written, {}
        self._backwards += 1
        idle = self._backwards - self._last_update - 1
        if self._session.bound() and not self._stand_in:
            self.end()
            return
        if idle >= _MOST_BACKWARDS or not _is_free(Overrides.current_mode(torch.overrides)()):
            self.end()
            self._session.notes.say(
                f"there is no step to follow so far: no optimizer, and no update of a module's weights was seen in "
                f"{idle} backwards. If a torch optimizer comes later, it is followed."
            )
            return
        if self._backwards in _SEARCHES:
            self._reached |= dict.fromkeys(_with_gradient(losses))
        own = set(parameters_of(self._stand_in))
        if self._stand_in is None:
            self._stand_in = StandIn(self._reached) if self._reached else None
        elif written and set(written) != own and self._steps == 1:
            _retire(self._session, self._stand_in)
            self._stand_in = StandIn(written)
        elif not own.issuperset(written):
            self.end(FIRST_STEPS)
            raise UnsupportedError(
                "the script has no optimizer, and updates other parameters from one step to the next, so its models "
                "cannot be told apart. Give each a torch optimizer."
            )

    def _leave(self) -> None:
        if self._forward_hook and Overrides.current_mode(torch.overrides)() is self:
            self._forward_hook.remove()
            self._forward_hook = None
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if self._stand_in and not torch.compiler.is_compiling():
            with self._session.notes.attaching():
                targets = map(_address, _written_by(func, args, kwargs or {}))
                is_first, weights = not self._written, [self._weights[at] for at in targets if at in self._weights]
                self._written |= dict.fromkeys(weights)
                if is_first and weights:
                    self._steps, self._last_update = self._steps + 1, self._backwards
                    self._stand_in.step()
        return func(*args, **(kwargs or {}))


def _with_gradient(losses: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The modules' parameters, in the order of the graph. Nothing else tells two models alike apart on all ranks."""
    depths = Graph(losses, False).leaves
    found = (p for module in live_modules() for p in module.parameters(recurse=False) if p.is_leaf)
    return sorted((p for p in found if p.grad is not None), key=lambda p: -depths.get(id(p), 0))


def _is_free(mode: object) -> bool:
    """A mode of the script's that ends before the next forward would take this one off the stack, and stay itself."""
    return mode is None or derives_from(mode, "DeviceContext", "StepsByHand")


def _written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    name = getattr(func, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
    is_assignment = name == "__setitem__" or (name == "__set__" and func.__self__.__name__ == "data")
    target = args[0] if args and (is_in_place or is_assignment) else kwargs.get("out")
    return [one for one in (target if isinstance(target, list | tuple) else [target]) if isinstance(one, torch.Tensor)]


def _address(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_sparse else dtensor.local_tensor(tensor).data_ptr()
