"""What a `GradScaler` has done to the gradient."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from gradtap.engines.hooks import Hooks, WeakHook, is_wrapped, live_instances, subclasses
from gradtap.engines.leaves import current_task
from gradtap.engines.losses import running_backward
from gradtap.engines.pytorch.direct import DirectSteps
from gradtap.engines.pytorch.optimizers import Optimizers, is_torchs, parameters_of, trained_by
from gradtap.errors import BadValueError
from gradtap.internals import Scaler, leaves_of
from gradtap.kernels.scales import scale_in

_NEVER = 1_000_000
"""So long an interval is how scripts fix the scale."""


class _Scalers:
    """All that exist. The heap is walked only after one was made, which shows as a reference to its class."""

    def __init__(self) -> None:
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._references: list[int] = []

    def all(self) -> list[Any]:
        classes = subclasses(torch.amp.GradScaler)
        if self._count(classes) != self._references:
            self._known = weakref.WeakSet(found for found in gc.get_referrers(*classes) if type(found) in classes)
            self._references = self._count(classes)
        return list(self._known)

    def _count(self, classes: list[Any]) -> list[int]:
        return [len(self._known), *map(sys.getrefcount, classes)]


class Scaling:
    """Until it is given a scaler to follow, it answers as for a loss scale of 1.

    A backward counts as scaled unless it is known to be a *probe*: the script is seen to pass its losses through
    `scaler.scale`, and this backward has met none of those, nor can it be carrying on a gradient that has.
    """

    def __init__(self, optimizers: Optimizers, reached: Callable[[], set[int]]) -> None:
        """`reached` gives the ids of the parameters that backward has reached since the last step."""
        self._optimizers, self._reached_parameters = optimizers, reached
        self.scaler: Any = None
        self._is_declared, self._scalers = False, _Scalers()
        self._edited = False
        """Whether gradients were written after the scaler had looked at them for an overflow."""
        self._overflows: dict[Optimizer, dict[Any, torch.Tensor]] = {}
        """What that look found in the gradients of a skipped step, before they were dropped."""
        self._strangers: dict[int, Any] = {}
        """By id, the optimizers that are not attached and were unscaled since the last `update`."""
        self._renewed: set[int] = set()
        """The ids of the optimizers that it has stepped since the last `update`, with a backward after that."""
        self._before_update: tuple[torch.Tensor, set[int]] | None = None
        """The scale and the unscaled parameters as they were when `update` made the scaler forget them."""
        self.is_applied = True
        """False while the gradient comes from probes alone, or the script goes around the scaler's `step`."""
        self._is_bypassed, self._is_certain = False, True
        """Whether it does for all optimizers, and whether their gradients are known to come from a scaled loss."""
        self._divided: list[Any] = []
        """The optimizers that it had unscaled since the last backward, as of the last `update`."""
        self._direct = DirectSteps()
        self._sees_losses = self._has_seen_loss = False
        self._reached_in: set[int] = set()
        """The graph tasks that have met a scaled loss since the last `update`, and have left no gradient here."""
        self._served_another = False
        """Whether some of those were followed by the step of an optimizer that is not attached."""
        self._probes = self._probes_checked = 0

    @property
    def steps_at_scale(self) -> int:
        """The scaler's count towards its next growth, if that is to come at all. This waits for the device."""
        state = {} if self.scaler is None else self.scaler.state_dict()
        return int(state.get(Scaler.growth_tracker.text, 0)) if state.get("growth_interval", 0) < _NEVER else 0

    def follow(self, scaler: Any, hooks: Hooks, *, sees_losses: bool) -> bool:
        """Returns whether this scaler is new and enabled. Of a pipeline's stages, only the last sees the losses."""
        self._is_declared, self._probes_checked = True, self._probes
        if not scaler.is_enabled() or scaler is self.scaler:
            return False
        self.scaler, self._before_update = scaler, None
        self.is_applied, self._sees_losses, self._has_seen_loss = True, sees_losses, False
        hooks.before(scaler, "update", self._remember)
        hooks.wrap(scaler, "unscale_", self._unscale)
        if sees_losses:
            hooks.wrap(scaler, "scale", torch.compiler.disable(self._scale_loss))
        return True

    # Reading

    def loss_scale(self) -> float:
        if self.scaler is None or Scaler.scale(self.scaler) is None or not self.is_applied:
            return 1.0
        return scale_in(self._before_update[0] if self._before_update else Scaler.scale(self.scaler))

    def unscaled_parameters(self) -> set[int]:
        """The ids of the parameters whose gradients the scaler or the script has divided by the scale."""
        found = {id(p) for one in (*self._unscaled(), *self._direct.unscaled_by_hand()) for p in parameters_of(one)}
        if renewed := {id(p) for one in self._optimizers if id(one) in self._renewed for p in parameters_of(one)}:
            found -= renewed & self._reached_parameters()
        return found | self._before_update[1] if self._before_update else found

    def stepped_around(self) -> set[int]:
        """The ids of the parameters that were stepped with no help from the scaler, at a scale that matters."""
        return trained_by(self._direct.leaves) if self._direct.leaves and Scaler.scale(self.scaler) >= 2 else set()

    def unscaled_another(self) -> bool:
        """Whether it has unscaled the gradients of an optimizer that is not attached."""
        states = Scaler.states(self.scaler) if self.scaler else {}
        own = set(map(id, self._optimizers))
        return any(state["stage"] is not OptState.READY for key, state in states.items() if key not in own)

    def require_known(self) -> None:
        """A scaler leaves no trace on the model or the optimizer, so look for one that was not passed.

        Beside one that is followed, that is done at the 1st, 2nd, 4th and so on of what look like probes.
        """
        if self._is_declared and (self.is_applied or self._probes < max(2 * self._probes_checked, 1)):
            return
        is_suspect = _is_at_large if self.scaler else _is_in_use
        if any(map(is_suspect, self._scalers.all())) and live_instances(subclasses(torch.amp.GradScaler), is_suspect):
            raise BadValueError(
                "a GradScaler is in use, so these gradients may hold its loss scale. Attach with scaler=scaler; if it "
                "belongs to another model, with scaler=torch.amp.GradScaler(enabled=False)."
            )
        self._probes_checked = self._probes

    # Backward

    @property
    def changes_course(self) -> bool:
        """Whether the backward that is beginning lacks the scale that the gradient so far has."""
        return self.scaler is not None and self.is_applied and self._is_probe()

    def note_backward(self, *, first: bool) -> None:
        """Once any part of the gradient is scaled, the step divides all of it, and so does a read."""
        self.is_applied = not (self._is_bypassed or self._is_probe()) or (self.is_applied and not first)
        self._probes += not self.is_applied and Scaler.scale(self.scaler) is not None
        is_met = current_task() in self._reached_in
        if first:
            self._is_certain = is_met
        elif len(self._optimizers.leaves) > 1:  # A plain backward may have made all of one optimizer's gradient.
            self._is_certain &= is_met
        else:
            self._is_certain |= is_met
        self._reached_in.discard(current_task())
        self._before_update, self._renewed = None, self._stepped()
        self._divided = []
        self._direct.backward_begins(first=first)

    def mark(self) -> None:
        """After a backward, or an edit of gradtap's."""
        if self.scaler is not None and len(self._optimizers.leaves) > 1:
            self._direct.mark(self._optimizers.leaves)

    def _stepped(self) -> set[int]:
        states = Scaler.states(self.scaler) if self.scaler else {}
        return {id(one) for one in self._optimizers if states.get(id(one), {}).get("stage") is OptState.STEPPED}

    def note_step(self) -> bool:
        """The scaler is stepping, and so divides. Returns whether that comes as a surprise."""
        surprise, self.is_applied = not self.is_applied, True
        self._sees_losses &= self._is_bypassed or not surprise  # The script has a way of scaling that does not show.
        self._is_bypassed = False
        return surprise

    def note_anothers_step(self) -> None:
        """The scaled backwards so far were for that optimizer, so no later one from a loss carries them on."""
        self._served_another |= bool(self._reached_in)
        self._reached_in.clear()

    def note_direct_step(self, leaf: Optimizer) -> None:
        """Torch's optimizers consume `.grad` as it is, unless a scaler has left them its scale."""
        if self.scaler is None or Scaler.scale(self.scaler) is None or not self._is_certain:
            return
        unscaled = {id(p) for optimizer in (*self._divided, *self._unscaled()) for p in parameters_of(optimizer)}
        if is_torchs(leaf) and not hasattr(leaf, "grad_scale") and unscaled.isdisjoint(map(id, parameters_of(leaf))):
            self._direct.leaves.add(leaf)
        if self._direct.leaves.issuperset(self._optimizers.leaves):
            self._is_bypassed, self.is_applied = True, False

    def _is_probe(self) -> bool:
        if self.scaler is None or not self._sees_losses:
            return False
        if self._served_another and any(one is not None and one.numel() > 1 for one in running_backward()[1]):
            return False  # It goes on from the gradient of that optimizer's input.
        return Scaler.scale(self.scaler) is None or (self._has_seen_loss and not self._reached_in)

    def _scale_loss(self, scale: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scaled = scale(*args, **kwargs)
        for tensor in leaves_of(scaled):
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                self._has_seen_loss = True
                tensor.register_hook(WeakHook(self._reached))
        return scaled

    def _reached(self, _: torch.Tensor) -> None:
        self._reached_in.add(current_task())

    def _unscale(self, unscale: Callable[..., Any], optimizer: Any) -> Any:
        if not self._optimizers.leaves_of(optimizer):
            self._strangers[id(optimizer)] = optimizer
        return unscale(optimizer)

    def _remember(self) -> None:
        # After an attached optimizer's step nothing reads these gradients, so the usual loop is spared the copy.
        if Scaler.scale(self.scaler) is not None and self._stepped() <= self._renewed:
            scale = self._before_update[0] if self._before_update else Scaler.scale(self.scaler).clone()
            self._before_update = scale, self.unscaled_parameters()
        self._divided += self._unscaled()
        self._strangers.clear()
        self._renewed.clear()
        self._served_another = False
        self._reached_in.clear()

    # The step

    def note_write(self) -> None:
        self._edited |= bool(self._unscaled())
        self.mark()

    def commit_edits(self) -> None:
        """Have the scaler unscale by 1, which repeats its check for an overflow, over all ranks if it is sharded."""
        edited, self._edited = self._edited, False
        for optimizer in self._unscaled() if edited else ():
            scaler, scale = self.scaler, Scaler.scale(self.scaler)
            Scaler.states(scaler)[id(optimizer)]["stage"] = OptState.READY
            Scaler.scale.set(scaler, torch.ones_like(scale))
            try:
                scaler.unscale_(optimizer)
            finally:
                Scaler.scale.set(scaler, scale)

    def check_before_dropping(self) -> None:
        """`update` insists on a check for an overflow. The script may still call `unscale_`, so it is kept aside."""
        self.commit_edits()
        self._overflows.clear()
        if self.scaler is not None and Scaler.scale(self.scaler) is not None:
            unscaled = self.unscaled_parameters() | {id(p) for one in self._unscaled() for p in parameters_of(one)}
            for leaf in self._optimizers.leaves:
                if unscaled.isdisjoint(map(id, parameters_of(leaf))):
                    self.scaler.unscale_(leaf)
                    self._overflows[leaf] = Scaler.states(self.scaler).pop(id(leaf))["found_inf_per_device"]

    def pass_over(self, optimizer: object) -> None:
        """Leave the scaler as its `step` would have, in a step that is skipped."""
        state = Scaler.states(self.scaler)[id(optimizer)]
        state["stage"] = OptState.STEPPED
        for leaf in self._optimizers.leaves_of(optimizer):
            for device, found in self._overflows.pop(leaf, {}).items():
                state["found_inf_per_device"][device] = found + state["found_inf_per_device"].get(device, 0)

    def _unscaled(self) -> list[Any]:
        """The optimizers that the script has passed to `unscale_` or to `step`."""
        if self.scaler is None or not (states := Scaler.states(self.scaler)):
            return []
        known = [*self._optimizers, *self._strangers.values()]
        return [one for one in known if id(one) in states and states[id(one)]["stage"] is not OptState.READY]


def _is_in_use(scaler: Any) -> bool:
    return Scaler.scale(scaler) is not None


def _is_at_large(scaler: Any) -> bool:
    """Whether it is in use, and no attachment follows it."""
    return _is_in_use(scaler) and not is_wrapped(scaler, "step")
