"""`DistributedDataParallel`: every rank holds whole gradients, which backward has averaged or has not."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradtap.engines.backward import Backward
from gradtap.engines.hooks import Hooks
from gradtap.engines.pytorch.slots import Part, TorchSlot, dense, identity
from gradtap.engines.refusals import Named, unsupported
from gradtap.layout.axes import Axis
from gradtap.layout.catalog import Slot
from gradtap.layout.names import Found
from gradtap.layout.pieces import Piece, Pieces
from gradtap.layout.placement import Placement

# Those of torch's communication hooks that leave the same values on all ranks of their group.
_EXACT = {"allreduce_hook", "fp16_compress_hook", "bf16_compress_hook"}
_AVERAGING = _EXACT | {"powerSGD_hook", "batched_powerSGD_hook"}

_NO_SYNC = "the last backward ran under no_sync(). Run that forward and backward outside it."
_SECOND_BACKWARD = "DDP reduces only the first backward after a forward. Add the losses, and run backward once."
_BYPASSED = "the forward went around DDP, as model.module(x) does, so nothing was reduced. Call model(x)."


@dataclass(eq=False, repr=False)
class DdpSlot(TorchSlot):
    """Under DDP, `.grad` is the mean after a synchronised backward, and this rank's own sum after any other."""

    ddp: Ddp = field(kw_only=True)

    def is_engines_view(self, gradient: torch.Tensor) -> bool:
        return self.ddp.uses_views and gradient._is_view()

    def gradient(self, scale: float) -> Pieces:
        gradient, size = self.parameter.grad, self.ddp.size
        if gradient is None:
            return ()
        if self.ddp.synced:
            return (Piece(dense(gradient), self.placement, scale),)
        values = dense(gradient)
        presumed = Piece(values, self.placement, scale) if self.ddp.passed_hook else None
        return (Piece(values, self._unreduced, scale * size, presumed),)

    @functools.cached_property
    def _unreduced(self) -> Placement:
        return self.placement.summed(*self.placement.replicated_over)


class Ddp(Part):
    name = "DDP"

    def __init__(self, wrapper: nn.parallel.DistributedDataParallel, found: Sequence[Found]) -> None:
        self._wrapper, group = wrapper, wrapper.process_group
        self.size, self.uses_views = group.size(), wrapper.gradient_as_bucket_view
        slots = []
        for item in found:
            placement = Placement(tuple(item.parameter.shape)).replicated(Axis.of("data", group))
            slots.append(DdpSlot(*identity(item), placement, data_groups=(group,), ddp=self))
        super().__init__(slots)
        self._mine = set(slots)
        ignored = wrapper.parameters_to_ignore
        self._reduced = {slot for slot in slots if slot.parameter.requires_grad and ignored.isdisjoint(slot.names)}
        if self.size > 1 and len(self._reduced) != wrapper._get_ddp_logging_data()["num_parameter_tensors"]:
            # Some were frozen or unfrozen since wrapping. Only the buckets tell which, at the price of a copy.
            known = {id(p) for bucket in wrapper.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()}
            self._reduced = {slot for slot in slots if id(slot.parameter) in known}
        # Unsynchronised is the safe guess: the mean of values that are equal already is the same value.
        self._synced = self._armed = self.passed_hook = False
        self._cause, self._idle_cause = "", _BYPASSED
        """Why the last backward was not reduced, and why one would not be while DDP is not armed."""
        self._hook = ""
        self._since_forward: set[Slot] = set()

    @property
    def synced(self) -> bool:
        return self._synced or self.size == 1

    def watch(self, backward: Backward[TorchSlot], hooks: Hooks) -> None:
        super().watch(backward, hooks)
        # Unlike a forward hook, this is left out of a pickle, and also runs when the script calls `forward` itself.
        hooks.before(self._wrapper, "_pre_forward", torch.compiler.disable(self._forward))

    def note_arrival(self, slot: Slot) -> None:
        # A forward outside no_sync arms DDP for one backward. A second one through the same graph is not reduced.
        if slot in self._mine:
            if slot in self._since_forward:
                self._armed = False
            self._since_forward.add(slot)
            self._synced, self.passed_hook = self._armed and not self._hook, self._armed
            self._cause = self._hook if self._armed else self._idle_cause

    def unreduced_cause(self) -> str:
        return self._cause if self.size > 1 else ""

    def lossy_reduction(self) -> str:
        return next(filter(None, (lossy_hook(hook) for hook, _ in self._wrapper._comm_hooks)), "")

    def step_ended(self) -> None:
        self._synced, self._cause, self._idle_cause = False, "", _BYPASSED

    def parameters_changed(self, engine: Named) -> None:
        for slot in self.slots:
            if slot.parameter.requires_grad and slot not in self._reduced and self.size > 1:
                raise unsupported(
                    engine,
                    f"training {slot.names[0]!r}, which DDP ignores or found frozen and so never reduces,",
                    "Freeze it, or wrap the model in DDP again.",
                )

    def unfinished(self) -> str:
        try:
            self._wrapper._check_reducer_finalized()
        except RuntimeError:
            return "DDP is still waiting for parameters that backward did not reach. Set find_unused_parameters=True."
        return ""

    def _forward(self) -> None:
        if torch.is_grad_enabled():
            wrapper = self._wrapper
            self._armed, self._since_forward = wrapper.require_backward_grad_sync, set()
            self._idle_cause = _SECOND_BACKWARD if self._armed else _NO_SYNC
            for hook, state in wrapper._comm_hooks:
                self._hook = doubtful_hook(hook, state, wrapper.process_group)


def lossy_hook(hook: Any) -> str:
    """What to say of a communication hook that may do more than average and round."""
    name = getattr(hook, "__name__", type(hook).__name__)
    exact = hook is None or (name in _EXACT and hook.__module__.startswith("torch."))
    return "" if exact else f"the communication hook {name}"


def doubtful_hook(hook: Any, state: Any, group: dist.ProcessGroup) -> str:
    """What to say of a communication hook that may leave the ranks with different values. Nothing, if it cannot."""
    name, over = getattr(hook, "__name__", type(hook).__name__), getattr(state, "process_group", state)
    if name in _AVERAGING and hook.__module__.startswith("torch.") and (over or dist.group.WORLD) is group:
        return ""
    return f"the communication hook {name} does not average over all of them. If that is intended, nothing is wrong."
