"""The adapter for Megatron Core.

Gradients accumulate in `main_grad`, a full view of this rank's tensor-parallel slice. The optimizer copies them from
there when the step begins, and only then unscales, checks and clips, so an edit of `main_grad` needs nothing refreshed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gradtap.engines.base import Engine, where
from gradtap.engines.counting import recorded_steps
from gradtap.engines.events import Event, Listener, Phase
from gradtap.engines.hooks import is_wrapped
from gradtap.engines.megatron.buckets import Buckets, Progress, is_finalizing
from gradtap.engines.megatron.model import shares
from gradtap.engines.megatron.slots import MegatronSlot, final_placement
from gradtap.engines.megatron.support import inner_optimizers, require_supported
from gradtap.engines.refusals import unsupported
from gradtap.errors import BadValueError, PhaseError
from gradtap.layout.axes import Axis
from gradtap.layout.catalog import group_label
from gradtap.layout.names import derives_from
from gradtap.layout.pieces import Piece, Pieces, Reduction


class MegatronEngine(Engine[MegatronSlot]):
    name = "Megatron Core"
    clearing_call = "zero_grad_buffer()"

    def __init__(self, chunks: Sequence[Any], optimizer: Any) -> None:
        super().__init__()
        self.version = sys.modules["megatron.core"].__version__
        require_supported(self, chunks, optimizer)
        first = chunks[0]
        self.model: Any = first
        self.optimizer = optimizer
        self.modules: Sequence[Any] = chunks
        self.optimizers = (optimizer,)
        self._buckets = {group: Buckets(group) for chunk in chunks for group in chunk.bucket_groups}
        self.slots = [slot for index, chunk in enumerate(chunks) for slot in self._slots(chunk, index)]
        self._follow_optimizer()
        self._trainable = [slot for slot in self.slots if slot.buckets]
        self._partial = [slot for slot in self._trainable if slot.is_partial]
        self.device = self.slots[0].parameter.device if self.slots else torch.device(torch.cuda.current_device())
        self.data_groups = (first.dp_cp_group,)
        if any(slot.share.across_tensor.partial for slot in self._partial):
            self.data_groups += (first.tp_group,)
        self.pipelined = first.pp_group.size() > 1
        # The distributed optimizer forgets the groups of what a rank does not own, so its ranks must compare notes too.
        self.heterogeneous = self.pipelined or first.ddp_config.use_distributed_optimizer
        self._per_token = first.config.calculate_per_token_loss
        self._token_factor: Any = 1.0
        self._skipped = False

    # Reading and writing

    def gradients(self, slots: Sequence[MegatronSlot]) -> list[Pieces]:
        scale = self.loss_scale()
        return [(slot.gradient(scale),) for slot in slots]

    def weights(self, slots: Sequence[MegatronSlot]) -> list[Piece]:
        return [slot.weight() for slot in slots]

    def working_copies(self, slots: Sequence[MegatronSlot]) -> list[Pieces]:
        return [slot.working_copies() for slot in slots]

    def loss_scale(self) -> float:
        inners = inner_optimizers(self.optimizer)
        if inners and all(getattr(inner, "grad_scaler", None) is None for inner in inners):
            return 1.0  # Megatron keeps even a constant scale on the GPU, and reading it would wait for all work there.
        return float(self.optimizer.get_loss_scale())

    @property
    def synced(self) -> bool:  # type: ignore[override]
        shared = self.data_groups[0].size() > 1
        if shared and any(buckets.progress is Progress.LOCAL for buckets in self._buckets.values()):
            return False
        return all(slot.progress is Progress.FINALIZED for slot in self._partial)

    def require_readable(self) -> None:
        moment, everything = f"({where(self)})", self._buckets.values()
        if self._per_token and any(buckets.progress is not Progress.FINALIZED for buckets in everything):
            raise PhaseError(
                f"with calculate_per_token_loss, the number of tokens is unknown until finalize_model_grads {moment}. "
                "Do this after it, or in grads.before_step(...)."
            )
        if slot := next((slot for slot in self._partial if slot.progress is Progress.FINISHED), None):
            raise PhaseError(
                f"finish_grad_sync does not add up the model-parallel parts of the gradient of {slot.names[0]!r} "
                f"{moment}. Call Megatron's finalize_model_grads in its place."
            )
        if self.listener.phase is Phase.BEFORE_STEP and not self.synced:
            raise PhaseError(
                f"this step will take an unreduced gradient {moment}. Call finalize_model_grads before it; the "
                "schedules do so if config.finalize_model_grads_func is set."
            )

    def open_gradients(self, slots: Sequence[MegatronSlot]) -> None:
        # Values in `main_grad` show that a layer has added its gradient itself, but only until an edit writes there.
        self._excuse_accumulated(slots)

    def gradients_written(self, slots: Sequence[MegatronSlot]) -> None:
        for slot in slots:
            slot.clear_foreign_ranges()

    def torch_optimizers(self) -> Sequence[Any]:
        return [inner.optimizer for inner in inner_optimizers(self.optimizer)]

    # From autograd to the step

    def contribution(self, slot: MegatronSlot, gradient: torch.Tensor) -> Piece:
        if slot.parameter.grad_added_to_main_grad:  # type: ignore[attr-defined]
            mend = "Set gradient_accumulation_fusion=False while you look."
            raise unsupported(self, "a layer that adds to main_grad itself, and hands autograd a dummy,", mend)
        return slot.contribution(gradient)

    def averaging(self, slot: MegatronSlot) -> float:
        return 1 / float(self._token_factor) if self._per_token else self.data_groups[0].size()

    @property
    def data_axes(self) -> Sequence[Axis]:
        return [Axis.of("data", self.data_groups[0])]

    # Late gradients

    def reduction(self, slot: MegatronSlot) -> Reduction:
        data, tensor, stages = self.data_groups[0], slot.share.across_tensor, slot.share.across_stages
        divisor = self.loss_scale() * self.averaging(slot)
        if stages.partial and slot.progress is Progress.FINALIZED:
            raise unsupported(
                self,
                f"delivering {slot.names[0]!r}, which two stages share, after finalize_model_grads",
                "Deliver it before that.",
            )
        # A delivery is spread over all addends, and those of the other stage get none of it.
        return Reduction(self.data_groups if tensor.partial else (data,), divisor * tensor.divisor / stages.axis.size)

    def undelivered(self) -> list[MegatronSlot]:
        self._excuse_accumulated(list(self.backward.withheld))
        return list(self.backward.withheld)

    def _excuse_accumulated(self, slots: Sequence[MegatronSlot]) -> None:
        """A layer may add to `main_grad` itself and hand autograd None. Not all such layers say so."""
        doubtful = []
        for slot in slots:
            if slot in self.backward.withheld:
                if slot.parameter.grad_added_to_main_grad:  # type: ignore[attr-defined]
                    del self.backward.withheld[slot]
                elif slot.buckets:
                    slot.buckets.wait_for_gradients()
                    doubtful.append(slot)
        if doubtful:
            filled = torch.stack([slot.main_grad.any() for slot in doubtful]).tolist()
            for slot, has_values in zip(doubtful, filled, strict=True):
                if has_values:
                    del self.backward.withheld[slot]

    # Following the training loop

    def install(self, listener: Listener) -> None:
        super().install(listener)
        hooks, backward = self.hooks, self.backward
        for slot in self._trainable:
            backward.watch(slot, slot.parameter)
        backward.on_arrival, backward.is_withheld = self._reopen, self._handed_none
        for buckets in self._buckets.values():
            buckets.watch(hooks)
        if self._per_token:
            hooks.wrap(self.model, "scale_gradients", self._scale_gradients)
        if self.pipelined:
            backward.ends_with_autograd = False
        for chunk in self.modules:
            hooks.before(chunk, "forward", self._watch_finalizing)
        # `step` goes through these two, and some loops call them directly.
        hooks.wrap(self.optimizer, "prepare_grads", self._prepare)
        hooks.wrap(self.optimizer, "step_with_ready_grads", self._update)
        hooks.after(self.optimizer, "load_state_dict", self._count_steps)
        self._count_steps()
        if any(buffer.grad_data.untyped_storage().nbytes() and buffer.grad_data.any() for buffer in self._buffers()):
            listener.report(Event.LEFTOVER_FOUND)

    def poll(self) -> None:
        super().poll()
        if self._buckets and all(buckets.cleared for buckets in self._buckets.values()):
            self.listener.report(Event.CLEARED)

    def drop_gradients(self) -> None:
        for buckets in self._buckets.values():
            buckets.wait_for_gradients()
        for chunk in self.modules:
            chunk.zero_grad_buffer()

    def _watch_finalizing(self) -> None:
        """The schedules are free functions, which end by calling this setting. Scripts set it as late as they like."""
        config = self.model.config
        if config.finalize_model_grads_func is not None and not is_wrapped(config, "finalize_model_grads_func"):
            self.hooks.wrap(config, "finalize_model_grads_func", self._finalize)

    def _finalize(self, finalize: Callable[..., Any], chunks: Any, *args: Any, **kwargs: Any) -> Any:
        if self.model not in chunks:  # The call is for another model, which shares this configuration.
            return finalize(chunks, *args, **kwargs)
        if self.pipelined:
            return self.backward.run(finalize, chunks, *args, **kwargs)
        result = finalize(chunks, *args, **kwargs)
        self.listener.report(Event.SETTLED)
        return result

    def _handed_none(self, slot: MegatronSlot) -> bool:
        self._reopen(slot)
        return True

    def _reopen(self, slot: MegatronSlot) -> None:
        """A backward is adding to the slot. If the last reduction was complete, all buckets will be reduced again."""
        for buckets in self._buckets.values() if slot.progress >= Progress.FINISHED else filter(None, [slot.buckets]):
            buckets.progress, buckets.cleared = Progress.LOCAL, False
        self._token_factor = 1.0

    def _scale_gradients(self, scale: Callable[..., None], scaling_factor: Any) -> None:
        if is_finalizing():
            self._token_factor = scaling_factor
        scale(scaling_factor)

    def _prepare(self, prepare: Callable[[], bool]) -> bool:
        """Returns whether the step is to be left out, which to Megatron means an overflow."""
        with torch.enable_grad():  # Megatron's `step` has switched autograd off, but a hook may need it.
            self._skipped = not self.listener.begin_step()
        if not self._skipped and not prepare():
            return False
        self._end_step()
        return True

    def _update(self, update: Callable[[], bool]) -> bool:
        if self._skipped:
            return False
        applied = update()
        self._end_step()
        return applied

    def _end_step(self) -> None:
        with torch.enable_grad():
            self.listener.end_step()

    # Taking stock

    def _buffers(self) -> Iterator[Any]:
        return (buffer for chunk in self.modules for buffer in chunk.buffers)

    def _slots(self, chunk: Any, virtual_stage: int) -> Iterator[MegatronSlot]:
        for position, share in enumerate(shares(chunk, self)):
            found = share.found
            group = chunk.param_to_bucket_group.get(found.parameter)
            if found.parameter.requires_grad != (group is not None):
                raise unsupported(self, f"freezing or unfreezing {found.names[0]!r} after DDP was built")
            yield MegatronSlot(
                tuple(found.names),
                found.parameter,
                tuple(found.sites),
                final_placement(share, chunk),
                order=(virtual_stage, chunk.pp_group.rank(), position),
                share=share,
                data_axis=Axis.of("data", chunk.dp_cp_group),
                buckets=self._buckets.get(group),
            )

    def _follow_optimizer(self) -> None:
        """Find each slot's master weight and group."""
        labels = {id(group): group_label(index, group) for index, group in enumerate(self.optimizer.param_groups)}
        mine = {id(slot.parameter): slot for slot in self.slots}
        for inner in inner_optimizers(self.optimizer):
            for index, group in enumerate(inner.param_groups):
                for parameter, master in _members(inner, index):
                    if id(parameter) not in mine:
                        raise BadValueError("the optimizer holds parameters that are not this model's. Pass its own.")
                    mine[id(parameter)].master, mine[id(parameter)].group = master, labels[id(group)]
        for slot in self.slots:
            # The catalog takes a parameter's group from whichever rank sorts first.
            slot.order += (slot.group is None,)

    def _count_steps(self) -> None:
        self.listener.resume(recorded_steps(*(inner.optimizer for inner in inner_optimizers(self.optimizer))))


def _members(optimizer: Any, group: int) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """The model's parameters that this rank steps in one group, each with its fp32 master if it has one."""
    if derives_from(optimizer, "DistributedOptimizer"):
        full, half = optimizer.model_fp32_groups[group], optimizer.model_float16_groups[group]
        masters = optimizer.shard_fp32_from_float16_groups[group]
    elif derives_from(optimizer, "FP32Optimizer"):
        full, half, masters = optimizer.param_groups[group]["params"], [], []
    else:
        full, half = optimizer.fp32_from_fp32_groups[group], optimizer.float16_groups[group]
        masters = optimizer.fp32_from_float16_groups[group]
    return [*((parameter, None) for parameter in full), *zip(half, masters, strict=True)]
