"""Watching autograd: when a backward begins and ends, and which parameters it reaches."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from gradtap import cuda
from gradtap.engines.arithmetic import Arithmetic
from gradtap.engines.events import Event
from gradtap.engines.hooks import Hooks, WeakHook
from gradtap.engines.inplace import Buffers, Kind, Offered
from gradtap.engines.leaves import NO_TASK, HookState, Leaf, current_node, current_task, takes_hooks, will_accumulate
from gradtap.engines.losses import Losses
from gradtap.internals import CompiledAutograd, Tensor, Variable
from gradtap.layout.catalog import Slot

S = TypeVar("S", bound=Slot)
T = TypeVar("T")

_thread = threading.local()


def inside_backward() -> bool:
    """Whether autograd is still at work around this call. That is no longer so in the hooks that run at its end."""
    return current_task() not in (NO_TASK, getattr(_thread, "ending", NO_TASK))


class Recorder(Protocol):
    """Is shown each gradient that autograd hands over."""

    def offered(self, slot: Slot, gradient: torch.Tensor | None, doubt: str, how: Offered) -> None:
        """`doubt` says why this may not be what autograd goes on to accumulate."""

    def arrived(self, slot: Slot) -> None:
        """What was last offered has become part of the gradient."""


class Backward(Generic[S]):
    """Reports each backward of one model. An adapter adjusts it through the attributes that `__init__` describes."""

    def __init__(self, hooks: Hooks) -> None:
        self.withheld: dict[S, None] = {}
        """Trainable slots that autograd handed None, and that nothing has been written to since."""
        self.report: Callable[[Event], None] = lambda event: None
        self.on_first_offer: Callable[[], None] = lambda: None
        """Called once in each graph task, before autograd has accumulated anything. It may never do so."""
        self.on_begin: Callable[[], None] = lambda: None
        """Called before a beginning is reported, and perhaps again during the same backward."""
        self.on_end: Callable[[], None] = lambda: None
        """Called before the end of one of autograd's own backwards is reported."""
        self.on_arrivals: Callable[[Sequence[S]], None] | None = None
        """Is told of the first arrival of each graph task at once, and of the others by the next `settle`."""
        self.is_withheld: Callable[[S], bool] = lambda slot: True
        """Asked when autograd hands a slot None. Some layers have stored the gradient themselves by then."""
        self.ends_with_autograd = True
        """False under a pipeline, where one backward consists of many of autograd's."""
        self.muted = False
        """Set while an optimizer evaluates its closure again, as L-BFGS does. Those backwards are part of its step."""
        self.is_superseded = False
        """Whether such a backward has come since the step began."""
        self.fixed_count: int | None = None
        """The number of micro-batches, where a schedule states it."""
        self.loss_divisor = 1
        """What the engine divides the gradient by on its way from the loss of the present backward to the model."""
        self.offers_arrive = False
        """Set where a schedule adds up what `torch.autograd.grad` returns, so that no arrival need follow an offer."""
        self.looks_first = False
        """Set where the engine's own hook on a parameter frees the gradient. Else the users' hooks have their turn."""
        self.arrives_in_order = True
        """False where parameters arrive in units, so that the order says nothing of the layers."""
        self.is_compiled = False
        """Whether the last backward ran under compiled autograd. That calls nothing back, and so seems to fail."""
        self.is_adding_in_place = False
        """Whether the layer that autograd has just run has taken its gradient out of `.grad` to add to it."""
        self.window = 0
        """Counts the gradients that were consumed or thrown away."""
        self.recorder: Recorder | None = None
        self.losses: Losses | None = None
        """None until `follow_losses`."""
        self._handles: dict[Leaf, RemovableHandle] = {}
        """The hook on what autograd accumulates into. `.to()` cannot swap a tensor that has a weak reference."""
        self._hooks = hooks
        self._slots: dict[str, S] = {}  # Hooks know their slot by name, or they would keep the model alive.
        self._arrivals: Counter[S] = Counter()
        self._leaves: dict[Leaf, torch.Tensor] = {}
        self._urgent: dict[S, Callable[[S], None]] = {}
        self._hook_state = HookState(WeakHook(self._offered_to_leaf), WeakHook(self._accumulated))
        self.arithmetic = Arithmetic()
        self._sampled_window: int | None = None
        """The first whose backward was seen. Attaching may come just after one."""
        self._buffers = Buffers()
        self._engine_calls = 0
        self._offered_in: int | None = None
        self._began_in: int | None = None
        self._grad_task: int | None = None
        """The last graph task that turned out to be one of `torch.autograd.grad`."""
        self._awaited: dict[int, weakref.ref[Any] | None] = {}
        """By graph task, the callback that is yet to tell of its end. A task that fails lets go of it."""

    @property
    def arrivals(self) -> Counter[S]:
        """How often autograd has accumulated into each slot since the last step, in the order of backward."""
        self._read_notes()
        return self._arrivals

    @property
    def count(self) -> int:
        """The number of micro-batches since the last step."""
        return self.fixed_count or max(self.arrivals.values(), default=0)

    @property
    def is_engines_call(self) -> bool:
        """Whether `run` is under way."""
        return bool(self._engine_calls)

    def watch(self, slot: S, tensor: torch.Tensor) -> None:
        """Notice when autograd reaches `tensor`, which is the slot's parameter or what stands for it in forward."""
        if not takes_hooks(tensor):
            return
        self._slots[name := slot.names[0]] = slot
        self._leaves[leaf := Leaf(self._hook_state, name)] = tensor
        leaf.is_urgent = slot in self._urgent
        # FSDP2 calls a DTensor's second hook itself. Where there were first hooks before, a swap may have killed them.
        is_plain = type(tensor) is torch.nn.Parameter and Tensor.hooks(tensor) is None
        self._handles[leaf] = leaf.add_first_hook(tensor)
        self._hooks.add(self._handles[leaf])
        if leaf.is_urgent or self.recorder or not is_plain:
            self._add_second_hook(leaf)

    def add_second_hooks(self) -> None:
        """From now on, wait for each arrival itself. See `leaves`."""
        for leaf in self._leaves:
            self._add_second_hook(leaf)

    def watch_temporary(self, slot: S, tensor: torch.Tensor) -> Any:
        """Notice if autograd hands None to what stands for the slot in one forward. The hook goes with the tensor."""
        self._slots[slot.names[0]] = slot
        return tensor.register_hook(WeakHook(self._offered, slot.names[0]))

    def on_arrival(self, action: Callable[[S], None], slots: Iterable[S]) -> None:
        """Have `action` called as soon as autograd has accumulated into one of these slots, in place of any earlier."""
        self._urgent = dict.fromkeys(slots, action)
        for leaf in self._leaves:
            leaf.is_urgent = self._slots[leaf.name] in self._urgent
            if leaf.is_urgent:
                self._add_second_hook(leaf)

    def follow_losses(self) -> Losses:
        self.losses = self.losses or Losses()
        return self.losses

    def record_with(self, recorder: Recorder | None) -> None:
        self.recorder = recorder
        self._hook_state.close()
        if recorder:
            self.add_second_hooks()
            for leaf in self._handles:
                self._take_turn(leaf)

    def record(self, slot: S, gradient: torch.Tensor | None, doubt: str = "", how: Offered | None = None) -> None:
        """Show the recorder, if there is one, what autograd is about to accumulate into a slot."""
        if self.recorder and not self.muted and not cuda.is_capturing():
            self.recorder.offered(slot, gradient, doubt, how or Offered())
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
            self.settle()
        if not self._engine_calls:
            self.report(Event.BACKWARD_ENDED)
        return result

    def tell(self, event: Event) -> None:
        """`report` as a method, for a weak hook."""
        self.report(event)

    def begin(self) -> None:
        """Report that a backward is under way, and see to it that its end is reported too."""
        self.is_superseded = self.muted
        if self.muted or cuda.is_capturing():
            return
        self._began_in = task = current_task()
        self.on_begin()
        if self.losses and task != NO_TASK:
            self.losses.note_running(self.loss_divisor)
        if self._engine_calls or not self.ends_with_autograd:
            self.report(Event.BACKWARD_BEGAN)
        elif task == NO_TASK:  # Something other than autograd is calling the parameters' hooks.
            self.report(Event.GRADIENT_FOUND)
        else:
            self.report(Event.BACKWARD_BEGAN)
            self._await_end()

    def arrive(self, slot: S) -> None:
        """Note that autograd has accumulated into a slot, or is just about to."""
        if current_task() != self._began_in:
            if cuda.is_capturing():
                return
            self.begin()
        self.arrivals[slot] += 1
        if action := self._urgent.get(slot):
            action(slot)
        if self.on_arrivals:
            self.on_arrivals([slot])
        if self.recorder and not self.muted:
            self.recorder.arrived(slot)
        # The compiler would take a task's id for a constant, and compile again in every step.
        takes_notes = self._offered_in == self._began_in and not self.recorder and not _under_compiled_autograd()
        takes_notes = takes_notes and not self._is_sampling()
        self._hook_state.task = self._began_in if takes_notes else None

    def settle(self) -> None:
        """Tell `on_arrivals` of those that the hooks have only noted."""
        if self.on_arrivals:
            self._read_notes()

    def poll(self) -> None:
        """Autograd calls nothing back when it raises, so a backward that is gone without having ended has failed."""
        self.settle()
        if self._awaited and current_task() == NO_TASK:
            self._fail()

    def _fail(self) -> None:
        self._awaited.clear()
        self.report(Event.BACKWARD_FAILED)

    def forget(self) -> None:
        """The gradient has been consumed or thrown away."""
        self.settle()
        self._hook_state.close()
        self._hook_state.reached.clear()
        self._buffers.clear()
        self._arrivals, self.withheld, self._began_in = Counter(), {}, None
        self.window, self.is_superseded = self.window + 1, False
        if self.losses:
            self.losses.clear()

    def _is_sampling(self) -> bool:
        is_first = self._sampled_window in (None, self.window)
        return not _under_compiled_autograd() and is_first and self.arithmetic.wants_more

    def _read_notes(self) -> None:
        if self._hook_state.reached:
            self._arrivals.update(slots := [self._slots[leaf.name] for leaf in self._hook_state.take_notes()])
            if self.on_arrivals:
                self.on_arrivals(slots)

    def _accumulated(self, leaf: Leaf) -> None:
        self._buffers.note(self._leaves[leaf], self._leaves[leaf].grad)
        self.arrive(self._slots[leaf.name])

    def _offered(self, name: str, gradient: torch.Tensor | None) -> None:
        # This also runs under `torch.autograd.grad`, which leaves no gradient behind, so it is no sign of a backward.
        if (task := current_task()) != self._offered_in:
            if cuda.is_capturing():
                self._hook_state.close()
                return
            self._offered_in = task
            self._hook_state.close()
            if any(callback and not callback() for callback in self._awaited.values()):
                self._fail()
            self.on_first_offer()
        if self._is_sampling():
            self._sampled_window = self.window
            self.arithmetic.note(gradient)
        if gradient is None and self.is_withheld(slot := self._slots[name]):
            self.begin()
            self.withheld[slot] = None

    def _offered_to_leaf(self, leaf: Leaf, gradient: torch.Tensor | None) -> None:
        name, tensor = leaf.name, self._leaves[leaf]
        kind = self._buffers.classify(tensor, gradient)
        self.is_adding_in_place = kind in (Kind.SUM, Kind.CHANGED_SUM)
        self._offered(name, gradient)
        if kind is not Kind.FURTHER:
            self._buffers.note(tensor, gradient)
        if not leaf.has_second_hook and self._offered_in != self._grad_task:
            if (arrives := will_accumulate(tensor)) is None:
                self._add_second_hook(leaf)
            elif arrives:
                self.arrive(self._slots[name])
            else:
                self._grad_task = self._offered_in
        if self.recorder:
            doubt = "" if self._take_turn(leaf) else "a hook that may change it was added in the middle of this step"
            self.record(self._slots[name], gradient, doubt, Offered(kind, id(tensor)))

    def _add_second_hook(self, leaf: Leaf) -> None:
        if not leaf.has_second_hook and takes_hooks(tensor := self._leaves[leaf]):  # It may have been quantized since.
            self._hooks.add(leaf.add_second_hook(tensor))

    def _take_turn(self, leaf: Leaf) -> bool:
        """Put the leaf's hook where it sees what is accumulated. Returns whether it was there already."""
        handle = self._handles[leaf]
        hooks, key = handle.hooks_dict_ref() or {}, handle.id
        if key not in hooks or next(iter(hooks) if self.looks_first else reversed(hooks)) == key:
            return True
        # Autograd reads the plain dict underneath, on which `move_to_end` has no effect.
        for moving in [other for other in hooks if (other != key) == self.looks_first]:
            hooks[moving] = hooks.pop(moving)
        return False

    def _await_end(self, *_: object) -> None:
        if (task := current_task()) not in self._awaited:
            self._awaited[task] = None
            self.is_compiled = _under_compiled_autograd()
            if self.is_compiled:  # It would never call back, and torch 2.16 refuses to be asked.
                return
            # DDP and FSDP finish in callbacks of their own, which may be queued later than this one. A callback that
            # is queued by a callback comes after them all.
            queue = Variable.engine(torch.autograd.Variable).queue_callback
            queue(functools.partial(queue, ended := functools.partial(self._task_ended, task)))
            self._awaited[task] = weakref.ref(ended)

    def _task_ended(self, task: int) -> None:
        self._awaited[task] = None
        if (outer := current_node()) is not None:
            # Reentrant checkpointing runs a backward inside a node of the real one, which goes on in the next nodes.
            # Gradient caching runs it in a hook on a detached loss, which has none.
            following = [node.register_prehook for node, _ in outer.next_functions if node is not None]
            for register in following or [outer.register_hook]:
                _once(register, self._await_end)
            return
        self._awaited.clear()
        self.settle()
        self.on_end()
        previous, _thread.ending = getattr(_thread, "ending", NO_TASK), current_task()
        try:
            self.report(Event.BACKWARD_ENDED)
        finally:
            _thread.ending = previous


def _under_compiled_autograd() -> bool:
    return bool(CompiledAutograd.is_running(sys.modules.get(CompiledAutograd.places)))


def _once(register: Callable[..., RemovableHandle], action: Callable[[], None]) -> None:
    """Call `action` from a node's hook. A node that accumulates into a parameter outlives its graph."""

    def hook(*_: object) -> None:
        if pending:
            pending.pop().remove()
            action()

    pending = [register(hook)]
