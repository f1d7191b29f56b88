"""Parameters whose gradient is in `.grad`: plain ones and DTensors."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradtap.engines.backward import Backward
from gradtap.engines.hooks import Hooks
from gradtap.engines.pytorch import dtensor, meshes
from gradtap.engines.receiving import was_assigned
from gradtap.engines.refusals import Named
from gradtap.errors import BadValueError, UnsupportedError
from gradtap.internals import DTensor
from gradtap.layout.axes import Axis
from gradtap.layout.catalog import Slot
from gradtap.layout.names import Found
from gradtap.layout.pieces import Piece, Pieces, Reduction
from gradtap.layout.placement import Placement


@dataclass(eq=False, repr=False)
class TorchSlot(Slot):
    """A parameter that nothing reduces. The base of the other kinds."""

    data_groups: tuple[dist.ProcessGroup, ...] = ()
    data_dims: Collection[str] = field(default=(), init=False)
    """Where autograd's gradient is a DTensor on a mesh with the data-parallel dimensions: their names."""
    is_steady = True
    owns_gradient = True
    """False where the wrapper puts a new tensor into `.grad` for each step."""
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
        return () if gradient is None else (Piece(dense(gradient), self.placement, scale),)

    def open(self) -> None:
        if self.optimized.grad is None:
            self.optimized.grad = torch.zeros_like(self.optimized, dtype=getattr(self.optimized, "grad_dtype", None))

    def drop(self) -> None:
        self.optimized.grad = None

    def weight(self) -> Piece:
        return Piece(self.parameter.detach(), self.placement)

    def working_copies(self) -> Pieces:
        return ()

    def contribution(self, gradient: torch.Tensor) -> Piece:
        return Piece(dense(gradient), self._as_computed)

    @functools.cached_property
    def _as_computed(self) -> Placement:
        return Placement(self.placement.shape) if self.data_groups else self.placement

    def sample_axes(self) -> Sequence[Axis]:
        """Those of the ranks that reduce it together along which the samples differ."""
        return [Axis.of("data", group) for group in self.data_groups]

    def averaging(self) -> float:
        return math.prod(group.size() for group in self.data_groups)

    def reduction(self, scale: float) -> Reduction:
        return Reduction(self.data_groups, scale * self.averaging())

    def as_plain(self, gradient: Any) -> Any:
        if not dtensor.is_dtensor(gradient):
            return gradient
        splits = zip(gradient.placements, meshes.axes_of(gradient.device_mesh), strict=True)
        if any(split.is_partial() and axis.name not in self.data_dims for split, axis in splits):
            raise BadValueError(f"the gradient for {self.names[0]!r} is Partial. Redistribute it as the parameter is.")
        return dtensor.local_tensor(gradient)

    def steps_on_assigned(self) -> bool:
        """Whether a gradient that late code has put into `.grad` is there, where the optimizer finds it."""
        gradient = self.parameter.grad
        return was_assigned(gradient if gradient is None else dtensor.local_tensor(gradient))


@dataclass(eq=False, repr=False)
class DTensorSlot(TorchSlot):
    """A tensor-parallel parameter. Under sequence parallelism its gradient stays partial until the optimizer."""

    spans: Sequence[Any] = ()
    """The largest meshes of the model. Their ranks that are outside the parameter's own mesh hold replicas."""
    layouts: dict[Any, dtensor.Layout] = field(default_factory=dict)

    def piece(self, tensor: Any, scale: float) -> Piece:
        if not dtensor.is_dtensor(tensor):
            mend = "Wrap what you assign to .grad with DTensor.from_local."
            raise dtensor.refusal(f"a plain tensor as the gradient of the DTensor {self.names[0]!r}", mend)
        if (layout := self.layouts.get(key := DTensor.spec(tensor).placements)) is None:
            layout = self.layouts[key] = self.layout(tensor)
        return layout.piece(tensor, scale)

    def layout(self, tensor: Any) -> dtensor.Layout:
        return dtensor.layout(tensor, self.spans)

    def gradient(self, scale: float) -> Pieces:
        gradient = self.optimized.grad
        return () if gradient is None else (self.piece(gradient, scale),)

    def weight(self) -> Piece:
        return self.piece(self.optimized, 1.0)

    def contribution(self, gradient: torch.Tensor) -> Piece:
        if dtensor.is_dtensor(gradient):
            return self.piece(gradient, 1.0)
        return Piece(gradient, self.placement)  # It was delivered, as this rank's slice.


class Part:
    """The slots that one wrapper manages, with what must be watched for them."""

    name = "PyTorch"
    device: torch.device | None = None
    """Where the module computes, if its parameters do not show that."""
    data_axes: Sequence[Axis] = ()
    """The ranks over which the wrapper reduces. Where that differs by parameter, the most."""

    passed_hook = False
    """Whether the last backward went through the wrapper's reduction, be that a communication hook."""
    method = ""
    """See `Unreduced`."""

    def __init__(self) -> None:
        self.slots: list[TorchSlot] = []

    # Taking the model apart

    def behind(self, module: nn.Module, shown: Mapping[str, Any]) -> Mapping[str, Any]:
        """A module's real parameters, where the wrapper makes it show others."""
        return shown

    def manages(self, parameter: torch.Tensor) -> bool:
        return False

    def slot_for(self, found: Found, spans: Sequence[Any]) -> TorchSlot:
        """For a parameter that it manages. `spans` are the model's largest meshes."""
        raise NotImplementedError

    def left_out(self, engine: Named, slot: Slot) -> UnsupportedError:
        """The refusal of a trainable parameter that the wrapper does not reduce."""
        raise NotImplementedError

    # Following it

    @property
    def synced(self) -> bool:
        return True

    def watch(self, backward: Backward[TorchSlot], hooks: Hooks) -> None:
        for slot in self.slots:
            backward.watch(slot, slot.parameter)

    def note_arrivals(self, slots: Sequence[Slot]) -> None:
        """Autograd has accumulated into these slots, of this part or of another. See `Backward.on_arrivals`."""

    @property
    def notes_arrivals(self) -> bool:
        return type(self).note_arrivals is not Part.note_arrivals

    def backward_ended(self) -> None:
        """The wrapper has finished its part of it, too."""

    def has_replaced(self, slots: Sequence[TorchSlot]) -> bool:
        """Whether the script has put another tensor into the `.grad` of one of these, since that was reduced."""
        return False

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

    def unreduced_cause(self) -> str:
        """Why a step that began now may consume each rank's own gradient, or nothing."""
        return ""

    def reduced_in(self) -> list[torch.dtype]:
        return []

    def lossy_reduction(self) -> str:
        """What makes the gradient differ from the mean of the ranks' own, or nothing."""
        return ""

    def parameters_changed(self, engine: Named) -> None:
        """Raise if the wrapper does not follow a parameter that was unfrozen."""


def identity(found: Found) -> tuple[Any, Any, Any]:
    """The first three fields of a slot."""
    return tuple(found.names), found.parameter, tuple(found.sites)


def grad_reader(slots: Sequence[TorchSlot]) -> Callable[[], list[Any]]:
    """What fetches each `.grad` that the optimizer will find. It runs at every step, so it looks up little."""
    if all(slot.is_steady for slot in slots):
        tensors = [slot.optimized for slot in slots]
        return lambda: [tensor.grad for tensor in tensors]
    return lambda: [slot.optimized.grad for slot in slots]


def dense(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.is_sparse:
        return gradient.to_dense()
    return gradient.detach() if gradient.requires_grad else gradient
