"""Inside a process under `gradtap run` or `check`: where the marks arrive. Nothing here may stop the training."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import nn

from gradtap import cuda
from gradtap.engines import clipping
from gradtap.engines.backward import inside_backward
from gradtap.engines.deepspeed import has_optimizer
from gradtap.engines.pytorch.optimizers import has_gradient, parameters_of
from gradtap.findings.warning import say
from gradtap.launch import client
from gradtap.layout.batches import tensors_in
from gradtap.layout.names import derives_from
from gradtap.monitors import guard_history
from gradtap.session import notes
from gradtap.session.frameworks import Frameworks
from gradtap.session.loops import Loops
from gradtap.session.session import Session
from gradtap.session.stand_ins import StandIn, StepsByHand, StepsInBackward

# After so many steps of optimizers that could not be attached to, a trial gives up.
_MOST_STEPS_UNSEEN = 20


def start() -> Callable[..., None] | None:
    """What is to be told of each event, by the name of a method of `Worker`, `Frameworks` or `Loops`."""
    if command := client.command():
        return cast("Callable[..., None]", Worker(Session(command)).handle)
    if notes.speaks():
        say("gradtap: the command that started this process has ended, so it runs without gradtap.")
    return None


class Worker:
    def __init__(self, session: Session) -> None:
        self._session, self._loops, self._frameworks = session, Loops(session), Frameworks(session)
        self._in_backward, self._by_hand = StepsInBackward(session), StepsByHand(session)
        self._steps_unseen = 0
        self._copies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """Optimizers that were copied or unpickled. Most are kept as a backup, and never train."""
        clipping.listen(self)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def handle(self, event: str, /, *args: Any, **kwargs: Any) -> None:
        if cuda.is_capturing():  # Nothing runs, and a look at a value would spoil the graph.
            return
        with self._session.notes.attaching():
            owner = next(one for one in (self, self._frameworks, self._loops) if hasattr(one, event))
            getattr(owner, event)(*args, **kwargs)

    def ranks_joined(self, *_: object, **__: object) -> None:
        self._session.presence.mark()

    def optimizer_made(self, optimizer: Any, *_: object, **__: object) -> None:
        session = self._session
        session.optimizers[id(optimizer)] = optimizer
        self._loops.optimizer_made(optimizer)
        if not isinstance(optimizer, StandIn):
            self._by_hand.end()
        if session.orders.attach_early:
            session.calls.listen(self._module_called)

    def optimizer_restored(self, optimizer: Any, *_: object) -> None:
        if id(optimizer) not in self._session.optimizers:
            self._copies[id(optimizer)] = optimizer

    def checkpoint_loads(self, _: object, planner: Any, *__: object, **___: object) -> None:
        if self._session.orders.guard:
            guard_history.match_checkpoint(planner, self._session.monitoring.flattened_histories)

    def _take_on_copies(self) -> None:
        """A copy of a `Parameter` has no gradient until backward reaches it, but it may be only a reference then."""
        reached = [key for key, one in self._copies.items() if any(map(_was_reached, parameters_of(one)))]
        if len(reached) == 1 and not any(map(has_gradient, self._session.optimizers.values())):
            self.optimizer_made(self._copies.pop(reached[0]))

    def forward_begins(self, module: Any) -> None:
        self._loops.give_up_inside(module)
        if derives_from(module, "DeepSpeedEngine"):
            if has_optimizer(module):
                self._frameworks.deepspeed_trains(module)
        elif derives_from(module, "_BaseDataParallel"):
            self._frameworks.megatron_forward(module)
        else:
            self._loops.forward_begins(module)

    def backward_begins(self, tensors: Any, *_: object, inputs: object = None, **__: object) -> None:
        if inputs is None and not inside_backward():
            self._frameworks.autograd_begins(tensors)
        if trial := self._session.trial:
            trial.inspection.tracer.backward_begins(tensors)

    def backward_ended(self, _: None, tensors: Any, grad_tensors: Any = None, *__: object, **___: object) -> None:
        if not inside_backward():
            if trial := self._session.trial:
                trial.backward_ended()
            self._take_on_copies()
            with self._ending_trial():
                weights = grad_tensors if isinstance(grad_tensors, Sequence) else [grad_tensors]
                attach = functools.partial(self._loops.backward_ended, losses := tensors_in([tensors]), weights)
                self._by_hand.around(functools.partial(self._in_backward.around, attach), losses)

    @contextlib.contextmanager
    def _ending_trial(self) -> Iterator[None]:
        """If a refusal leaves it nothing to wait for."""
        with self._session.notes.attaching():
            yield
            return
        if self._session.trial and not self._session.bound() and not self._session.optimizers:
            self._session.trial.report(done=True)

    def clipping_begins(self, parameters: Sequence[torch.Tensor], by_norm: bool, norm: object) -> None:
        if not inside_backward():
            self.handle("clips", parameters)

    def optimizer_steps(self, optimizer: Any) -> None:
        session = self._session
        if inside_backward():
            with self._ending_trial():
                self._in_backward.optimizer_steps(optimizer)
            return
        if not isinstance(optimizer, StandIn):  # It may have come about in a way that does not show.
            self._by_hand.end()
        self._loops.optimizer_steps(optimizer)
        if self._module_called in session.calls.listeners and all(
            one in session.seen for one in session.optimizers.values()
        ):
            session.calls.stop_listening(self._module_called)
        if session.trial and not session.bound():
            self._steps_unseen += 1
            if self._steps_unseen >= _MOST_STEPS_UNSEEN:
                session.trial.report(done=True)

    def _module_called(self, module: nn.Module, *_: object) -> None:
        self.handle("forward_begins", module)


def _was_reached(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.grad is not None
