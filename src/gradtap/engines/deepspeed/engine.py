"""What all of DeepSpeed's modes share: the names, the loss scale, and the course of a step."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from gradtap.engines.base import Clipping, Engine
from gradtap.engines.deepspeed.parallel import find_shares
from gradtap.engines.deepspeed.settings import review
from gradtap.engines.deepspeed.share import Share
from gradtap.engines.deepspeed.ulysses import sample_axis, sequence_axis
from gradtap.engines.events import Event, Listener, Phase
from gradtap.engines.hooks import WeakHook
from gradtap.engines.refusals import not_in_optimizer, require_attributes, unsupported
from gradtap.errors import PhaseError, UnsupportedError
from gradtap.internals import Scaler
from gradtap.kernels.scales import scale_in
from gradtap.layout.axes import Axis
from gradtap.layout.catalog import Slot, group_label
from gradtap.layout.pieces import Piece, Reduction
from gradtap.layout.placement import Placement


@dataclass(eq=False, repr=False)
class DeepSpeedSlot(Slot):
    parameter: Any
    """DeepSpeed keeps its own records as attributes of the parameter."""
    share: Share = field(kw_only=True)
    at: tuple[int, int] | None = field(kw_only=True)
    """Which of the optimizer's lists it is in, and where; None if the optimizer does not have it."""

    def is_replaced_by(self, shown: torch.Tensor) -> bool:
        return shown is not self.parameter

    def is_resized(self) -> bool:
        return self.parameter.numel() not in (0, self.parameter.ds_numel)

    @property
    def is_steady(self) -> bool:  # type: ignore[override]
        return not hasattr(self.parameter, "ds_id")

    @property
    def local_name(self) -> str:
        return self.share.local_name

    @property
    def list_index(self) -> int:
        """The first half of `at`, for a slot that the optimizer is known to have."""
        assert self.at is not None
        return self.at[0]

    @property
    def position(self) -> int:
        """The second half."""
        assert self.at is not None
        return self.at[1]

    @property
    def data_group(self) -> dist.ProcessGroup:
        return self.share.data_group

    def everywhere(self) -> Placement:
        """The placement of something that all data-parallel ranks hold whole."""
        return self.share.placement.replicated(self.share.data_axis)


def uses_muon(engine: Any) -> bool:
    """DeepSpeed goes by the name of the class too."""
    return "muon" in type(engine.basic_optimizer).__name__.lower()


class DeepSpeed(Engine[DeepSpeedSlot]):
    """The engine reduces in `allreduce_gradients`, and clips and steps in `_take_model_step`."""

    name = ""
    optimizer_class: str | None = None
    """Subclasses of it, such as ZenFlow's and MiCS's, keep their gradients elsewhere."""
    muon_marker: str | None = None
    """Releases whose optimizer lacks this method advance Muon's momentum during backward, beyond the reach of edits."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self.model = self.ds = engine
        self.optimizer = engine.optimizer
        self.optimizers = (self.optimizer,)
        self.name = self.name or f"DeepSpeed ZeRO-{int(engine.zero_optimization_stage())}"
        self.version = str(sys.modules["deepspeed"].__version__)
        self.device = torch.device(engine.device)
        require_attributes(self, engine, "_take_model_step", "allreduce_gradients", "global_steps")
        self.refuse_unknown_settings()
        self.sequence = sequence_axis(self, engine)
        self.data_groups = (engine.seq_data_parallel_group if self.sequence.size > 1 else engine.data_parallel_group,)
        shares = find_shares(self, engine, self.data_groups[0])
        self.heterogeneous = any(share.order for share in shares)
        self.pipelined = bool(engine.pipeline_parallelism) and engine.num_stages > 1
        lists = self.optimized_parameters()
        places = {id(parameter): (i, j) for i, some in enumerate(lists) for j, parameter in enumerate(some)}
        slots = []
        for share in shares:
            at = places.get(id(share.parameter))
            slot = DeepSpeedSlot(share.names, share.parameter, share.sites, share.placement, share=share, at=at)
            slot.order, slot.placement = share.order, self.place(slot)
            if at is not None:
                index = self.group_index(at[0])
                slot.group = group_label(index, self.optimizer.param_groups[index])
            slots.append(slot)
        self.slots = slots
        self.synced = False
        """Whether the engine has reduced at an accumulation boundary since the last backward."""
        self._in_step = self._took_step = self._updated = False
        self.consumed_scale = 1.0
        """The optimizer's loss scale as the last step began."""
        self._loss_gradient: torch.Tensor | None = None
        self._leftovers: set[DeepSpeedSlot] = set()
        self._trainable = [slot for slot in self.slots if slot.parameter.requires_grad]

    # What each mode answers

    @abstractmethod
    def optimized_parameters(self) -> Sequence[Sequence[torch.Tensor]]:
        """The model's parameters in the optimizer's own lists."""

    @abstractmethod
    def place(self, slot: DeepSpeedSlot) -> Placement:
        """Where this rank's piece of the reduced gradient lies."""

    @abstractmethod
    def inspect_buffers(self) -> Event | None:
        """What the buffers hold, if anything, for an attachment that has seen no backward yet."""

    @abstractmethod
    def clear_buffers(self) -> None:
        """Clean up as the optimizer does after an overflow, without touching the loss scale."""

    def stale_buffers(self, slot: DeepSpeedSlot) -> Sequence[torch.Tensor]:
        """Where old releases leave a gradient after the step, and would step on it again if no backward replaced it."""
        return ()

    def clipped_norm(self) -> float | None:
        """After a step that clipped: the norm that it went by, without the loss scale that backward applied."""
        # The optimizer has divided by the scale as it stands now, even if that has just grown.
        return float(self.optimizer._global_grad_norm) * self._optimizer_scale() / self.consumed_scale

    def group_index(self, list_index: int) -> int:
        return list_index

    def refuse_unknown_settings(self) -> None:
        engine, kind = self.ds, type(self.optimizer).__name__
        inner = type(engine.basic_optimizer).__name__
        review(self, engine._config)
        if self.optimizer_class not in (None, kind):
            raise self.unknown_optimizer()
        if self.muon_marker and uses_muon(engine) and not hasattr(self.optimizer, self.muon_marker):
            raise unsupported(self, "in this release, Muon under ZeRO", "Upgrade to 0.20.3 or later, or use ZeRO-0.")
        if inner.startswith(("Onebit", "ZeroOne")):
            raise unsupported(self, f"{inner}, which never forms the reduced gradient,", "Use Adam or Lamb.")
        if hasattr(type(engine), "amp_enabled") and engine.amp_enabled():
            raise unsupported(self, "Apex amp", 'Use "fp16" or "bf16" in its place.')

    def unknown_optimizer(self) -> UnsupportedError:
        mend = "Use plain ZeRO: remove the setting that selects this variant, such as mics_shard_size or super_offload."
        return unsupported(self, f"the optimizer {type(self.optimizer).__name__}", mend)

    # Reading and writing

    def loss_scale(self) -> float:
        scaler = getattr(self.optimizer, "torch_autocast_gradscaler", None)
        scaler = scaler or vars(self.ds).get("torch_autocast_z0_gradscaler")
        if scaler and Scaler.scale(scaler) is not None:
            return self._optimizer_scale() * scale_in(Scaler.scale(scaler))
        return self._optimizer_scale() * (float(scaler.get_scale()) if scaler else 1.0)

    def _optimizer_scale(self) -> float:
        # Outside ZeRO the optimizer has had its scale under two other names.
        holder = getattr(self.optimizer, "loss_scale_config", self.optimizer)
        return float(getattr(self.optimizer, "loss_scale", None) or getattr(holder, "cur_scale", 1.0))

    def wait_for_streams(self) -> None:
        """DeepSpeed keeps its side streams private, so this waits for the whole device."""
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize(self.device)

    def offset_in(self, flat: torch.Tensor, slot: DeepSpeedSlot) -> int:
        """Where a parameter begins in the flat buffer that the optimizer made it a view of."""
        parameter = slot.parameter
        if parameter.numel() and parameter.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr():
            raise unsupported(
                self,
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
        averages = getattr(self.ds, "gradient_average", True)
        return int(self.data_groups[0].size()) // self.sequence.size if averages else 1

    def torch_optimizers(self) -> Sequence[Any]:
        return [self.ds.basic_optimizer]

    def contribution(self, slot: DeepSpeedSlot, gradient: torch.Tensor) -> Piece:
        placement = slot.share.placement.summed(slot.share.stages, self.sequence)
        return Piece(gradient.detach().reshape(placement.region), placement)

    def averaging(self, slot: DeepSpeedSlot) -> float:
        return self.divisor()

    @property
    def data_axes(self) -> Sequence[Axis]:
        if self.sequence.size == 1:
            return super().data_axes
        return [axis for axis in [sample_axis(self.ds, self.sequence)] if axis.size > 1]

    def lossy_reduction(self) -> str:
        return "zero_quantized_gradients" if self.ds.zero_quantized_gradients() else ""

    def reduced_in(self) -> list[torch.dtype]:
        return [self.ds.communication_data_type]

    def applied_loss_scale(self) -> float:
        """The loss's own gradient may hold 1/accumulation too, so it only tells whether there was any scale."""
        unscaled = self._loss_gradient is not None and float(self._loss_gradient) <= 1
        scale = self.loss_scale()
        return 1.0 if unscaled and scale > self.ds.gradient_accumulation_steps() else scale

    def clipping(self) -> Clipping | None:
        if uses_muon(self.ds) and self.optimizer_class not in (None, "BF16_Optimizer"):
            return None  # ZeRO clips Muon's update, by a norm that is not meant to be the gradient's.
        limit = getattr(self.optimizer, "clip_grad", self.ds.gradient_clipping())
        norm = self.clipped_norm() if self._updated and limit > 0 else None
        return None if norm is None else Clipping(norm, float(limit))

    def reduction(self, slot: DeepSpeedSlot) -> Reduction:
        share = slot.share
        if share.stages.size > 1 and self.synced:
            raise unsupported(
                self,
                f"delivering to {slot.names[0]!r} after its stages have summed their gradients",
                "Deliver it from inside the schedule, before ReduceTiedGrads.",
            )
        if getattr(slot.parameter, "_ds_grad_allreduce_registered", False):
            raise unsupported(
                self,
                f"delivering to {slot.names[0]!r}, which AutoTP sums in a hook of its own,",
                "Let backward compute this parameter's gradient.",
            )
        # A delivery is spread over all addends of a piece, but only this stage's ranks are adding it.
        return Reduction((share.data_group,), self.loss_scale() * self.divisor() / share.stages.size)

    def require_readable(self) -> None:
        if vars(self.ds).get("_inside_coalesce_grad_reduction"):
            raise PhaseError(f"inside coalesce_grad_reduction(), {self.name} has no gradient yet. Do this after it.")

    def require_boundary(self, marker: str) -> None:
        """Releases whose optimizer lacks `marker` keep no record of what their buffers hold between micro-batches."""
        if not self.synced and not hasattr(self.optimizer, marker):
            raise unsupported(
                self, "using the gradient between micro-batches", "Do it after the last backward, or upgrade to 0.20.3."
            )

    def require_editable(self, slots: Sequence[DeepSpeedSlot]) -> None:
        for slot in slots:
            if slot.at is None and self.optimizer_class:
                raise not_in_optimizer(self, slot.names[0])

    def gradients_written(self, slots: Sequence[DeepSpeedSlot]) -> None:
        self._leftovers.update(slots)

    def parameters_changed(self) -> None:
        """A parameter that is frozen later merely gets no more gradients."""
        if self.heterogeneous or any(
            slot.parameter.requires_grad for slot in set(self.slots).difference(self._trainable)
        ):
            super().parameters_changed()

    # The course of a step

    def install(self, listener: Listener) -> None:
        super().install(listener)
        engine, hooks, backward = self.ds, self.hooks, self.backward
        for slot in self.slots:
            backward.watch(slot, slot.parameter)
        # A layer may add to `.grad` itself and then return None. The engine reduces that like any other gradient.
        backward.is_withheld = lambda slot: slot.parameter.grad is None
        if engine.pipeline_parallelism:
            # `train_batch` takes the step too, so its backward ends where that step begins.
            backward.ends_with_autograd = False
        else:
            hooks.wrap(engine, "backward", self._backward)
        # In releases that allow a plain `loss.backward()`, this is where it enters the engine.
        if hasattr(type(engine), "_backward_prologue"):
            hooks.before(engine, "_backward_prologue", self._enters_engine)
        hooks.after(engine, "load_checkpoint", lambda: listener.report(Event.LOADED))
        hooks.wrap(engine, "_take_model_step", self._take_step)
        hooks.wrap(engine, "train_batch" if engine.pipeline_parallelism else "step", self._step)
        self.watch_reduction()
        listener.count_steps_by(lambda: int(engine.global_steps))
        if found := self.inspect_buffers():
            listener.report(found)

    def watch_reduction(self) -> None:
        self.hooks.after(self.ds, "allreduce_gradients", self._reduced)

    def watch_clearing(self, *owners: Any) -> None:
        """For the modes in which `zero_grad` of these objects can throw the whole gradient away."""

        def look() -> None:
            if self.listener.phase is Phase.GRADIENT and self.inspect_buffers() is None:
                self.listener.report(Event.CLEARED)

        for owner in owners:
            if hasattr(owner, "zero_grad"):  # Old releases' BF16_Optimizer has none.
                self.hooks.after(owner, "zero_grad", look)

    def drop_gradients(self) -> None:
        self.clear_buffers()
        self.ds.zero_grad()

    def step_ended(self) -> None:
        self.synced = False
        while self._leftovers:  # An edit of an unused parameter must not count again in the next step.
            for buffer in self.stale_buffers(self._leftovers.pop()):
                buffer.zero_()

    def _backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.synced, self._loss_gradient = False, None
        loss = args[0] if args else kwargs.get("loss")
        if self.backward.recorder and isinstance(loss, torch.Tensor) and loss.grad_fn and loss.numel() == 1:
            loss.grad_fn.register_prehook(WeakHook(self._loss_reached))
        return self.backward.run(backward, *args, **kwargs)

    def _loss_reached(self, gradients: Sequence[torch.Tensor | None]) -> None:
        self._loss_gradient = gradients[0] if len(gradients) == 1 else None

    def _enters_engine(self) -> None:
        """Where `engine.backward` has not divided the loss by the accumulation count, a hook divides its gradient."""
        is_plain = not (self.backward.is_engines_call or self.ds.pipeline_parallelism)
        self.backward.loss_divisor = self.ds.gradient_accumulation_steps() if is_plain else 1
        self._backward_begins()

    def _backward_begins(self) -> None:
        self.synced = False
        self.backward.begin()

    def _reduced(self) -> None:
        self.synced = bool(self.ds.is_gradient_accumulation_boundary())
        self.listener.report(Event.SETTLED)  # `coalesce_grad_reduction` reduces after backward has returned.

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`after_step` hooks wait until the engine has finished its bookkeeping, in case one of them raises."""
        if self.ds.pipeline_parallelism:
            self._backward_begins()
        self._in_step = True
        try:
            result = step(*args, **kwargs)
        except BaseException:
            self.listener.report(Event.BACKWARD_FAILED)
            raise
        finally:
            self._in_step = False
        if self._took_step:
            self._took_step = False
            self.listener.end_step()
        return result

    def _take_step(self, take_step: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.synced = True
        if self.listener.phase is Phase.UNPROVEN:
            self.listener.report(Event.GRADIENT_FOUND)  # Whatever the buffers hold, this step consumes it.
        if self.listener.begin_step():
            self.consumed_scale = self._optimizer_scale()
            take_step(*args, **kwargs)
        else:
            self._count_as_skipped()
        self._updated = bool(self.ds._step_applied)
        self._took_step = self._in_step
        if not self._in_step:  # A schedule of the user's own takes this step, outside `engine.step`.
            self.listener.end_step()

    def _count_as_skipped(self) -> None:
        """The engine's bookkeeping for an overflow, after which its LR scheduler does not advance either."""
        engine = self.ds
        engine._step_applied, engine.losses = False, None
        engine.skipped_steps += 1
        engine.global_steps += 1
        micro_batches = accumulation = engine.gradient_accumulation_steps()
        if vars(engine).get("_unmanaged_backward_count"):
            micro_batches, engine._unmanaged_backward_count = engine._unmanaged_backward_count, 0
        engine.global_samples += engine.train_batch_size() // accumulation * micro_batches
