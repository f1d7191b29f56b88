"""Gemini: parameters lie end to end in chunks, and a chunk is either cut into one range a rank or kept whole.

A parameter is a view of a chunk whose storage is freed while it is sharded. Reading or formatting one then crashes the
process, so every value here comes from a chunk's payload.
"""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from gradtap.engines.colossalai.engine import Colossal
from gradtap.engines.colossalai.parallel import ColossalSlot, Mesh
from gradtap.errors import UnsupportedError
from gradtap.kernels import measure
from gradtap.layout.catalog import Slot
from gradtap.layout.pieces import Piece, Pieces
from gradtap.step.phase import Phase


class Gemini(Colossal):
    """With master weights and no accumulation, the gradient takes the place of the working weights in their chunk."""

    name = "ColossalAI Gemini"

    def __init__(self, model: Any, optimizer: Any) -> None:
        self._manager = model.chunk_manager
        groups = tuple(group for group in (model.extra_dp_group, model.zero_group) if group is not None)
        super().__init__(model, optimizer, Mesh(groups), optimizer.mix_precision_mixin)
        self._chunks: dict[Slot, Any] = {}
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
        self._prove_phase()

    def optimized_parameters(self) -> Iterable[Iterable[torch.Tensor]]:
        real = self.optimizer.id_to_real_params
        return [[real[key] for key in group["params"]] for group in self.optimizer.param_groups_backup]

    def refuse_unknown_settings(self) -> None:
        model: Any = self.model
        if model.gemini_manager.policy_name != "static":
            raise self.unsupported(f"placement_policy={model.gemini_manager.policy_name!r}", 'Use "static".')
        if getattr(self._manager, "fp8_communication", False) or len(getattr(model, "hooks", ())) > 1:
            raise self.unsupported("fp8")
        if self.optimizer.tp_size > 1:
            raise self.unsupported("tp_size", "Use HybridParallelPlugin for tensor parallelism.")

    # Gradients

    def has_gradients(self) -> bool:
        return True  # zero_grad() leaves the chunks as they are

    def require_gradient(self) -> None:
        super().require_gradient()
        if self._overwritten:
            raise self._second_backward()
        if missed := next((slot for slot in self._chunks if slot not in self.arrivals), None):
            raise self.unsupported(
                f"a trainable parameter that backward does not reach ({missed.names[0]!r})",
                "Gemini takes whatever its chunk holds for its gradient. Freeze it before booster.boost.",
            )

    def gradients(self, slots: Sequence[Any]) -> list[Pieces]:
        scale = self.loss_scale()
        return [
            (self._piece(slot, self._gradient_chunk(self._chunks[slot]), scale),) if slot in self._chunks else ()
            for slot in slots
        ]

    def require_editable(self, slots: Sequence[Slot]) -> None:
        self.require_optimized([slot for slot in slots if slot not in self._chunks])

    def open_gradients(self, slots: Sequence[Slot]) -> None:
        """Every chunk has its gradient, or `require_gradient` has raised."""

    def gradients_written(self, slots: Sequence[Slot]) -> None:
        self._edited = True

    def prepare_step(self) -> None:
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

    def weights(self, slots: Sequence[Any]) -> list[Piece]:
        model: Any = self.model
        for work in model.gemini_manager.async_works.values():  # chunks that forward has prefetched
            work.wait()
        return [
            self._piece(slot, chunk.paired_chunk if model.master_weights else chunk)
            if (chunk := self._chunks.get(slot)) is not None
            else Piece(slot.placement.in_region(slot.parameter.data), slot.placement)
            for slot in slots
        ]

    def working_copies(self, slots: Sequence[Any]) -> list[Pieces]:
        if self._manager.reuse_fp16_chunk and (self.phase is Phase.GRADIENT or self.listener.began):
            return [()] * len(slots)  # the chunks hold the gradient, and the step will fill them from the masters
        if self._manager.reuse_fp16_chunk and self.phase is Phase.UNPROVEN:
            raise self.unsupported(
                "editing weights while a chunk may hold either them or a gradient",
                "Attach before the first backward, or edit after the next step.",
            )
        return [self._working_copy(slot) if slot in self._chunks else () for slot in slots]

    def weights_written(self, slots: Sequence[Slot]) -> None:
        for chunk in {self._chunks[slot] for slot in slots if slot in self._chunks}:
            for written in filter(None, (chunk, chunk.paired_chunk)):
                if written.payload is not written.cpu_shard:
                    written.cpu_vis_flag = False  # or offloading would fall back on the pinned copy from before

    # The course of a step

    def watch_backward(self) -> None:
        super().watch_backward()
        self.hooks.wrap(self.model, "backward", self._model_backward)
        self.hooks.add(types.SimpleNamespace(remove=self.prepare_step))  # an edit must outlast `detach`

    def needs_own_backward(self) -> bool:
        """Gemini raises by itself on `loss.backward()`. That leaves `model.backward`, which applies no loss scale."""
        return self.scaling is not None

    def note_step(self) -> None:
        super().note_step()
        self._overwritten = False

    def _model_backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._manager.reuse_fp16_chunk and self.arrivals:
            if self._edited:
                raise self._second_backward()
            self._overwritten = True
        return backward(*args, **kwargs)

    def _second_backward(self) -> UnsupportedError:
        return self.unsupported(
            "a second backward before the step, when the first has overwritten the working weights,",
            "Pass enable_gradient_accumulation=True to GeminiPlugin.",
        )

    def _prove_phase(self) -> None:
        reached = [slot for slot in self._chunks if getattr(slot.parameter, "_gemini_reduced", False)]
        if not reached:
            return
        if self.scaling:
            fresh = self.awaits_unscaling()
        elif self.model.enable_gradient_accumulation:
            fresh = self._manager.accumulating_grads
        elif self.optimizer.clipping_flag:
            fresh = self._gradient_chunk(self._chunks[reached[0]]).l2_norm is not None
        elif self.optimizer.optim.state or not self.optimizer.param_to_range:
            self.phase = Phase.UNPROVEN
            return
        else:
            fresh = True
        self.phase = Phase.GRADIENT if fresh else Phase.IDLE
        self.arrivals = dict.fromkeys(reached if fresh else (), 1)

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
        if chunk.is_gathered and not chunk.keep_gathered:  # for now, between forward and backward
            return (Piece(self._slice(slot, chunk), slot.region),)
        return (self._piece(slot, chunk),) if self.model.master_weights else ()

    def _slice(self, slot: Slot, gathered: Any) -> torch.Tensor:
        """The parameter's part of a gathered chunk. Its gradient and its master lie at the same offset in theirs."""
        info = self._chunks[slot].tensors_info[slot.parameter]
        values: torch.Tensor = gathered.payload[info.offset : info.end].view(slot.parameter.shape)
        return values
