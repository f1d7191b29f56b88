"""The adapter for everything that steps with a torch optimizer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from gradtap.engines.base import Engine, Unreduced, where
from gradtap.engines.events import WITHOUT_GRADIENT, Event, Listener, Phase
from gradtap.engines.hooks import revive_hooks
from gradtap.engines.pytorch import dtensor
from gradtap.engines.pytorch.aliases import separate
from gradtap.engines.pytorch.clearing import Clearing
from gradtap.engines.pytorch.conversion import watch_conversions
from gradtap.engines.pytorch.ddp import REPLACED, DdpSlot, NoWrapper
from gradtap.engines.pytorch.leftovers import Leftovers
from gradtap.engines.pytorch.members import roots_of
from gradtap.engines.pytorch.optimizers import Optimizers
from gradtap.engines.pytorch.parts import take_apart
from gradtap.engines.pytorch.redundancy import narrowed_to_owners
from gradtap.engines.pytorch.scaler import Scaling
from gradtap.engines.pytorch.slots import Part, TorchSlot, grad_reader
from gradtap.engines.pytorch.stepping import Stepping
from gradtap.engines.pytorch.unattached import Unattached
from gradtap.engines.refusals import unsupported
from gradtap.engines.scope import Scope
from gradtap.errors import BadValueError, PhaseError
from gradtap.layout.axes import Axis
from gradtap.layout.catalog import group_label
from gradtap.layout.names import common_module, derives_from
from gradtap.layout.pieces import Piece, Pieces, Reduction


class TorchEngine(Engine[TorchSlot]):
    name = "PyTorch"
    version = str(torch.__version__)
    takes_scaler = True
    """Whether the user passes the `GradScaler`. A booster has its own."""
    covers_optimizers = False
    """Whether it has a slot for every parameter that the optimizers step."""
    given: Any
    """Then: the module or the modules, as they were passed."""

    def __init__(self, chunks: Sequence[nn.Module], optimizer: Any, scope: Scope | None = None) -> None:
        super().__init__()
        self.model, self.modules, self._optimizers = chunks[0], chunks, Optimizers(optimizer, self)
        self.optimizers, self.scope = self._optimizers.leaves, scope or Scope()
        parts, self.slots_by_chunk = zip(*(take_apart(chunk, self, self.scope.group) for chunk in chunks), strict=True)
        self.parts: list[Part] = [part for some in parts for part in some]
        self.name = " and ".join(dict.fromkeys(part.name for part in self.parts if part.name))
        self.slots: Sequence[TorchSlot] = [slot for some in self.slots_by_chunk for slot in some]
        if self.scope.takes_turns:
            self._keep_own_slots()
        if slot := next((slot for slot in self.slots if slot.parameter.is_complex()), None):
            mend = "Store it as torch.view_as_real gives it, and call torch.view_as_complex in forward."
            raise unsupported(self, f"a complex parameter ({slot.names[0]!r})", mend)
        self._scaling = Scaling(self._optimizers, self._reached)
        self._unattached = Unattached(self, self._scaling)
        self._follow_parameters()
        self._refuse_strangers()
        self.device = self._find_device()
        # Experts are reduced over fewer ranks than see other samples, so it is a dense parameter that tells those.
        self._densest = max(self.slots, key=_data_size, default=None)
        self.data_groups = self._densest.data_groups if self._densest else ()
        self.stepping = Stepping(self, self._optimizers, self._scaling, self._has_gradients)
        self._leftovers = Leftovers(self.slots)
        self._held: list[int] = []
        """The ids of what the optimizers held at the last look."""
        self._clearing = Clearing(self.slots, self.backward, self.optimizers)

    # Reading

    def gradients(self, slots: Sequence[TorchSlot]) -> list[Pieces]:
        scale = self.loss_scale()
        if len(self._optimizers.groups()) != self._group_count:
            self._follow_parameters()
        self._unattached.require_untouched(slots)
        unscaled, waiting = self._scaling.unscaled_parameters(), self.stepping.waiting
        if not unscaled and not waiting:
            return [slot.gradient(scale) for slot in slots]
        keys = (id(slot.optimized) for slot in slots)
        return [
            () if key in waiting else slot.gradient(1.0 if key in unscaled else scale)
            for slot, key in zip(slots, keys, strict=True)
        ]

    def exposed(self, slots: Sequence[TorchSlot]) -> Callable[[], list[Any]]:
        return grad_reader([slot for slot in slots if slot.shows_assignments])

    def weights(self, slots: Sequence[TorchSlot]) -> list[Piece]:
        return [slot.weight() for slot in slots]

    def working_copies(self, slots: Sequence[TorchSlot]) -> list[Pieces]:
        return [slot.working_copies() for slot in slots]

    def loss_scale(self) -> float:
        return self._scaling.loss_scale()

    @property
    def synced(self) -> bool:  # type: ignore[override]
        return all(part.synced for part in self.parts)

    def require_readable(self) -> None:
        self._scaling.require_known()
        for part in self.parts:
            if reason := part.unfinished():
                raise PhaseError(f"the gradient was not reduced ({where(self)}): {reason}")
            if self.listener.phase is Phase.BEFORE_STEP and (reason := part.unconsumed()):
                raise PhaseError(f"this step will miss some of the gradient ({where(self)}): {reason}")

    # Writing

    def require_editable(self, slots: Sequence[TorchSlot]) -> None:
        if self.listener.phase is Phase.BEFORE_STEP:
            self._unattached.require_unstepped(slots)
        for slot in slots:
            if (gradient := slot.optimized.grad) is not None and gradient.is_sparse:
                mend = "Leave it out with select(...), or build the embedding with sparse=False."
                raise unsupported(self, f"editing the sparse gradient of {slot.names[0]!r}", mend)

    def open_gradients(self, slots: Sequence[TorchSlot]) -> None:
        for slot in slots:
            if id(slot.optimized) in self.stepping.waiting:
                mend = "Leave it out with select(...), or attach to each network with its own optimizer."
                raise unsupported(self, f"giving {slot.names[0]!r} a gradient during another optimizer's turn", mend)
            slot.open()
        separate(slots, self.slots)

    def gradients_written(self, slots: Sequence[TorchSlot]) -> None:
        self._scaling.note_write()
        self._clearing.mark()

    def torch_optimizers(self) -> Sequence[Any]:
        return [getattr(leaf, "optim", leaf) for leaf in self.optimizers]  # ZeroRedundancyOptimizer has one inside.

    def stepped_weights(self, slots: Sequence[TorchSlot]) -> list[Piece]:
        return narrowed_to_owners(self.optimizers, slots, self.weights(slots))

    # From autograd to the step

    def contribution(self, slot: TorchSlot, gradient: torch.Tensor) -> Piece:
        return slot.contribution(gradient)

    def averaging(self, slot: TorchSlot) -> float:
        return slot.averaging()

    @property
    def data_axes(self) -> Sequence[Axis]:
        axes = [axis for axis in self._densest.sample_axes() if axis.size > 1] if self._densest else []
        return sorted(axes, key=lambda axis: axis.ranks[0] - axis.ranks[1])

    def lossy_reduction(self) -> str:
        return next(filter(None, (part.lossy_reduction() for part in self.parts)), "")

    def reduced_in(self) -> list[torch.dtype]:
        return [dtype for part in self.parts for dtype in part.reduced_in()]

    def stepped_around_scaler(self) -> list[TorchSlot]:
        stepped = self._scaling.stepped_around()
        return [slot for slot in self.slots if id(slot.optimized) in stepped] if stepped else []

    # Late gradients

    def reduction(self, slot: TorchSlot) -> Reduction:
        return slot.reduction(self.loss_scale())

    def undelivered(self) -> list[TorchSlot]:
        # Without data parallelism, a gradient that late code put into `.grad` is stepped on as it is.
        shared = any(group.size() > 1 for group in self.data_groups)
        return [slot for slot in self.backward.withheld if shared or not slot.steps_on_assigned()]

    # Following the training loop

    def install(self, listener: Listener) -> None:
        super().install(listener)
        self.structure.making_way = [part.making_way for part in self.parts]
        backward = self.backward
        backward.on_first_offer, backward.on_begin = self._backward_nears, self._backward_begins
        backward.on_end = self._backward_ended
        backward.on_arrivals = self._arrived if any(part.notes_arrivals for part in self.parts) else None
        for part in self.parts:
            part.watch(backward, self.hooks)
        self.stepping.install()
        self._clearing.install(self.hooks, self.roots(), lambda: self.synced and self._has_gradient_to_lose())
        for module in self.roots():
            watch_conversions(module, self, self.hooks)
        if self.covers_optimizers:
            self.structure.outside = self._added_outside
        if not self.optimizers:  # With optimizers, their hooks keep the attachment alive.
            self.hooks.keep_alive(self.model, self)
        if self._has_gradients():
            listener.report(Event.GRADIENT_FOUND if self._gradients_are_fresh() else Event.LEFTOVER_FOUND)

    def follow_scaler(self, scaler: Any) -> None:
        """Call this after `install`, as often as needed. A scaler that is disabled says that there is none."""
        if self._scaling.follow(scaler, self.hooks, sees_losses=not self.pipelined):
            self.hooks.wrap(scaler, "step", self.stepping.scaler_step)

    @property
    def steps_at_loss_scale(self) -> int:
        return self._scaling.steps_at_scale

    def follow_scaler_of(self, other: TorchEngine) -> None:
        if (scaler := other._scaling.scaler) is not None:
            self.follow_scaler(scaler)

    def poll(self) -> None:
        super().poll()
        if self.listener.phase in WITHOUT_GRADIENT:
            if self._leftovers.were_replaced():
                self._scaling.note_backward(first=True)
                self.listener.report(Event.GRADIENT_FOUND)
        elif self._has_gradient_to_lose() and self._was_cleared():
            self._report_cleared()

    def commit_edits(self) -> None:
        self._scaling.commit_edits()

    def drop_gradients(self) -> None:
        self._scaling.check_before_dropping()
        self.stepping.hide_gradients({id(slot.optimized) for slot in self.slots if slot.owns_gradient})
        for slot in self.slots:
            slot.drop()

    def unreduced(self) -> Unreduced[TorchSlot] | None:
        if not (parts := [part for part in self.parts if part.unreduced_cause()]):
            return None
        averages = any(derives_from(one, "PostLocalSGDOptimizer") for one in self._optimizers)
        return Unreduced(
            [slot for part in parts for slot in part.slots if slot.parameter.requires_grad],
            parts[0].unreduced_cause(),
            is_final=all(part.passed_hook for part in parts),
            optimizer_may_reduce=self._optimizers.may_reduce(),
            method=parts[0].method or "post-local SGD" * averages,
        )

    def replaced(self, slots: Sequence[TorchSlot]) -> Unreduced[TorchSlot] | None:
        if not any(part.has_replaced(slots) for part in self.parts):
            return None
        own = [slot for slot in slots if isinstance(slot, DdpSlot) and slot.ddp.synced]
        return Unreduced(own, REPLACED, is_final=True, optimizer_may_reduce=self._optimizers.may_reduce())

    def unwrapped(self) -> Sequence[TorchSlot]:
        """The trainable slots that are taken for replicas although no wrapper says so."""
        slots = (slot for part in self.parts if isinstance(part, NoWrapper) for slot in part.slots)
        return [slot for slot in slots if slot.parameter.requires_grad]

    def step_ended(self) -> None:
        self._unattached.forget()
        self._leftovers.remember()
        self.stepping.step_ended()
        for part in self.parts:
            part.step_ended()

    def parameters_changed(self) -> None:
        self._follow_parameters()

    def _backward_nears(self) -> None:
        """This is the last moment at which it shows that the script has thrown the earlier micro-batches away."""
        if self._has_gradient_to_lose() and self._clearing.starts_afresh(is_suspected=self._scaling.changes_course):
            self._report_cleared()

    def _has_gradient_to_lose(self) -> bool:
        return self.listener.phase in (Phase.GRADIENT, Phase.INTERRUPTED) and not self.backward.withheld

    def _was_cleared(self) -> bool:
        return self._clearing.is_gone()

    def missed_backward(self) -> None:
        """Take the gradients that are there for those of a backward that ended just before attaching."""
        self.backward.arrivals.update(slot for slot in reversed(self.slots) if slot.holds_gradient())
        self._clearing.mark()

    def _backward_ended(self) -> None:
        self._scaling.mark()
        self._clearing.mark()
        for part in self.parts:
            part.backward_ended()

    def _backward_begins(self) -> None:
        if self.listener.phase not in (Phase.BACKWARD, Phase.CLOSING):
            self._scaling.note_backward(first=self.listener.phase in WITHOUT_GRADIENT)
            self.stepping.close_open_step()

    def _arrived(self, slots: Sequence[TorchSlot]) -> None:
        for part in self.parts:
            part.note_arrivals(slots)

    def converted(self) -> None:
        self._leftovers.remember()
        self.device = self._find_device()
        self.backward.add_second_hooks()  # Beside a hook of the user's, the first hook is not revived.
        for slot in self.slots:
            revive_hooks(slot.parameter)

    def _report_cleared(self) -> None:
        self._unattached.forget()
        self._leftovers.remember()
        self.listener.report(Event.CLEARED)

    # Taking stock

    def roots(self) -> list[nn.Module]:
        """The modules as the script holds them."""
        return [root for module in self.modules for root in roots_of(module)]

    def stepped(self, slot: TorchSlot) -> torch.Tensor:
        """What an optimizer holds for the slot."""
        return slot.optimized

    def outside(self) -> dict[str, torch.Tensor]:
        """The trainable parameters that the optimizers step and that have no slot, by their places there."""
        own = {id(self.stepped(slot)) for slot in self.slots}
        return {place: p for place, p in self._optimizers.places() if id(p) not in own and p.requires_grad}

    def _added_outside(self) -> str:
        held = list(map(id, itertools.chain.from_iterable(group["params"] for _, group in self._optimizers.groups())))
        if held != self._held:
            if outside := self.outside():
                return f"giving the optimizer a parameter from outside the model ({next(iter(outside))})"
            self._held = held
            self._follow_parameters()
        return ""

    def _keep_own_slots(self) -> None:
        """What the optimizers step, and the rest of the module that this is in, unless that is the whole model."""
        stepped = {id(parameter) for _, parameter in self._optimizers.places()}
        own = {slot for slot in self.slots if id(slot.optimized) in stepped}
        if module := common_module([slot.names[0] for slot in own]):
            beside = {slot for slot in self.slots if slot.names[0].startswith(f"{module}.")}
            own |= {slot for slot in beside if id(slot.optimized) not in self.scope.takes_turns}
        self.slots = [slot for slot in self.slots if slot in own]
        for part in self.parts:
            part.slots = [slot for slot in part.slots if slot in own]
        self.parts = [part for part in self.parts if part.slots]

    def _reached(self) -> set[int]:
        return {id(self.stepped(slot)) for slot in self.backward.arrivals}

    def _has_gradients(self) -> bool:
        return any(slot.gradient(1.0) for slot in self.slots if slot.parameter.requires_grad)

    def _refuse_strangers(self) -> None:
        if self.slots and self.optimizers and not self._stepped:
            raise BadValueError(
                "the optimizer holds none of the model's parameters. Build it after the model is wrapped or sharded; "
                "if an engine gave it master weights, pass what that engine returned."
            )

    def _follow_parameters(self) -> None:
        groups = self._optimizers.groups()
        found = {id(p): group_label(at, group) for at, (_, group) in enumerate(groups) for p in group["params"]}
        for slot in self.slots:
            slot.group = found.get(id(self.stepped(slot)))
        self._stepped = {slot for slot in self.slots if slot.group}
        self._group_count = len(groups)
        self.backward.on_arrival(self._unattached.arrived, set(self.slots) - self._stepped if self.optimizers else ())
        for part in self.parts:
            part.parameters_changed(self)

    def _find_device(self) -> torch.device:
        if device := next((part.device for part in self.parts if part.device), None):
            return device
        for slot in self.slots:
            # Its shard may be offloaded, so the mesh tells where the model computes.
            if dtensor.is_dtensor(slot.parameter):
                return torch.empty(0, device=slot.parameter.device_mesh.device_type).device  # type: ignore[attr-defined]
        devices = [slot.parameter.device for slot in self.slots] or [torch.device("cpu")]
        return min(devices, key=lambda device: device.type in ("cpu", "meta"))  # An embedding may stay on the host.

    def _gradients_are_fresh(self) -> bool:
        """Whether no step can have consumed them. Without an optimizer, they last until they are cleared."""
        return all(map(_has_never_stepped, self.optimizers)) or any(part.unconsumed() for part in self.parts)


def _has_never_stepped(optimizer: Any) -> bool:
    """Whether that can be proven. Plain SGD keeps no state that would show it, and Adagrad is born with state."""
    optimizer = getattr(optimizer, "optim", optimizer)
    stateless = isinstance(optimizer, torch.optim.SGD) and not all(g["momentum"] for g in optimizer.param_groups)
    known = type(optimizer).__module__.startswith("torch.optim") and not isinstance(optimizer, torch.optim.Adagrad)
    return known and not stateless and not optimizer.state


def _data_size(slot: TorchSlot) -> tuple[int, bool]:
    return math.prod(group.size() for group in slot.data_groups), bool(slot.data_groups)
