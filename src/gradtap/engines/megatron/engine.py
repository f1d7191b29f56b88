"""The adapter for Megatron Core. What differs between its DDP and its FSDP is in their slots and buckets."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gradtap.engines.base import Clipping, Engine, where
from gradtap.engines.counting import recorded_steps
from gradtap.engines.events import Event, Listener, Phase
from gradtap.engines.hooks import is_wrapped
from gradtap.engines.megatron.buckets import Progress, is_finalizing
from gradtap.engines.megatron.ddp import ddp_slots
from gradtap.engines.megatron.fsdp import fsdp_slots
from gradtap.engines.megatron.groups import Groups
from gradtap.engines.megatron.model import computing, shares
from gradtap.engines.megatron.optimizers import Optimizers
from gradtap.engines.megatron.slots import MegatronSlot
from gradtap.engines.megatron.support import is_fsdp, require_supported
from gradtap.engines.refusals import unsupported
from gradtap.errors import BadValueError, PhaseError
from gradtap.kernels.scales import scale_in
from gradtap.layout.axes import ALONE, Axis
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
        self._groups, self._chain, self._is_fsdp = Groups.of(first), Optimizers(optimizer), is_fsdp(first)
        if self._chain.groups.keys() - {computing(parameter) for chunk in chunks for parameter in chunk.parameters()}:
            raise BadValueError("the optimizer holds parameters that are not this model's. Pass its own.")
        self.slots = [slot for index, chunk in enumerate(chunks) for slot in self._slots(chunk, index)]
        self._trainable = [slot for slot in self.slots if slot.buckets]
        self._partial = [slot for slot in self._trainable if slot.is_partial]
        self._buckets = list(dict.fromkeys(slot.buckets for slot in self.slots if slot.buckets))
        self._is_shared = any(slot.local_layout[0].addends > 1 for slot in self._trainable)
        self.device = self.slots[0].parameter.device if self.slots else torch.device(torch.cuda.current_device())
        has_experts = any(slot.share.data_group is not self._groups.data for slot in self.slots)
        self.data_groups = (self._groups.data,)
        # The ranks that reduce an expert may be tensor-parallel ranks of the dense layers.
        if self._groups.tensor.size() > 1 and (
            has_experts or any(s.share.across_tensor.partial for s in self._partial)
        ):
            self.data_groups += (self._groups.tensor,)
        self.pipelined = self._groups.pipeline.size() > 1
        # A sharded optimizer forgets the groups of what a rank does not own, so its ranks must compare notes too.
        is_sharded = first.ddp_config.use_distributed_optimizer or self._is_fsdp or bool(self._chain.owners)
        self.heterogeneous = self.pipelined or is_sharded or has_experts
        self._per_token = first.config.calculate_per_token_loss
        self._token_factor: Any = 1.0
        self._skipped = self._inside_step = self._is_finalized_twice = False
        self._norm: Any = None
        """What the last step returned as the gradient's norm."""

    # Reading and writing

    def gradients(self, slots: Sequence[MegatronSlot]) -> list[Pieces]:
        # Each optimizer of a chain divides by its own scale. Those part ways when only one of them sees an overflow.
        scalers = {slot.scaler for slot in slots}
        scales = {scaler: scale_in(scaler.scale) if scaler else self.loss_scale() for scaler in scalers}
        return [(slot.gradient(scales[slot.scaler]),) for slot in slots]

    def weights(self, slots: Sequence[MegatronSlot]) -> list[Piece]:
        return [slot.weight() for slot in slots]

    def working_copies(self, slots: Sequence[MegatronSlot]) -> list[Pieces]:
        return [slot.working_copies() for slot in slots]

    def loss_scale(self) -> float:
        return self._chain.loss_scale()

    @property
    def synced(self) -> bool:  # type: ignore[override]
        if self._is_shared and any(buckets.progress is Progress.LOCAL for buckets in self._buckets):
            return False
        return all(slot.progress is Progress.FINALIZED for slot in self._partial)

    def require_readable(self) -> None:
        moment = f"({where(self)})"
        progress = min((buckets.progress for buckets in self._buckets), default=Progress.FINALIZED)
        if self._per_token and progress is not Progress.FINALIZED:
            raise PhaseError(
                f"with calculate_per_token_loss, the number of tokens is unknown until finalize_model_grads {moment}. "
                "Do this after it, or in grads.before_step(...)."
            )
        # Megatron itself may finish some buckets early, and `finalize_model_grads` is then still to come.
        unfinalized = (slot for slot in self._partial if slot.progress is Progress.FINISHED)
        if progress is Progress.FINISHED and (slot := next(unfinalized, None)):
            raise PhaseError(
                f"finish_grad_sync does not add up the model-parallel parts of the gradient of {slot.names[0]!r} "
                f"{moment}. Call Megatron's finalize_model_grads in its place."
            )
        # FSDP's optimizer gets no gradient at all until the reduction is finished.
        is_ready = self.synced and not (self._is_fsdp and progress < Progress.FINISHED)
        if self.listener.phase is Phase.BEFORE_STEP and not is_ready:
            raise PhaseError(
                f"this step will take an unreduced gradient {moment}. Call finalize_model_grads before it; the "
                "schedules do so if config.finalize_model_grads_func is set."
            )

    def open_gradients(self, slots: Sequence[MegatronSlot]) -> None:
        # Values in `main_grad` show that a layer has added its gradient itself, but only until an edit writes there.
        self._excuse_accumulated(slots)

    def gradients_written(self, slots: Sequence[MegatronSlot]) -> None:
        for slot in slots:
            slot.written()

    def torch_optimizers(self) -> Sequence[Any]:
        return [inner.optimizer for inner in self._chain.inner]

    # From autograd to the step

    def contribution(self, slot: MegatronSlot, gradient: torch.Tensor) -> Piece:
        if slot.parameter.grad_added_to_main_grad:  # type: ignore[attr-defined]
            mend = "Set gradient_accumulation_fusion=False while you look."
            raise unsupported(self, "a layer that adds to main_grad itself, and hands autograd a dummy,", mend)
        # Context-parallel ranks need not hold the same experts, so an expert's parts are left to its own reduction.
        context = Axis.of("context", self._groups.context)
        is_dense = slot.share.data_group is self._groups.data
        return slot.contribution(gradient, context if is_dense else ALONE, 1 if self._per_token else context.size)

    def reduced_in(self) -> list[torch.dtype]:
        settings = "megatron_fsdp_grad_comm_dtype", "megatron_fsdp_main_grads_dtype"
        return [dtype for name in settings if self._is_fsdp and (dtype := getattr(self.model.ddp_config, name, None))]

    def averaging(self, slot: MegatronSlot) -> float:
        return 1 / float(self._token_factor) if self._per_token else self._groups.samples.size()

    def loss_terms(self, slot: MegatronSlot) -> tuple[int, float]:
        return (size := self._groups.data.size()), self.averaging(slot) if self._per_token else size

    @property
    def data_axes(self) -> Sequence[Axis]:
        return [Axis.of("data", self._groups.samples)]

    def clipping(self) -> Clipping | None:
        return self._chain.clipping(self._norm)

    # Late gradients

    def reduction(self, slot: MegatronSlot) -> Reduction:
        data, tensor, stages = slot.share.data_group, slot.share.across_tensor, slot.share.across_stages
        divisor = self.loss_scale() * self.loss_terms(slot)[1]
        if stages.partial and slot.progress is Progress.FINALIZED:
            raise unsupported(
                self,
                f"delivering {slot.names[0]!r}, which two stages share, after finalize_model_grads",
                "Deliver it before that.",
            )
        groups = (data, self._groups.tensor) if tensor.partial else (data,)
        # A delivery is spread over all addends, and those of the other stage get none of it.
        return Reduction(groups, divisor * tensor.divisor / stages.axis.size)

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
            filled = torch.stack([slot.buffer().any() for slot in doubtful]).tolist()
            for slot, has_values in zip(doubtful, filled, strict=True):
                if has_values:
                    del self.backward.withheld[slot]

    # Following the training loop

    def install(self, listener: Listener) -> None:
        super().install(listener)
        hooks, backward = self.hooks, self.backward
        for slot in self._trainable:
            backward.watch(slot, slot.parameter)
        backward.on_arrival(self._reopen, self.slots)
        backward.is_withheld = self._handed_none
        for buckets in self._buckets:
            buckets.watch(hooks)
        hooks.wrap(self.modules[-1], "finish_grad_sync", self._finish)
        if self._per_token:
            hooks.wrap(self.model, "scale_gradients", self._scale_gradients)
        if self.pipelined:
            backward.ends_with_autograd = False
        for chunk in self.modules:
            hooks.before(chunk, "forward", self._watch_finalizing)
        hooks.wrap(self.optimizer, "step", self._step)
        # `step` goes through these two, and some loops call them directly.
        hooks.wrap(self.optimizer, "prepare_grads", self._prepare)
        hooks.wrap(self.optimizer, "step_with_ready_grads", self._update)
        hooks.after(self.optimizer, "load_state_dict", self._count_steps)
        self._count_steps()
        if any(buckets.holds_values() for buckets in self._buckets):
            listener.report(Event.LEFTOVER_FOUND)

    def poll(self) -> None:
        super().poll()
        if self._buckets and all(buckets.cleared for buckets in self._buckets):
            self.listener.report(Event.CLEARED)

    def drop_gradients(self) -> None:
        for buckets in self._buckets:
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

    def _finish(self, finish: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A script may call `finalize_model_grads` once more after the schedule has. Nothing tells when that ends."""
        is_again = all(buckets.progress is Progress.FINALIZED for buckets in self._buckets) and is_finalizing()
        finish(*args, **kwargs)
        if is_again and (self._partial or self._per_token):  # It has more to do.
            self._is_finalized_twice = True
        elif is_again:
            self.listener.report(Event.SETTLED)

    def _handed_none(self, slot: MegatronSlot) -> bool:
        self._reopen(slot)
        return True

    def _reopen(self, slot: MegatronSlot) -> None:
        """A backward is adding to the slot. If the last reduction was complete, all buckets will be reduced again."""
        for buckets in self._buckets if slot.progress >= Progress.FINISHED else filter(None, [slot.buckets]):
            buckets.reopen()
        self._token_factor = 1.0

    def _scale_gradients(self, scale: Callable[..., None], scaling_factor: Any) -> None:
        if is_finalizing():
            self._token_factor = scaling_factor
        scale(scaling_factor)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The step ends when this returns: it may decide against the update, or gather weights after it."""
        self._inside_step = True
        try:
            result = step(*args, **kwargs)
        finally:
            self._inside_step = False
        applied, norm, _ = result
        self._norm = norm if applied else None
        self._end_step()
        return result

    def _prepare(self, prepare: Callable[[], bool]) -> bool:
        """Returns whether the step is to be left out, which to Megatron means an overflow."""
        if self._is_finalized_twice:
            self.listener.report(Event.SETTLED)
        self._norm, self._is_finalized_twice = None, False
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
        if not self._inside_step:
            with torch.enable_grad():
                self.listener.end_step()

    # Taking stock

    def _slots(self, chunk: Any, virtual_stage: int) -> Iterator[MegatronSlot]:
        groups, chain = self._groups, self._chain
        found = shares(self, chunk, groups)
        for slot in fsdp_slots(chunk, found, groups) if self._is_fsdp else ddp_slots(chunk, found, groups, chain):
            if slot.parameter.requires_grad != (slot.buckets is not None):
                what = f"freezing or unfreezing {slot.names[0]!r} after the model was wrapped"
                raise unsupported(self, what, "Do it beforehand.")
            slot.group, slot.scaler = chain.groups.get(slot.parameter), chain.scalers.get(slot.parameter)
            # The catalog takes a parameter's group from whichever rank sorts first.
            slot.order = (virtual_stage, groups.pipeline.rank(), *slot.share.order, slot.group is None)
            yield slot

    def _count_steps(self) -> None:
        self.listener.resume(recorded_steps(*self.torch_optimizers()))
