"""Parameters whose gradient is in `.grad`: plain ones, DTensors, and those under DDP."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradtap.engines.backward import Backward
from gradtap.engines.hooks import Hooks
from gradtap.engines.pytorch import dtensor
from gradtap.engines.receiving import was_assigned
from gradtap.engines.refusals import Named, unsupported
from gradtap.errors import BadValueError, GradtapWarning
from gradtap.layout.axes import Axis
from gradtap.layout.catalog import Slot
from gradtap.layout.names import Found
from gradtap.layout.pieces import Piece, Pieces, Reduction
from gradtap.layout.placement import Placement


@dataclass(eq=False, repr=False)
class TorchSlot(Slot):
    """A parameter that nothing reduces. The base of the other kinds."""

    data_groups: tuple[dist.ProcessGroup, ...] = ()
    shows_assignments = True
    """Whether a change to `.grad` that no backward made can only be the user's."""

    @property
    def optimized(self) -> torch.Tensor:
        """The tensor that the optimizer holds."""
        return self.parameter

    def is_engines_view(self, gradient: torch.Tensor) -> bool:
        """Whether this is a view of the wrapper's buffer, which the wrapper may make anew without any backward."""
        return False

    def holds_gradient(self) -> bool:
        """Whether an earlier backward's gradient is still there. It is cheap, and may be asked during backward."""
        return self.optimized.grad is not None

    def gradient(self, scale: float) -> Pieces:
        gradient = self.parameter.grad
        return () if gradient is None else (Piece(_dense(gradient), self.placement, scale),)

    def open(self) -> None:
        if self.optimized.grad is None:
            self.optimized.grad = torch.zeros_like(self.optimized)

    def drop(self) -> None:
        self.optimized.grad = None

    def weight(self) -> Piece:
        return Piece(self.parameter.detach(), self.placement)

    def working_copies(self) -> Pieces:
        return ()

    def reduction(self, scale: float) -> Reduction:
        return Reduction((), scale)

    def as_plain(self, gradient: Any) -> Any:
        if not dtensor.is_dtensor(gradient):
            return gradient
        if any(split.is_partial() for split in gradient.placements):
            raise BadValueError(f"the gradient for {self.names[0]!r} is Partial. Redistribute it as the parameter is.")
        return dtensor.local_tensor(gradient)

    def steps_on_assigned(self) -> bool:
        """Whether a gradient that late code has put into `.grad` is there, where the optimizer finds it."""
        gradient = self.parameter.grad
        return was_assigned(gradient if gradient is None else dtensor.local_tensor(gradient))


@dataclass(eq=False, repr=False)
class DTensorSlot(TorchSlot):
    """A tensor-parallel parameter. Under sequence parallelism its gradient stays partial until the optimizer."""

    span: Any = None
    """The largest mesh of the model. Ranks of it that are outside the parameter's own mesh hold replicas."""
    layouts: dict[Any, dtensor.Layout] = field(default_factory=dict)

    def piece(self, tensor: Any, scale: float) -> Piece:
        if not dtensor.is_dtensor(tensor):
            raise dtensor.refusal(f"{self.names[0]!r} is a DTensor, and its gradient is a plain tensor")
        if (layout := self.layouts.get(key := tensor._spec.placements)) is None:
            layout = self.layouts[key] = self.layout(tensor)
        return layout.piece(tensor, scale)

    def layout(self, tensor: Any) -> dtensor.Layout:
        return dtensor.layout(tensor, self.span)

    def gradient(self, scale: float) -> Pieces:
        gradient = self.optimized.grad
        return () if gradient is None else (self.piece(gradient, scale),)

    def weight(self) -> Piece:
        return self.piece(self.optimized, 1.0)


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
            return (Piece(_dense(gradient), self.placement, scale),)
        return (Piece(_dense(gradient), self._unreduced, scale * size),)

    @functools.cached_property
    def _unreduced(self) -> Placement:
        return self.placement.summed(*self.placement.replicated_over)

    def reduction(self, scale: float) -> Reduction:
        return Reduction(self.data_groups, scale * self.ddp.size)


class Part:
    """The slots of one module, with what must be watched for them."""

    name = "PyTorch"
    device: torch.device | None = None
    """Where the module computes, if its parameters do not show that."""

    def __init__(self, slots: Sequence[TorchSlot]) -> None:
        self.slots = slots

    @property
    def synced(self) -> bool:
        return True

    def watch(self, backward: Backward[TorchSlot], hooks: Hooks) -> None:
        for slot in self.slots:
            backward.watch(slot, slot.parameter)

    def note_arrival(self, slot: Slot) -> None:
        """Autograd has accumulated into a slot, of this part or of another."""

    def step_ended(self) -> None:
        """A step is over."""

    def making_way(self, slots: Collection[Slot]) -> contextlib.AbstractContextManager[None]:
        """Inside, nothing of the wrapper's hides parameters that stand in for these slots, or is listed with them."""
        return contextlib.nullcontext()

    def unfinished(self) -> str:
        """Why the gradient cannot be known although backward has returned, or nothing."""
        return ""

    def unconsumed(self) -> str:
        """Why a step that began now would miss some of the gradient, or nothing."""
        return ""

    def parameters_changed(self, engine: Named) -> None:
        """Raise if the wrapper does not follow a parameter that was unfrozen."""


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
        self._synced = self._armed = self._without_sync = self._warned = False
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
            self._synced, self._without_sync = self._armed, not self._wrapper.require_backward_grad_sync

    def step_ended(self) -> None:
        if self._without_sync and not self.synced and not self._warned:
            self._warned = True  # no error, since an all-reduce by hand would look the same
            warnings.warn(
                "the last backward before this step ran under no_sync(). gradtap showed the mean over the ranks, but "
                "unless you reduced the gradients yourself, each rank stepped on its own. Leave no_sync() for it.",
                GradtapWarning,
                stacklevel=2,
            )
        self._synced = self._without_sync = False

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
            self._armed, self._since_forward = self._wrapper.require_backward_grad_sync, set()


def identity(found: Found) -> tuple[Any, Any, Any]:
    """The first three fields of a slot."""
    return tuple(found.names), found.parameter, tuple(found.sites)


def unwrapped_slot(found: Found, span: Any) -> TorchSlot:
    """The slot of a parameter that no data-parallel wrapper manages. `span` is the model's largest mesh, if any."""
    parameter = found.parameter
    if dtensor.is_dtensor(parameter):
        return DTensorSlot(*identity(found), dtensor.layout(parameter, span).placement, span=span)
    placement = Placement(tuple(parameter.shape))
    return TorchSlot(*identity(found), placement if span is None else dtensor.replicated_over(placement, None, span))


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.is_sparse:
        return gradient.to_dense()
    return gradient.detach() if gradient.requires_grad else gradient
