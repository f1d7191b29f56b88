"""Watching autograd: when a backward begins and ends, and which parameters it reaches."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch.autograd import Variable
from torch.utils.hooks import RemovableHandle

from gradtap.engines.events import Event
from gradtap.engines.hooks import Hooks, WeakHook, weak
from gradtap.layout.catalog import Slot

S = TypeVar("S", bound=Slot)
T = TypeVar("T")

# Autograd calls one run of backward, or of `torch.autograd.grad`, a graph task. Outside any, the id is -1.
_current_task = torch._C._current_graph_task_id
_NO_TASK = -1

_thread = threading.local()


def inside_backward() -> bool:
    """Whether autograd is still at work around this call. That is no longer so in the hooks that run at its end."""
    return _current_task() not in (_NO_TASK, getattr(_thread, "ending", _NO_TASK))


class Recorder(Protocol):
    """Is shown each gradient that autograd hands over."""

    def offered(self, slot: Slot, gradient: torch.Tensor | None, doubt: str = "") -> None:
        """`doubt` says why this may not be what autograd goes on to accumulate."""

    def arrived(self, slot: Slot) -> None:
        """What was last offered has become part of the gradient."""


class Backward(Generic[S]):
    """Reports each backward of one model. An adapter adjusts it through the attributes that `__init__` describes."""

    def __init__(self, hooks: Hooks) -> None:
        self.arrivals: dict[S, int] = {}
        """How often autograd has accumulated into each slot since the last step, in the order of backward."""
        self.withheld: dict[S, None] = {}
        """Trainable slots that autograd handed None, and that nothing has been written to since."""
        self.report: Callable[[Event], None] = lambda event: None
        self.on_first_offer: Callable[[], None] = lambda: None
        """Called once in each graph task, before autograd has accumulated anything. It may never do so."""
        self.on_begin: Callable[[], None] = lambda: None
        """Called before a beginning is reported, and perhaps again during the same backward."""
        self.on_arrival: Callable[[S], None] | None = None
        self.is_withheld: Callable[[S], bool] = lambda slot: True
        """Asked when autograd hands a slot None. Some layers have stored the gradient themselves by then."""
        self.ends_with_autograd = True
        """False under a pipeline, where one backward consists of many of autograd's."""
        self.muted = False
        """Set while an optimizer evaluates its closure again, as L-BFGS does. Those backwards are part of its step."""
        self.fixed_count: int | None = None
        """The number of micro-batches, where a schedule states it."""
        self.offers_arrive = False
        """Set where a schedule adds up what `torch.autograd.grad` returns, so that no arrival need follow an offer."""
        self.looks_first = False
        """Set where the engine's own hook on a parameter frees the gradient. Else the users' hooks have their turn."""
        self.window = 0
        """Counts the gradients that were consumed or thrown away."""
        self.recorder: Recorder | None = None
        self._leaves: dict[str, RemovableHandle] = {}
        """The hook on what autograd accumulates into. `.to()` cannot swap a tensor that has a weak reference."""
        self._hooks = hooks
        self._slots: dict[str, S] = {}  # Hooks know their slot by name, or they would keep the model alive.
        self._engine_calls = 0
        self._offered_in: int | None = None
        self._began_in: int | None = None
        self._awaited: set[int] = set()

    @property
    def count(self) -> int:
        """The number of micro-batches since the last step."""
        return self.fixed_count or max(self.arrivals.values(), default=0)

    def watch(self, slot: S, leaf: torch.Tensor) -> None:
        """Notice when autograd reaches `leaf`, which is the slot's parameter or what stands for it in forward."""
        if not leaf.is_floating_point() or leaf.is_inference():
            return
        trainable = leaf.requires_grad
        leaf.requires_grad = True  # Torch puts no hook on a frozen tensor, but this one may be unfrozen later.
        self._slots[name := slot.names[0]] = slot
        offered, accumulated = _leaf_hooks(weakref.ref(self), name)
        self._hooks.add(handle := leaf.register_hook(offered))
        self._leaves[name] = handle
        self._hooks.add(leaf.register_post_accumulate_grad_hook(accumulated))
        leaf.requires_grad = trainable

    def watch_temporary(self, slot: S, tensor: torch.Tensor) -> Any:
        """Notice if autograd hands None to what stands for the slot in one forward. The hook goes with the tensor."""
        self._slots[slot.names[0]] = slot
        return tensor.register_hook(WeakHook(self._offered, slot.names[0]))

    def record_with(self, recorder: Recorder | None) -> None:
        self.recorder = recorder
        for name in self._leaves if recorder else ():
            self._take_turn(name)

    def record(self, slot: S, gradient: torch.Tensor | None, doubt: str = "") -> None:
        """Show the recorder, if there is one, what autograd is about to accumulate into a slot."""
        if self.recorder and not self.muted:
            self.recorder.offered(slot, gradient, doubt)
            if self.offers_arrive:
                self.recorder.arrived(slot)

    def run(self, backward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call the engine's own backward or schedule. Its return is the end, since it goes on after autograd does."""
        self._engine_calls += 1
        try:
            self.begin()
            result = backward(*args, **kwargs)
        except BaseException:
            self.report(Event.BACKWARD_FAILED)
            raise
        finally:
            self._engine_calls -= 1
        if not self._engine_calls:
            self.report(Event.BACKWARD_ENDED)
        return result

    def begin(self) -> None:
        """Report that a backward is under way, and see to it that its end is reported too."""
        if self.muted:
            return
        self._began_in = task = _current_task()
        self.on_begin()
        if self._engine_calls or not self.ends_with_autograd:
            self.report(Event.BACKWARD_BEGAN)
        elif task == _NO_TASK:  # Something other than autograd is calling the parameters' hooks.
            self.report(Event.GRADIENT_FOUND)
        else:
            self.report(Event.BACKWARD_BEGAN)
            self._await_end()

    def arrive(self, slot: S) -> None:
        """Note that autograd has accumulated into a slot."""
        if _current_task() != self._began_in:
            self.begin()
        self.arrivals[slot] = self.arrivals.get(slot, 0) + 1
        if self.on_arrival:
            self.on_arrival(slot)
        if self.recorder and not self.muted:
            self.recorder.arrived(slot)

    def poll(self) -> None:
        """Autograd calls nothing back when it raises, so a backward that is gone without having ended has failed."""
        if self._awaited and _current_task() == _NO_TASK:
            self._awaited.clear()
            self.report(Event.BACKWARD_FAILED)

    def forget(self) -> None:
        """The gradient has been consumed or thrown away."""
        self.arrivals, self.withheld, self._began_in = {}, {}, None
        self.window += 1

    def _offered(self, name: str, gradient: torch.Tensor | None) -> None:
        # This also runs under `torch.autograd.grad`, which leaves no gradient behind, so it is no sign of a backward.
        if (task := _current_task()) != self._offered_in:
            self._offered_in = task
            self.on_first_offer()
        if gradient is None and self.is_withheld(slot := self._slots[name]):
            self.begin()
            self.withheld[slot] = None

    def _offered_to_leaf(self, name: str, gradient: torch.Tensor | None) -> None:
        self._offered(name, gradient)
        if self.recorder:
            doubt = "" if self._take_turn(name) else "a hook that may change it was added in the middle of this step"
            self.record(self._slots[name], gradient, doubt)

    def _take_turn(self, name: str) -> bool:
        """Put the leaf's hook where it sees what is accumulated. Returns whether it was there already."""
        handle = self._leaves[name]
        hooks, key = handle.hooks_dict_ref() or {}, handle.id
        if key not in hooks or next(iter(hooks) if self.looks_first else reversed(hooks)) == key:
            return True
        # Autograd reads the plain dict underneath, on which `move_to_end` has no effect.
        for moving in [other for other in hooks if (other != key) == self.looks_first]:
            hooks[moving] = hooks.pop(moving)
        return False

    def _await_end(self, *_: object) -> None:
        if (task := _current_task()) not in self._awaited:
            self._awaited.add(task)
            # DDP and FSDP finish in callbacks of their own, which may be queued later than this one. A callback that
            # is queued by a callback comes after them all.
            queue = Variable._execution_engine.queue_callback
            queue(functools.partial(queue, self._task_ended))

    def _task_ended(self) -> None:
        if (outer := torch._C._current_autograd_node()) is not None:
            # Reentrant checkpointing runs a backward inside a node of the real one, which goes on in the next nodes.
            for node, _ in outer.next_functions:
                if node is not None:
                    _once(node, self._await_end)
            return
        self._awaited.clear()
        previous, _thread.ending = getattr(_thread, "ending", _NO_TASK), _current_task()
        try:
            self.report(Event.BACKWARD_ENDED)
        finally:
            _thread.ending = previous


def _leaf_hooks(owner: weakref.ref[Backward[Any]], name: str) -> tuple[Callable[..., None], Callable[..., None]]:
    """These two are most of what an idle attachment costs. As `WeakHook`s they would cost several times as much."""

    def offered(gradient: torch.Tensor | None) -> None:
        if (backward := owner()) and (gradient is None or backward.recorder or _current_task() != backward._offered_in):
            backward._offered_to_leaf(name, gradient)

    def accumulated(_: torch.Tensor) -> None:
        if not (backward := owner()):
            return
        slot, arrivals = backward._slots[name], backward.arrivals
        # `offered` has just noted the task, so only the first arrival of a backward needs to ask for it.
        if backward._offered_in != backward._began_in or not arrivals or backward.on_arrival or backward.recorder:
            backward.arrive(slot)
        else:
            arrivals[slot] = arrivals.get(slot, 0) + 1

    return weak(offered), weak(accumulated)


def _once(node: Any, action: Callable[[], None]) -> None:
    """Call `action` before the node's next run. A node that accumulates into a parameter outlives its graph."""

    def hook(_: object) -> None:
        if pending:
            pending.pop().remove()
            action()

    pending = [node.register_prehook(hook)]
