"""Where the step of a torch optimizer begins and ends, with a `GradScaler` or without."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.amp.grad_scaler import OptState

from gradtap.engines.counting import recorded_steps
from gradtap.engines.hooks import live_instances, subclasses
from gradtap.errors import BadValueError
from gradtap.step.phase import Phase

if TYPE_CHECKING:
    from gradtap.engines.pytorch.engine import TorchEngine


class Stepping:
    """Uses the optimizer's own hooks, since LR schedulers and Accelerate replace its `step` attribute at will.

    Those cannot cancel a step, so a skipped step runs on gradients of None, which torch optimizers pass over.
    """

    def __init__(self, engine: TorchEngine) -> None:
        self._engine, self._optimizer = engine, engine.optimizer
        self.scaler: Any = None
        self.edited = False
        """Whether gradients were written since the scaler last looked for an overflow."""
        self.reevaluating = False
        """Inside a later call of the closure, as L-BFGS makes: part of this step, not the start of the next."""
        self.beginning = False
        self._in_scaler = self._scaler_ruled_out = False
        self._counters: list[Any] | None = None

    def watch(self) -> None:
        hooks = self._engine.hooks
        hooks.add(self._optimizer.register_step_pre_hook(torch.compiler.disable(self._before)))
        hooks.add(self._optimizer.register_step_post_hook(torch.compiler.disable(self._after)))
        hooks.add(self._optimizer.register_load_state_dict_post_hook(self.count_steps))

    def use_scaler(self, scaler: Any) -> None:
        self._scaler_ruled_out = True
        if scaler.is_enabled() and scaler is not self.scaler:
            self.scaler = scaler
            self._engine.hooks.wrap(scaler, "step", self._scaler_step)

    def loss_scale(self) -> float:
        return 1.0 if self.scaler is None or self.scaler._scale is None else float(self.scaler.get_scale())

    def is_unscaled(self) -> bool:
        state = self.scaler and self.scaler._per_optimizer_states.get(id(self._optimizer))
        return bool(state) and state["stage"] is not OptState.READY

    def unscaled_another(self) -> bool:
        states = self.scaler._per_optimizer_states if self.scaler else {}
        return any(key != id(self._optimizer) and state["stage"] is not OptState.READY for key, state in states.items())

    def require_known_scale(self) -> None:
        """A scaler leaves no trace on the model or the optimizer, so look once for one that was not passed."""
        if self._scaler_ruled_out:
            return
        if live_instances(subclasses(torch.amp.GradScaler), lambda found: getattr(found, "_scale", None) is not None):
            raise BadValueError(
                "a GradScaler is in use, so these gradients may hold its loss scale. Attach with scaler=scaler; if it "
                "belongs to another model, with scaler=torch.amp.GradScaler(enabled=False)."
            )
        self._scaler_ruled_out = True

    def count_steps(self, *_: object) -> None:
        optimizer = getattr(self._optimizer, "optim", self._optimizer)  # ZeroRedundancyOptimizer has an inner one
        self._engine.steps = recorded_steps(optimizer) or self._engine.steps

    def begin(self) -> bool:
        """Run the hooks, unless that has been done for this step. False if the step is to be skipped."""
        engine = self._engine
        if engine.phase is not Phase.GRADIENT and not engine.listener.began and engine.has_gradients():
            engine.note_backward()  # assigned by hand, they came through no backward, but this step consumes them
        self.beginning = True
        try:
            proceed = engine.listener.begin_step()
        finally:
            self.beginning = False
        if self.edited and self.is_unscaled():
            self._check_overflow_again()
        self.edited = False
        return proceed

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._in_scaler or self._is_warm_up():
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._begin_or_skip()
            return None
        calls = 0

        def evaluate() -> Any:
            nonlocal calls
            calls += 1
            self.reevaluating = calls > 1
            try:
                loss = closure()
            finally:
                self.reevaluating = False
            if calls == 1:
                self._begin_or_skip()
            return loss

        return (
            (args, {**kwargs, "closure": evaluate}) if "closure" in kwargs else ((args[0], evaluate, *args[2:]), kwargs)
        )

    def _begin_or_skip(self) -> None:
        if not self.begin():
            self._engine.drop_gradients()
            # Fused optimizers from Apex and its relatives count steps by group, with or without gradients.
            self._counters = [_copy(group.get("step")) for group in self._optimizer.param_groups]

    def _after(self, *_: object) -> None:
        if self._in_scaler:
            return
        for group, counter in zip(self._optimizer.param_groups, self._counters or (), strict=False):
            if counter is not None:
                group["step"] = counter
            else:
                group.pop("step", None)
        self._counters = None
        self._engine.listener.end_step()

    def _scaler_step(self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """The optimizer's own hooks would miss a step that the scaler leaves out for overflow."""
        if optimizer is not self._optimizer:
            return step(optimizer, *args, **kwargs)
        result = None
        if self.begin():
            self._in_scaler = True
            try:
                result = step(optimizer, *args, **kwargs)
            finally:
                self._in_scaler = False
        else:
            if not self.is_unscaled():
                self.scaler.unscale_(optimizer)  # `update` insists on having seen an overflow check
            self.scaler._per_optimizer_states[id(optimizer)]["stage"] = OptState.STEPPED
            self._engine.drop_gradients()
        self._engine.listener.end_step()
        return result

    def _check_overflow_again(self) -> None:
        """Have the scaler unscale by 1, which repeats its check, over all ranks if it is a sharded one."""
        scaler, scale = self.scaler, self.scaler._scale
        scaler._per_optimizer_states[id(self._optimizer)]["stage"] = OptState.READY
        scaler._scale = torch.ones_like(scale)
        try:
            scaler.unscale_(self._optimizer)
        finally:
            scaler._scale = scale

    def _is_warm_up(self) -> bool:
        """Distributed checkpointing makes a fresh optimizer create its state by a step at a learning rate of zero."""
        engine = self._engine
        if engine.phase is Phase.GRADIENT or engine.listener.began or self._optimizer.state:
            return False
        return all(group.get("lr") == 0 for group in self._optimizer.param_groups) and engine.has_gradients()


def _copy(counter: Any) -> Any:
    return counter.clone() if isinstance(counter, torch.Tensor) else counter
