"""Where the step of torch optimizers begins and ends. It begins with the first of them, and ends with the last."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from gradtap import cuda
from gradtap.engines.backward import inside_backward
from gradtap.engines.base import Engine
from gradtap.engines.counting import recorded_steps
from gradtap.engines.events import WITHOUT_GRADIENT, Event, Phase
from gradtap.engines.hooks import without_hooks
from gradtap.engines.pytorch.optimizers import Optimizers, is_torchs, parameters_of
from gradtap.engines.pytorch.scaler import Scaling
from gradtap.internals import Checkpoint


class _Skipped(BaseException):
    """Carries a closure's loss out of a wrapper, whose own part of a skipped step must not run either."""


class Stepping:
    """Leaves are followed through their own hooks, since LR schedulers and Accelerate replace `step` at will.

    Hooks cannot cancel a step, so a skipped leaf runs on gradients of None, which torch optimizers pass over. Others
    may not, so their `step` is wrapped too, for a hook to raise into.
    """

    def __init__(
        self, engine: Engine[Any], optimizers: Optimizers, scaling: Scaling, has_gradients: Callable[[], bool]
    ) -> None:
        self._engine, self._optimizers, self._scaling, self._has_gradients = engine, optimizers, scaling, has_gradients
        self._done: set[Optimizer] = set()
        """The leaves that have had their turn in this step."""
        self.stepped_alone: set[Optimizer] = set()
        """Those that made the last step which the others sat out."""
        self._turns: set[frozenset[Optimizer]] = set()
        """All that have done so."""
        self.waiting: set[int] = set()
        """During a step of optimizers that take turns: the ids of the parameters that it does not consume."""
        self._depth = 0
        """How many calls of a wrapper's or the scaler's `step` are under way. The step cannot end inside them."""
        self._cancellable: set[Optimizer] = set()
        """The leaves that are inside that wrapper."""
        self._counters: dict[Optimizer, list[Any]] = {}
        self._hidden: dict[Optimizer, list[tuple[torch.Tensor, Any]]] = {}
        # As decorators, these would make `import gradtap` import the compiler.
        self._begin = torch.compiler.disable(self._begin_step)
        self._finish = torch.compiler.disable(self._finish_turn)

    def install(self) -> None:
        hooks = self._engine.hooks
        for leaf in self._optimizers.leaves:
            hooks.add(leaf.register_step_pre_hook(torch.compiler.disable(self._leaf_begins)))
            hooks.add(leaf.register_step_post_hook(torch.compiler.disable(self._leaf_ended)))
            hooks.add(leaf.register_load_state_dict_post_hook(self.count_steps))
            if not is_torchs(leaf):
                hooks.wrap(leaf, "step", functools.partial(self._leaf_step, leaf))
        for wrapper in self._optimizers.wrappers:
            hooks.wrap(wrapper, "step", functools.partial(self._wrapper_step, wrapper))
            if hasattr(wrapper, "state_dict"):
                hooks.wrap(wrapper, "state_dict", _plain_state)
        self.count_steps()

    def count_steps(self, *_: object) -> None:
        # ZeroRedundancyOptimizer keeps its state in an inner optimizer.
        self._engine.listener.resume(recorded_steps(*(getattr(one, "optim", one) for one in self._optimizers.leaves)))

    def close_open_step(self) -> None:
        """A new gradient is coming although some optimizers have not stepped. They have sat this step out."""
        if self._done and self._engine.listener.phase is Phase.STEPPING:
            self.stepped_alone = set(self._done)
            self._turns.add(frozenset(self._done))
            if inside_backward():
                self._engine.listener.report(Event.STEP_ABANDONED)
            else:
                self._engine.listener.end_step()

    def step_ended(self) -> None:
        self._done.clear()
        self._hidden.clear()
        self.waiting = set()

    def hide_gradients(self, fixed: Collection[int]) -> None:
        """For a skipped step. After an optimizer's turn, its parameters whose id is in `fixed` get theirs back, zeroed.

        A CUDA graph goes on writing into the tensors that it has captured, whatever `.grad` has become.
        """
        for leaf in self._optimizers.leaves:
            parameters = list(parameters_of(leaf))
            self._hidden[leaf] = [(p, p.grad) for p in parameters if id(p) in fixed and _is_dense(p.grad)]
            # Not every optimizer's `zero_grad` takes `set_to_none`: https://github.com/NVIDIA/apex/issues/1196
            for parameter in parameters:
                parameter.grad = None

    def _give_back_gradients(self) -> None:
        for leaf in self._done.intersection(self._hidden):
            for parameter, gradient in self._hidden.pop(leaf):
                with torch.inference_mode(gradient.is_inference()), torch.no_grad():
                    parameter.grad = (gradient.detach() if gradient.grad_fn else gradient).zero_()

    def scaler_step(self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """The optimizer's own hooks would miss a step that the scaler leaves out for an overflow."""
        if not self._optimizers.leaves_of(optimizer):
            self._scaling.note_anothers_step()
            return step(optimizer, *args, **kwargs)
        if self._scaling.note_step():
            self._engine.listener.report(Event.SETTLED)
        with self._turn_of(optimizer):
            if self._begin():
                return step(optimizer, *args, **kwargs)
            self._scaling.pass_over(optimizer)
            return None

    def _wrapper_step(self, wrapper: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if all(map(self._is_warm_up, self._optimizers.leaves_of(wrapper))):
            return step(*args, **kwargs)
        with self._turn_of(wrapper):
            try:
                # With a closure there is no gradient yet, or not the final one, so the step begins at the leaf.
                if _closure(args, kwargs) or self._begin():
                    return step(*args, **kwargs)
            except _Skipped as skipped:
                if self._depth > 1:
                    raise
                return skipped.args[0]
            return None

    def _leaf_step(self, leaf: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._cancellable.add(leaf)
        try:
            return step(*args, **kwargs)
        except _Skipped as skipped:
            if self._depth:
                raise
            self._finish([leaf])
            return skipped.args[0]
        finally:
            self._cancellable.discard(leaf)

    @contextlib.contextmanager
    def _turn_of(self, optimizer: Any) -> Iterator[None]:
        leaves = self._optimizers.leaves_of(optimizer)
        if not self._depth and self._done.issuperset(leaves):
            self.close_open_step()
        self._note_turn(leaves)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self._engine.backward.muted &= bool(self._depth)
        self._finish(leaves)

    def _leaf_begins(self, leaf: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_warm_up(leaf):
            return None
        if not self._depth and leaf in self._done:
            self.close_open_step()
        self._note_turn([leaf])
        if (closure := _closure(args[1:], kwargs)) is None:
            self._begin_leaf(leaf, None)
            return None
        calls = 0

        def evaluate() -> Any:
            nonlocal calls
            calls += 1
            backward = self._engine.backward
            was_muted, backward.muted = backward.muted, backward.muted or calls > 1
            try:
                loss = closure()
            finally:
                backward.muted = was_muted
            if calls == 1:
                self._begin_leaf(leaf, loss)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": evaluate}
        return (args[0], evaluate, *args[2:]), kwargs

    def _note_turn(self, leaves: list[Optimizer]) -> None:
        """A GAN's generator leaves a gradient in the discriminator, which is cleared before that one steps."""
        if not self._done and (own := [turn for turn in self._turns if turn.issuperset(leaves)]):
            others = (turn for turn in self._turns if all(map(turn.isdisjoint, own)))
            stepped = {id(p) for turn in own for leaf in turn for p in parameters_of(leaf)}
            self.waiting = {id(p) for turn in others for leaf in turn for p in parameters_of(leaf)} - stepped

    def _begin_leaf(self, leaf: Optimizer, loss: object) -> None:
        if not self._depth and self._engine.listener.phase in (Phase.GRADIENT, Phase.STEPPING):
            self._scaling.note_direct_step(leaf)
        if self._begin():
            return
        if self._depth or leaf in self._cancellable:
            raise _Skipped(loss)
        # Fused optimizers from Apex and its relatives count steps by group, with or without gradients.
        self._counters[leaf] = [_copy(group.get("step")) for group in leaf.param_groups]

    def _leaf_ended(self, leaf: Optimizer, *_: object) -> None:
        for group, counter in zip(leaf.param_groups, self._counters.pop(leaf, ()), strict=False):
            if counter is not None:
                group["step"] = counter
            else:
                group.pop("step", None)
        self._finish([leaf])

    def _begin_step(self) -> bool:
        """Begin the step, unless that has been done. False if it is to be skipped."""
        engine, listener = self._engine, self._engine.listener
        if cuda.is_capturing():
            return listener.begin_step()
        if listener.phase is not Phase.STEPPING and not inside_backward():
            engine.poll()
        if listener.phase in WITHOUT_GRADIENT and self._has_gradients():
            # No backward has brought these gradients, but this step consumes them.
            listener.report(Event.GRADIENT_FOUND)
        proceed = listener.begin_step()
        engine.backward.muted = bool(self._depth)  # A wrapper's further backwards are part of this step.
        return proceed

    def _finish_turn(self, leaves: list[Optimizer]) -> None:
        if self._engine.listener.phase is Phase.STEPPING:
            self._done.update(leaves)
            if not self._depth:
                self._give_back_gradients()
            if not self._depth and len(self._done) == len(self._optimizers.leaves):
                self._engine.listener.end_step()

    def _is_warm_up(self, leaf: Optimizer) -> bool:
        """Distributed checkpointing makes a fresh optimizer create its state by a step at a learning rate of zero.

        https://github.com/pytorch/pytorch/issues/164929
        """
        if leaf.state or not all(group.get("lr") == 0 for group in leaf.param_groups):
            return False
        if self._engine.listener.phase in WITHOUT_GRADIENT:
            return self._has_gradients()
        return is_creating_state()  # A backward that the script has thrown away may have come before.


def is_creating_state() -> bool:
    """Distributed checkpointing, older DeepSpeed and Megatron take a step that is no part of the training.

    https://github.com/deepspeedai/DeepSpeed/pull/5104
    """
    callers = [(frame.f_globals.get("__package__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)]
    return any(
        name in (Checkpoint.create_state.text, "initialize_optimizer_states")
        or ("dummy" in name and str(package).startswith("megatron.core.optimizer"))
        for package, name in callers
    )


def _is_dense(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and not gradient.is_sparse


def _closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    closure = kwargs.get("closure", args[0] if args else None)
    return closure if callable(closure) else None


def _plain_state(state_dict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Some wrappers save all their attributes, which would take gradtap's hooks into the checkpoint."""
    state = state_dict(*args, **kwargs)
    return without_hooks(state) if type(state) is dict and "__reduce_ex__" in state else state


def _copy(counter: Any) -> Any:
    return counter.clone() if isinstance(counter, torch.Tensor) else counter
