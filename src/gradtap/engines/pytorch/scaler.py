"""What a `GradScaler` has done to the gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from gradtap.engines.hooks import Hooks, WeakHook, live_instances, subclasses
from gradtap.engines.pytorch.optimizers import Optimizers
from gradtap.errors import BadValueError


class Scaling:
    """Until it is given a scaler to follow, it answers as for a loss scale of 1."""

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self._scaler: Any = None
        self._ruled_out = False
        self._edited = False
        """Whether gradients were written after the scaler had looked at them for an overflow."""
        self._overflows: dict[Optimizer, dict[Any, torch.Tensor]] = {}
        """What that look found in the gradients of a skipped step, before they were dropped."""
        self.is_applied = True
        """False while the gradient comes from backwards that were not scaled, as that of a probe does."""
        self._scaled_loss_reached = self._scales_losses = self._scales_by_hand = False
        self._before_update: tuple[torch.Tensor, set[Optimizer]] | None = None
        """The scale and the unscaled leaves as they were when `update` made the scaler forget them."""

    def follow(self, scaler: Any, hooks: Hooks, *, sees_losses: bool) -> bool:
        """Returns whether this scaler is new and enabled. Of a pipeline's stages, only the last sees the losses."""
        self._ruled_out = True
        if not scaler.is_enabled() or scaler is self._scaler:
            return False
        self._scaler, self._scales_by_hand = scaler, not sees_losses
        # What it has scaled before now went unseen, so the present gradient and the next backward count as scaled.
        self.is_applied, self._scaled_loss_reached = True, scaler._scale is not None
        hooks.before(scaler, "update", self._remember)
        if sees_losses:
            hooks.wrap(scaler, "scale", torch.compiler.disable(self._scale))
            hooks.before(scaler, "get_scale", self._scale_taken)
        return True

    # Reading

    def loss_scale(self) -> float:
        if self._scaler is None or self._scaler._scale is None or not self.is_applied:
            return 1.0
        return float(self._before_update[0] if self._before_update else self._scaler._scale)

    def unscaled_leaves(self) -> set[Optimizer]:
        leaves = {leaf for optimizer in self._unscaled() for leaf in self._optimizers.leaves_of(optimizer)}
        return leaves | self._before_update[1] if self._before_update else leaves

    def unscaled_another(self) -> bool:
        """Whether it has unscaled the gradients of an optimizer that is not attached."""
        states = self._scaler._per_optimizer_states.values() if self._scaler else ()
        return sum(state["stage"] is not OptState.READY for state in states) > len(self._unscaled())

    def require_known(self) -> None:
        """A scaler leaves no trace on the model or the optimizer, so look once for one that was not passed."""
        if self._ruled_out:
            return
        if live_instances(subclasses(torch.amp.GradScaler), lambda found: getattr(found, "_scale", None) is not None):
            raise BadValueError(
                "a GradScaler is in use, so these gradients may hold its loss scale. Attach with scaler=scaler; if it "
                "belongs to another model, with scaler=torch.amp.GradScaler(enabled=False)."
            )
        self._ruled_out = True

    # Backward

    @property
    def changes_course(self) -> bool:
        """Whether the backward that is beginning lacks the scale that the gradient so far has."""
        return self._scaler is not None and self.is_applied and not self._is_backward_scaled()

    def note_backward(self, *, first: bool) -> None:
        """Once any part of the gradient is scaled, the step divides all of it, and so does a read."""
        self.is_applied = self._is_backward_scaled() or (self.is_applied and not first)
        self._scaled_loss_reached, self._before_update = False, None

    def _is_backward_scaled(self) -> bool:
        return self._scaled_loss_reached or (self._scales_by_hand and not self._scales_losses)

    def _scale(self, scale: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scaled = scale(*args, **kwargs)
        for tensor in tree_leaves(scaled):
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                self._scales_losses = True
                tensor.register_hook(WeakHook(self._reached))
            else:
                self._scale_taken()
        return scaled

    def _reached(self, _: torch.Tensor) -> None:
        self._scaled_loss_reached = True

    def _scale_taken(self) -> None:
        """A script that asks for the scale, and never passes a loss to the scaler, multiplies the loss itself."""
        self._scales_by_hand = True

    def _remember(self) -> None:
        # After a step nothing reads these gradients any more, so the usual loop is spared the copy.
        states = self._scaler._per_optimizer_states.values()
        if self._scaler._scale is not None and not any(state["stage"] is OptState.STEPPED for state in states):
            scale = self._before_update[0] if self._before_update else self._scaler._scale.clone()
            self._before_update = scale, self.unscaled_leaves()

    # The step

    def note_write(self) -> None:
        self._edited |= bool(self._unscaled())

    def commit_edits(self) -> None:
        """Have the scaler unscale by 1, which repeats its check for an overflow, over all ranks if it is sharded."""
        edited, self._edited = self._edited, False
        for optimizer in self._unscaled() if edited else ():
            scaler, scale = self._scaler, self._scaler._scale
            scaler._per_optimizer_states[id(optimizer)]["stage"] = OptState.READY
            scaler._scale = torch.ones_like(scale)
            try:
                scaler.unscale_(optimizer)
            finally:
                scaler._scale = scale

    def check_before_dropping(self) -> None:
        """`update` insists on a check for an overflow. The script may still call `unscale_`, so it is kept aside."""
        self.commit_edits()
        self._overflows.clear()
        if self._scaler is not None and self._scaler._scale is not None:
            unscaled = self.unscaled_leaves()
            for leaf in self._optimizers.leaves:
                if leaf not in unscaled:
                    self._scaler.unscale_(leaf)
                    self._overflows[leaf] = self._scaler._per_optimizer_states.pop(id(leaf))["found_inf_per_device"]

    def pass_over(self, optimizer: object) -> None:
        """Leave the scaler as its `step` would have, in a step that is skipped."""
        state = self._scaler._per_optimizer_states[id(optimizer)]
        state["stage"] = OptState.STEPPED
        for leaf in self._optimizers.leaves_of(optimizer):
            for device, found in self._overflows.pop(leaf, {}).items():
                state["found_inf_per_device"][device] = found + state["found_inf_per_device"].get(device, 0)

    def _unscaled(self) -> list[Any]:
        """The leaves or wrappers that the script has passed to `unscale_` or to `step`."""
        if self._scaler is None or not (states := self._scaler._per_optimizer_states):
            return []
        return [one for one in self._optimizers if id(one) in states and states[id(one)]["stage"] is not OptState.READY]
