"""What all of DeepSpeed's modes share: the names, the loss scale, and the course of a step."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from gradtap.engines.base import Engine
from gradtap.engines.deepspeed.parallel import find_shares
from gradtap.engines.deepspeed.share import Share
from gradtap.errors import BadValueError, PhaseError
from gradtap.layout.catalog import Slot, group_label
from gradtap.layout.pieces import Piece, Reduction
from gradtap.layout.placement import Placement
from gradtap.step.phase import Phase


@dataclass(eq=False, repr=False)
class DeepSpeedSlot(Slot):
    share: Share = field(kw_only=True)
    at: tuple[int, int] | None = field(kw_only=True)
    """Which of the optimizer's lists it is in, and where; None if the optimizer does not have it."""

    @property
    def data_group(self) -> dist.ProcessGroup:
        return self.share.data_group

    def everywhere(self) -> Placement:
        """The placement of something that all data-parallel ranks hold whole."""
        return self.share.placement.replicated(self.share.data_axis)


class DeepSpeed(Engine):
    """The engine reduces in `allreduce_gradients`, and clips and steps in `_take_model_step`."""

    name = ""
    slots: list[DeepSpeedSlot]
    optimizer_class: str | None = None
    """Subclasses of it, such as ZenFlow's and MiCS's, keep their gradients elsewhere."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self.model = self.ds = engine
        self.optimizer = engine.optimizer
        self.name = self.name or f"DeepSpeed ZeRO-{int(engine.zero_optimization_stage())}"
        self.version = str(sys.modules["deepspeed"].__version__)
        self.device = torch.device(engine.device)
        self.require_attributes(engine, "_take_model_step", "allreduce_gradients", "global_steps")
        self.refuse_unknown_settings()
        shares = find_shares(self, engine)
        self.staged = any(share.order for share in shares)
        self.data_groups = (engine.data_parallel_group,)
        lists = self.optimized_parameters()
        places = {id(parameter): (i, j) for i, some in enumerate(lists) for j, parameter in enumerate(some)}
        self.slots = []
        for share in shares:
            at = places.get(id(share.parameter))
            slot = DeepSpeedSlot(share.names, share.parameter, share.sites, share.placement, share=share, at=at)
            slot.order, slot.placement = share.order, self.place(slot)
            if at is not None:
                index = self.group_index(at[0])
                slot.group = group_label(index, self.optimizer.param_groups[index])
            self.slots.append(slot)
        self.synced = False
        """Whether the engine has reduced at an accumulation boundary since the last backward."""
        self._in_step = self._took_step = False
        self._leftovers: set[DeepSpeedSlot] = set()
        self._trainable = [slot for slot in self.slots if slot.parameter.requires_grad]
        self.phase = self.proven_phase()

    # What each mode answers

    @abstractmethod
    def optimized_parameters(self) -> Sequence[Sequence[torch.Tensor]]:
        """The model's parameters in the optimizer's own lists."""

    @abstractmethod
    def place(self, slot: DeepSpeedSlot) -> Placement:
        """Where this rank's piece of the reduced gradient lies."""

    @abstractmethod
    def proven_phase(self) -> Phase:
        """What the buffers show, for an attachment that has seen nothing yet."""

    @abstractmethod
    def drop_gradients(self) -> None:
        """Clean up as the optimizer does after an overflow, without touching the loss scale."""

    def stale_buffers(self, slot: DeepSpeedSlot) -> Sequence[torch.Tensor]:
        """Where old releases leave a gradient after the step, and would step on it again if no backward replaced it."""
        return ()

    def group_index(self, list_index: int) -> int:
        return list_index

    def refuse_unknown_settings(self) -> None:
        engine, kind = self.ds, type(self.optimizer).__name__
        inner = type(engine.basic_optimizer).__name__
        if self.optimizer_class not in (None, kind):
            raise self.unsupported(f"the optimizer {kind}")
        if self.optimizer_class and "muon" in inner.lower():
            raise self.unsupported("Muon under ZeRO, which overwrites the gradient with its update,")
        if inner.startswith(("Onebit", "ZeroOne")):
            raise self.unsupported(f"{inner}, which never forms the reduced gradient,")
        if getattr(engine, "sequence_parallel_size", 1) > 1:
            raise self.unsupported("Ulysses sequence parallelism")
        for setting, query in (("amp", "amp_enabled"), ("DeepCompile", "is_deepcompile_enabled")):
            if hasattr(type(engine), query) and getattr(engine, query)():
                raise self.unsupported(setting)

    # Reading and writing

    def loss_scale(self) -> float:
        optimizer = self.optimizer
        # Outside ZeRO the optimizer has had its scale under two other names.
        holder = getattr(optimizer, "loss_scale_config", optimizer)
        scale = float(getattr(optimizer, "loss_scale", None) or getattr(holder, "cur_scale", 1.0))
        scaler = getattr(optimizer, "torch_autocast_gradscaler", None) or vars(self.ds).get(
            "torch_autocast_z0_gradscaler"
        )
        return scale * float(scaler.get_scale()) if scaler else scale

    def offset_in(self, flat: torch.Tensor, slot: DeepSpeedSlot) -> int:
        """Where a parameter begins in the flat buffer that the optimizer made it a view of."""
        parameter = slot.parameter
        if parameter.numel() and parameter.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr():
            raise self.unsupported(
                f"{slot.names[0]!r}, which no longer lies in the optimizer's flat buffer,",
                "Do not convert or replace a parameter's data after deepspeed.initialize.",
            )
        return int(parameter.storage_offset() - flat.storage_offset())

    def local_piece(self, slot: DeepSpeedSlot, tensor: torch.Tensor, scale: float) -> Piece:
        """A whole gradient that the data-parallel ranks have not averaged yet."""
        placement = slot.share.unreduced
        return Piece(tensor.view(placement.region), placement, scale * self.divisor())

    def divisor(self) -> int:
        """What the sum over the ranks is divided by: for an expert too, the size of the whole data-parallel group."""
        return int(self.data_groups[0].size()) if getattr(self.ds, "gradient_average", True) else 1

    def reduction(self, slot: Any) -> Reduction:
        share = slot.share
        if share.stages.size > 1 and self.synced:
            raise self.unsupported(
                f"delivering to {slot.names[0]!r} after its stages have summed their gradients",
                "Deliver it from inside the schedule, before ReduceTiedGrads.",
            )
        if getattr(slot.parameter, "_ds_grad_allreduce_registered", False):
            raise self.unsupported(f"delivering to {slot.names[0]!r}, which AutoTP sums in a hook of its own,")
        # A delivery is spread over all addends of a piece, but only this stage's ranks are adding it.
        return Reduction((share.data_group,), self.loss_scale() * self.divisor() / share.stages.size)

    def delivery_signature(self, slots: Sequence[Any]) -> object:
        return [slot.share.local_name for slot in slots]

    def require_gradient(self) -> None:
        if vars(self.ds).get("_inside_coalesce_grad_reduction"):
            raise PhaseError(f"inside coalesce_grad_reduction(), {self.name} has no gradient yet. Do this after it.")

    def require_boundary(self, marker: str) -> None:
        """Releases whose optimizer lacks `marker` keep no record of what their buffers hold between micro-batches."""
        if not self.synced and not hasattr(self.optimizer, marker):
            raise self.unsupported(
                "using the gradient between micro-batches", "Do it after the last backward, or upgrade to 0.20.3."
            )

    def require_editable(self, slots: Sequence[Any]) -> None:
        for slot in slots:
            if slot.at is None and self.optimizer_class:
                raise BadValueError(
                    f"{slot.names[0]!r} is not in the optimizer, so {self.name} keeps no gradient for it. Freeze it, "
                    "or leave it out with select(...)."
                )

    def gradients_written(self, slots: Sequence[Any]) -> None:
        self._leftovers.update(slots)

    def parameters_changed(self) -> None:
        """A parameter that is frozen later merely gets no more gradients."""
        if self.staged or any(slot.parameter.requires_grad for slot in set(self.slots).difference(self._trainable)):
            super().parameters_changed()

    @property
    def steps(self) -> int:
        return int(self.ds.global_steps)

    @steps.setter
    def steps(self, count: int) -> None:
        """The engine's own count stands."""

    # The course of a step

    def watch_backward(self) -> None:
        super().watch_backward()
        # `loss.backward()` reaches the engine only through its prologue, in releases that allow it.
        for name in ("backward", "_backward_prologue"):
            if hasattr(type(self.ds), name):
                self.hooks.before(self.ds, name, self._backward_begins)
        self.hooks.after(self.ds, "load_checkpoint", self._loaded)
        self.watch_reduction()

    def watch_reduction(self) -> None:
        self.hooks.after(self.ds, "allreduce_gradients", self._reduced)

    def watch_step(self) -> None:
        self.hooks.wrap(self.ds, "_take_model_step", self._take_step)
        self.hooks.wrap(self.ds, "train_batch" if self.ds.pipeline_parallelism else "step", self._step)

    def note_step(self) -> None:
        super().note_step()
        self.synced = False
        while self._leftovers:  # an edit of an unused parameter must count in one step alone
            for buffer in self.stale_buffers(self._leftovers.pop()):
                buffer.zero_()

    def _offered(self, name: str, gradient: torch.Tensor | None) -> None:
        # A layer may add to `.grad` itself and then return None. The engine reduces that like any other gradient.
        super()._offered(name, self._watched[name].parameter.grad if gradient is None else gradient)

    def _backward_begins(self) -> None:
        self.synced = False
        self.note_backward()

    def _reduced(self) -> None:
        self.synced = bool(self.ds.is_gradient_accumulation_boundary())

    def _loaded(self) -> None:
        if self.phase is not Phase.GRADIENT:
            self.phase = Phase.IDLE
            self.listener.backward_began()  # what was kept belongs to another history

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`after_step` hooks wait until the engine has finished its bookkeeping, in case one of them raises."""
        self._in_step = True
        try:
            result = step(*args, **kwargs)
        finally:
            self._in_step = False
        if self._took_step:
            self._took_step = False
            self.listener.end_step()
        return result

    def _take_step(self, take_step: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.synced = True
        if self.phase is Phase.UNPROVEN:
            self.note_backward()
        if self.listener.begin_step():
            take_step(*args, **kwargs)
        else:
            self._skip_step()
        self._took_step = self._in_step
        if not self._in_step:  # a schedule of the user's own
            self.listener.end_step()

    def _skip_step(self) -> None:
        """The engine's bookkeeping for an overflow, after which its LR scheduler does not advance either."""
        engine = self.ds
        self.drop_gradients()
        engine.zero_grad()
        engine._step_applied, engine.losses = False, None
        engine.skipped_steps += 1
        engine.global_steps += 1
        micro_batches = accumulation = engine.gradient_accumulation_steps()
        if vars(engine).get("_unmanaged_backward_count"):
            micro_batches, engine._unmanaged_backward_count = engine._unmanaged_backward_count, 0
        engine.global_samples += engine.train_batch_size() // accumulation * micro_batches
