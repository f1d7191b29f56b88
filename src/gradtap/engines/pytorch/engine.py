"""The adapter for everything that steps with a torch optimizer."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from gradtap.engines.base import Engine
from gradtap.engines.hooks import WeakHook
from gradtap.engines.pytorch import dtensor
from gradtap.engines.pytorch.fsdp1 import Fsdp1
from gradtap.engines.pytorch.fsdp2 import Fsdp2, largest_mesh
from gradtap.engines.pytorch.slots import Ddp, Part, TorchSlot, unwrapped_slot
from gradtap.engines.pytorch.step import Stepping
from gradtap.errors import BadValueError, PhaseError
from gradtap.layout.catalog import Slot, group_label
from gradtap.layout.names import derives_from, find_parameters
from gradtap.layout.pieces import Piece, Pieces, Reduction
from gradtap.step.phase import Phase

# Marks that other engines leave on a parameter of which this rank has only a share.
_FOREIGN_MARKS = ("ds_id", "_st_info", "_is_sharded", "_fsdp_flattened", "main_grad", "dist_layout")


class TorchEngine(Engine):
    name = "PyTorch"
    version = str(torch.__version__)
    takes_scaler = True
    slots: list[TorchSlot]

    def __init__(self, chunks: Sequence[nn.Module], optimizer: Any) -> None:
        super().__init__()
        self.model, self.optimizer = chunks[0], optimizer
        if optimizer is None:
            raise BadValueError("gradtap needs the optimizer to know where a step begins: attach(model, optimizer).")
        if not isinstance(optimizer, torch.optim.Optimizer) or not hasattr(optimizer, "_optimizer_step_pre_hooks"):
            raise self.unsupported(
                f"an optimizer of type {type(optimizer).__name__}",
                "Pass the one torch optimizer that the loop steps, and the model as its engine returned it.",
            )
        self.parts = [self._part(chunk) for chunk in chunks]
        self.name = " and ".join(dict.fromkeys(part.name for part in self.parts))
        self.slots = [slot for part in self.parts for slot in part.slots]
        if getattr(optimizer, "_overlap_with_ddp", False):
            raise self.unsupported("ZeroRedundancyOptimizer with overlap_with_ddp=True, which steps during backward,")
        if any(slot.parameter.is_complex() for slot in self.slots):
            raise self.unsupported("a complex parameter")
        self._follow_parameters()
        if self.slots and not self._stepped:
            raise BadValueError(
                "the optimizer holds none of the model's parameters. Build it after the model is wrapped or sharded; "
                "if an engine gave it master weights, pass what that engine returned."
            )
        self.device = self._find_device()
        self.data_groups = max((slot.data_groups for slot in self.slots), key=_span, default=())
        self.stepping = Stepping(self)
        self.stepping.count_steps()
        self._versions: dict[Slot, int] = {}
        self._remember_leftovers()
        if self.has_gradients():
            self.phase = Phase.GRADIENT if self._gradients_are_fresh() else Phase.UNPROVEN

    def gradients(self, slots: Sequence[Any]) -> list[Pieces]:
        scale = self.loss_scale()
        if len(self.optimizer.param_groups) != self._group_count:
            self._refuse_new_parameters()
            self._follow_parameters()
        for slot in slots:
            if slot not in self._stepped and slot in self.arrivals and slot not in self.withheld:
                self._require_untouched(slot)
        if not self.stepping.is_unscaled():
            return [slot.gradient(scale) for slot in slots]
        return [slot.gradient(1.0 if slot in self._stepped else scale) for slot in slots]

    def weights(self, slots: Sequence[Any]) -> list[Piece]:
        return [slot.weight() for slot in slots]

    def working_copies(self, slots: Sequence[Any]) -> list[Pieces]:
        return [slot.working_copies() for slot in slots]

    def loss_scale(self) -> float:
        return self.stepping.loss_scale()

    def has_gradients(self) -> bool:
        return any(slot.gradient(1.0) for slot in self.slots if slot.parameter.requires_grad)

    def require_gradient(self) -> None:
        self.stepping.require_known_scale()
        if reason := next(filter(None, (part.unfinished() for part in self.parts)), ""):
            raise PhaseError(f"the gradient was not reduced ({self.name}, step {self.steps}): {reason}")
        if not self.withheld and not self.stepping.beginning and self._was_cleared():
            raise PhaseError(
                f"the gradient was cleared after backward ({self.name}, step {self.steps}). Do this before zero_grad()."
            )
        if self.stepping.beginning and (reason := next(filter(None, (part.unconsumed() for part in self.parts)), "")):
            raise PhaseError(f"this step will miss some of the gradient ({self.name}, step {self.steps}): {reason}")

    def notice(self) -> None:
        """Gradients from `autograd.grad` or `torch.func` are put into `.grad` by hand, and pass no hook."""
        if self.phase is Phase.GRADIENT or self.listener.began:
            return
        for slot, leftover in self._leftovers.items():
            if (gradient := slot.parameter.grad) is not None and (leftover is None or leftover() is not gradient):
                self.note_backward()
                return

    def require_editable(self, slots: Sequence[Any]) -> None:
        for slot, version in self._versions.items() if self.stepping.beginning else ():
            if slot.parameter._version != version and (not slots or slot in slots):
                raise self.unsupported(
                    f"editing or skipping after another optimizer has stepped {slot.names[0]!r}",
                    "Attach to the optimizer that steps first.",
                )
        for slot in slots:
            if (gradient := slot.optimized.grad) is not None and gradient.is_sparse:
                mend = "Leave it out with select(...), or build the embedding with sparse=False."
                raise self.unsupported(f"editing the sparse gradient of {slot.names[0]!r}", mend)

    def open_gradients(self, slots: Sequence[Any]) -> None:
        for slot in slots:
            slot.open()

    def gradients_written(self, slots: Sequence[Slot]) -> None:
        self.stepping.edited = True

    @contextlib.contextmanager
    def standing_in(self, parameters: Mapping[Slot, nn.Parameter]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in self.parts:
                stack.enter_context(part.making_way(parameters))
            with super().standing_in(parameters):
                yield

    def drop_gradients(self) -> None:
        for slot in self.slots:
            slot.drop()
        self.optimizer.zero_grad(set_to_none=True)

    def reduction(self, slot: Any) -> Reduction:
        reduction: Reduction = slot.reduction(self.loss_scale())
        return reduction

    def autograd_shape(self, slot: Any) -> tuple[int, ...]:
        return tuple(slot.autograd_shape())

    def receivers(self, slot: Any) -> list[torch.Tensor]:
        return list(slot.receivers())

    def local_gradient(self, slot: Slot, value: Any) -> Any:
        if not dtensor.is_dtensor(value):
            return value
        if any(split.is_partial() for split in value.placements):
            raise BadValueError(f"the gradient for {slot.names[0]!r} is Partial. Redistribute it as the parameter is.")
        return dtensor.local_tensor(value)

    def watch_backward(self) -> None:
        for part in self.parts:
            part.watch(self)

    def watch_temporary(self, slot: Slot, tensor: torch.Tensor) -> None:
        """Notice if autograd hands None to what stands for the slot in one forward. The hook goes with the tensor."""
        self._watched[slot.names[0]] = slot
        tensor.register_hook(WeakHook(self._offered, slot.names[0]))

    def watch_step(self) -> None:
        self.stepping.watch()

    def use_scaler(self, scaler: Any) -> None:
        self.stepping.use_scaler(scaler)

    def note_backward(self) -> None:
        if not self.stepping.reevaluating:
            super().note_backward()

    def note_arrival(self, slot: Slot) -> None:
        super().note_arrival(slot)
        if slot not in self._stepped:
            self._versions[slot] = slot.parameter._version
        for part in self.parts:
            part.note_arrival(slot)

    def note_step(self) -> None:
        super().note_step()
        self._versions.clear()
        self._remember_leftovers()
        for part in self.parts:
            part.note_step()

    @property
    def synced(self) -> bool:  # type: ignore[override]
        return all(part.synced for part in self.parts)

    def undelivered(self) -> list[Slot]:
        # Without data parallelism, a gradient that late code put into `.grad` is stepped on as it is.
        shared = any(group.size() > 1 for group in self.data_groups)
        withheld: list[Any] = list(self.withheld)
        return [slot for slot in withheld if shared or not slot.steps_on_assigned()]

    def parameters_changed(self) -> None:
        if self.staged:
            raise self.unsupported("freezing or unfreezing parameters of a pipeline", "Detach, and attach again.")
        self._follow_parameters()

    def _remember_leftovers(self) -> None:
        grads = ((slot, slot.parameter.grad) for slot in self.slots if slot.assigned_by_hand)
        self._leftovers = {slot: None if grad is None else weakref.ref(grad) for slot, grad in grads}

    def _require_untouched(self, slot: TorchSlot) -> None:
        if self.stepping.unscaled_another() or (slot.placement.numel and not slot.gradient(1.0)):
            raise self.unsupported(
                f"reading {slot.names[0]!r} after another optimizer has unscaled or cleared it",
                "Read before that, or narrow the call to this optimizer's parameters with select(...).",
            )

    def _refuse_new_parameters(self) -> None:
        known = {id(slot.optimized) for slot in self.slots}
        new = {id(p) for group in self.optimizer.param_groups[self._group_count :] for p in group["params"]} - known
        if any(id(p) in new for p in self.model.parameters()):
            raise self.unsupported("adding parameters to the model after attaching", "Detach, and attach again.")

    def _follow_parameters(self) -> None:
        groups = self.optimizer.param_groups
        labels = {id(p): group_label(index, group) for index, group in enumerate(groups) for p in group["params"]}
        for slot in self.slots:
            slot.group = labels.get(id(slot.optimized))
        self._stepped = {slot for slot in self.slots if slot.group}
        self._group_count = len(groups)
        for part in self.parts:
            part.parameters_changed(self)

    def _part(self, chunk: nn.Module) -> Part:
        modules = list(chunk.modules())
        if any(derives_from(module, "FSDPModule") for module in modules):
            return Fsdp2(chunk, self)
        wrapped = any(derives_from(module, "FullyShardedDataParallel") for module in modules)
        if wrapped and "_is_fsdp_managed_module" not in vars(chunk):
            return Fsdp1(chunk, self)
        if any(getattr(module, "_is_fsdp_managed_module", False) for module in modules):
            raise BadValueError(
                "this module is part of a model under FSDP. Attach to the root, then use select(module)."
            )
        found = find_parameters(chunk)
        for item in found:
            if mark := next((mark for mark in _FOREIGN_MARKS if hasattr(item.parameter, mark)), None):
                raise self.unsupported(
                    f"a parameter that another engine manages ({item.names[0]!r} has .{mark})",
                    "Pass the model and the optimizer as that engine returned them.",
                )
        span = largest_mesh(found)
        if isinstance(chunk, nn.parallel.DistributedDataParallel):
            if span is not None:
                raise self.unsupported("DDP around tensor parallelism", "Use fully_shard for the data-parallel part.")
            if getattr(chunk, "mixed_precision", None) is not None:
                raise self.unsupported("DDP's mixed_precision argument", "Use torch.autocast.")
            return Ddp(chunk, found)
        part = Part([unwrapped_slot(item, span) for item in found])
        part.name = "PyTorch" if span is None else "PyTorch tensor parallelism"
        return part

    def _was_cleared(self) -> bool:
        """Empty pieces are no evidence either way. A rank that has only those leaves the judgement to the others."""
        if not any(slot.placement.numel for slot in self.arrivals):
            return False
        trainable = (slot for slot in self.slots if slot.parameter.requires_grad)
        return not any(piece.tensor.numel() for slot in trainable for piece in slot.gradient(1.0))

    def _find_device(self) -> torch.device:
        if device := next((part.device for part in self.parts if part.device), None):
            return device
        for slot in self.slots:
            if dtensor.is_dtensor(slot.parameter):  # its shard may be offloaded
                return torch.empty(0, device=slot.parameter.device_mesh.device_type).device  # type: ignore[attr-defined]
        return self.slots[0].parameter.device if self.slots else torch.device("cpu")

    def _gradients_are_fresh(self) -> bool:
        """Whether the optimizer has provably never stepped. Plain SGD keeps no state that would show it."""
        optimizer = getattr(self.optimizer, "optim", self.optimizer)
        stateless = isinstance(optimizer, torch.optim.SGD) and not all(g["momentum"] for g in optimizer.param_groups)
        known = type(optimizer).__module__.startswith("torch.optim") and not isinstance(optimizer, torch.optim.Adagrad)
        return (known and not stateless and not optimizer.state) or any(part.unconsumed() for part in self.parts)


def _span(groups: Sequence[Any]) -> int:
    return sum(group.size() for group in groups)
