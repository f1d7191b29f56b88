"""Gemini: parameters lie end to end in chunks, and a chunk is either cut into one range a rank or kept whole.

A parameter is a view of a chunk whose storage is freed while it is sharded. Reading or formatting one then crashes the
process, so every value here comes from a chunk's payload.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from gradtap.engines.colossalai.engine import Colossal
from gradtap.engines.colossalai.parallel import ColossalSlot, Mesh
from gradtap.engines.colossalai.settings import SETTINGS
from gradtap.engines.events import WITHOUT_GRADIENT, Event, Listener, Phase
from gradtap.engines.refusals import unsupported
from gradtap.engines.state import Record
from gradtap.errors import UnsupportedError
from gradtap.kernels import measure
from gradtap.layout.catalog import Slot
from gradtap.layout.pieces import Piece, Pieces


class Gemini(Colossal):
    """With master weights and no accumulation, the gradient takes the place of the working weights in their chunk."""

    name = "ColossalAI Gemini"

    def __init__(self, model: Any, optimizer: Any) -> None:
        self._manager = model.chunk_manager
        groups = tuple(group for group in (model.extra_dp_group, model.zero_group) if group is not None)
        super().__init__(model, optimizer, Mesh(groups), optimizer.mix_precision_mixin)
        self._chunks: dict[ColossalSlot, Any] = {}
        """For each slot but the frozen ones, which keep their own storage, the chunk of its working copy."""
        for slot in self.slots:
            if (chunk := self._manager.tensor_chunk_map.get(slot.parameter)) is None:
                slot.group = None
                continue
            self._chunks[slot] = chunk
            if not chunk.keep_gathered:
                offset = chunk.tensors_info[slot.parameter].offset
                *outer, inner = self.mesh.data_axes
                slot.placement = slot.region.sharded(inner, chunk=chunk.shard_size, offset=offset).replicated(*outer)
        self._edited = self._overwritten = False

    def optimized_parameters(self) -> Iterable[Iterable[torch.Tensor]]:
        real = self.optimizer.id_to_real_params
        return [[real[key] for key in group["params"]] for group in self.optimizer.param_groups_backup]

    def refuse_unknown_settings(self) -> None:
        super().refuse_unknown_settings()
        model: Any = self.model
        if model.gemini_manager.policy_name != "static":
            raise unsupported(self, f"placement_policy={model.gemini_manager.policy_name!r}", 'Use "static".')
        if len(getattr(model, "hooks", ())) > 1:  # Gemini keeps no other trace of this setting.
            meaning, mend = SETTINGS.refused["use_fp8"]
            raise unsupported(self, f"{meaning} (use_fp8)", mend)
        if self.optimizer.tp_size > 1:
            raise unsupported(self, "tp_size", "Use HybridParallelPlugin for tensor parallelism.")

    # Gradients

    def has_gradients(self) -> bool:
        return True  # zero_grad() leaves the chunks as they are.

    def require_readable(self) -> None:
        super().require_readable()
        if self._overwritten:
            raise self._second_backward()
        if missed := next((slot for slot in self._chunks if slot not in self.backward.arrivals), None):
            raise unsupported(
                self,
                f"a trainable parameter that backward does not reach ({missed.names[0]!r})",
                "Gemini takes whatever its chunk holds for its gradient. Freeze it before booster.boost.",
            )

    def gradients(self, slots: Sequence[ColossalSlot]) -> list[Pieces]:
        scale = self.loss_scale()
        return [
            (self._piece(slot, self._gradient_chunk(self._chunks[slot]), scale),) if slot in self._chunks else ()
            for slot in slots
        ]

    def require_editable(self, slots: Sequence[Slot]) -> None:
        self.require_optimized([slot for slot in slots if slot not in self._chunks])

    def open_gradients(self, slots: Sequence[Slot]) -> None:
        """Every chunk has its gradient, or `require_readable` has raised."""

    def gradients_written(self, slots: Sequence[Slot]) -> None:
        self._edited = True

    def commit_edits(self) -> None:
        """Gemini took each chunk's norm and looked for an overflow during backward. After edits, do both again."""
        if not self._edited:
            return
        self._edited = False
        if self.scaling is None and not self.optimizer.clipping_flag:
            return
        chunks = [self._gradient_chunk(chunk) for chunk in self.optimizer.chunk16_set]
        values = [chunk.payload[: chunk.get_valid_length()] for chunk in chunks]
        squares = measure.squares(values, self.device).tolist()
        self._manager.overflow_counter.fill_(sum(not math.isfinite(square) for square in squares))
        if self.optimizer.clipping_flag:
            for chunk, square in zip(chunks, squares, strict=True):
                chunk.l2_norm = square

    def drop_gradients(self) -> None:
        super().drop_gradients()
        self._edited = self._manager.accumulating_grads = False
        self.optimizer._clear_global_norm()
        if self._manager.reuse_fp16_chunk:
            self.optimizer._update_fp16_params()

    # Weights

    def weights(self, slots: Sequence[ColossalSlot]) -> list[Piece]:
        model: Any = self.model
        for work in model.gemini_manager.async_works.values():  # These are chunks that forward has begun to prefetch.
            work.wait()
        return [
            self._piece(slot, chunk.paired_chunk if model.master_weights else chunk)
            if (chunk := self._chunks.get(slot)) is not None
            else Piece(slot.placement.in_region(slot.parameter.data), slot.placement)
            for slot in slots
        ]

    def working_copies(self, slots: Sequence[ColossalSlot]) -> list[Pieces]:
        if self._manager.reuse_fp16_chunk and self.listener.phase not in WITHOUT_GRADIENT:
            # The chunks hold the gradient now, and the step will fill them from the master weights.
            return [()] * len(slots)
        if self._manager.reuse_fp16_chunk and self.listener.phase is Phase.UNPROVEN:
            raise unsupported(
                self,
                "editing weights while a chunk may hold either them or a gradient",
                "Attach before the first backward, or edit after the next step.",
            )
        return [self._working_copy(slot) if slot in self._chunks else () for slot in slots]

    def state_records(self) -> list[Record]:
        """The optimizer steps stand-ins, which point into the master chunks only while it does."""
        optimizer = self.optimizer
        stand_ins = {id(optimizer.id_to_real_params[key]): fake for key, fake in optimizer.id_to_fake_params.items()}
        slots = [slot for slot in self.slots if id(slot.parameter) in stand_ins]
        return [
            Record(master.values.view(-1), optimizer.optim.state.get(stand_ins[id(slot.parameter)], {}))
            for slot, master in zip(slots, self.weights(slots), strict=True)
        ]

    def weights_written(self, slots: Sequence[Slot]) -> None:
        for chunk in {self._chunks[slot] for slot in slots if slot in self._chunks}:
            for written in filter(None, (chunk, chunk.paired_chunk)):
                if written.payload is not written.cpu_shard:
                    # Otherwise offloading would fall back on the pinned copy from before the edit.
                    written.cpu_vis_flag = False

    # The course of a step

    def install(self, listener: Listener) -> None:
        super().install(listener)
        self.backward.looks_first = True
        self.hooks.wrap(self.model, "backward", self._model_backward)
        self.hooks.on_removal(self.commit_edits)  # An edit must still take effect after `detach`.

    def needs_own_backward(self) -> bool:
        """Gemini raises by itself on `loss.backward()`. That leaves `model.backward`, which applies no loss scale."""
        return self.scaling is not None

    def step_ended(self) -> None:
        super().step_ended()
        self._overwritten = False

    def _model_backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._manager.reuse_fp16_chunk and self.backward.arrivals:
            if self._edited:
                raise self._second_backward()
            self._overwritten = True
        return backward(*args, **kwargs)

    def _second_backward(self) -> UnsupportedError:
        return unsupported(
            self,
            "a second backward before the step, when the first has overwritten the working weights,",
            "Pass enable_gradient_accumulation=True to GeminiPlugin.",
        )

    def inspect_buffers(self) -> Event | None:
        reached = [slot for slot in self._chunks if getattr(slot.parameter, "_gemini_reduced", False)]
        if not reached:
            return None
        if self.scaling:
            fresh = self.awaits_unscaling()
        elif self.model.enable_gradient_accumulation:
            fresh = self._manager.accumulating_grads
        elif self.optimizer.clipping_flag:
            fresh = self._gradient_chunk(self._chunks[reached[0]]).l2_norm is not None
        elif self.optimizer.optim.state or not self.optimizer.param_to_range:
            return Event.LEFTOVER_FOUND
        else:
            fresh = True
        self.backward.arrivals.update(reached if fresh else ())
        return Event.GRADIENT_FOUND if fresh else None

    def _gradient_chunk(self, chunk: Any) -> Any:
        return chunk if self._manager.reuse_fp16_chunk else chunk.grad_chunk

    def _piece(self, slot: ColossalSlot, chunk: Any, scale: float = 1.0) -> Piece:
        placement = slot.placement
        values = (
            placement.in_region(self._slice(slot, chunk)) if chunk.is_gathered else placement.in_buffer(chunk.payload)
        )
        return Piece(values, placement, scale)

    def _working_copy(self, slot: ColossalSlot) -> Pieces:
        chunk = self._chunks[slot]
        # The chunk is gathered only for now, between forward and backward.
        if chunk.is_gathered and not chunk.keep_gathered:
            return (Piece(self._slice(slot, chunk), slot.region),)
        return (self._piece(slot, chunk),) if self.model.master_weights else ()

    def _slice(self, slot: ColossalSlot, gathered: Any) -> torch.Tensor:
        """The parameter's part of a gathered chunk. Its gradient and its master lie at the same offset in theirs."""
        info = self._chunks[slot].tensors_info[slot.parameter]
        values: torch.Tensor = gathered.payload[info.offset : info.end].view(slot.parameter.shape)
        return values
