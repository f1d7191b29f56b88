"""ZeRO-1 and 2, alone or inside `HybridParallelPlugin`: each parameter is padded, and cut into one range a rank."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from gradtap.engines.colossalai.engine import Colossal
from gradtap.engines.colossalai.parallel import ColossalSlot, Mesh
from gradtap.engines.events import Event, Listener
from gradtap.engines.refusals import unsupported
from gradtap.layout.pieces import Piece, Pieces


class Zero(Colossal):
    """A gradient is this rank's range in the engine's store, plus after `no_sync` a whole local sum in `.grad`."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        hybrid = "hybrid " if hasattr(model, "shard_config") else ""
        self.name = f"ColossalAI {hybrid}ZeRO-{2 if optimizer._partition_grads else 1}"
        groups, self._store = next(iter(optimizer.pg_to_grad_store.items()))
        mesh = Mesh(groups if isinstance(groups, tuple) else (groups,), getattr(optimizer, "tp_pg", None))
        super().__init__(model, optimizer, mesh, optimizer.mixed_precision_mixin)
        self._groups = {id(p): index for index, some in optimizer._working_param_groups.items() for p in some}
        self._trainable = {slot for slot in self.slots if slot.parameter.requires_grad}
        for slot in self.slots:
            if slot.group:
                slot.placement = slot.region.sharded(*mesh.data_axes, chunk=self._chunk(slot))

    def optimized_parameters(self) -> Iterable[Iterable[torch.Tensor]]:
        return list(self.optimizer._working_param_groups.values())

    def refuse_unknown_settings(self) -> None:
        super().refuse_unknown_settings()
        if len(self.optimizer.pg_to_grad_store) > 1:
            raise unsupported(
                self,
                "a process group for each kind of parameter, as for experts,",
                "Leave out pg_to_param_list, so that all parameters are sharded over one group.",
            )

    def max_norm(self) -> float:
        return float(self.optimizer._clip_grad_norm)

    def reduced_in(self) -> list[torch.dtype]:
        return list(filter(None, [self.optimizer._communication_dtype]))

    def gradients(self, slots: Sequence[ColossalSlot]) -> list[Pieces]:
        scale = self.loss_scale()
        return [self._pieces(slot, scale) if slot.group else () for slot in slots]

    def has_gradients(self) -> bool:
        return any(
            self._range(slot) is not None or slot.parameter.grad is not None for slot in self.slots if slot.group
        )

    def require_editable(self, slots: Sequence[ColossalSlot]) -> None:
        self.require_optimized(slots)

    def open_gradients(self, slots: Sequence[ColossalSlot]) -> None:
        """Always in the store: with overlap, what is in `.grad` is reduced only if the last backward reaches it."""
        # ZeRO-1 keeps every rank's range, not only its own.
        count = 1 if self.optimizer._partition_grads else self.mesh.data_size
        for slot in slots:
            if self._range(slot) is None:
                key = id(slot.parameter)
                for zeros in slot.parameter.data.new_zeros(count, self._chunk(slot)).unbind():
                    self._store.append_gradients_by_param_id(zeros, self._groups[key], key)

    def gradients_written(self, slots: Sequence[ColossalSlot]) -> None:
        for slot in slots:
            if self.synced:
                # This local gradient was left out of the reduction, and so of the value that was edited.
                slot.parameter.grad = None
            if (values := self._range(slot)) is not None and len(values) > slot.placement.numel:
                values[slot.placement.numel :] = 0  # The engine would find a NaN in the padding, which no edit reaches.

    def weights(self, slots: Sequence[ColossalSlot]) -> list[Piece]:
        self._wait_for_weights()
        masters = self.optimizer.working_to_master_param
        return [
            Piece(slot.placement.in_buffer(masters[id(slot.parameter)].data), slot.placement)
            if slot.group
            else Piece(slot.placement.in_region(slot.parameter.data), slot.placement)
            for slot in slots
        ]

    def working_copies(self, slots: Sequence[ColossalSlot]) -> list[Pieces]:
        self._wait_for_weights()
        return [
            (Piece(slot.region.in_region(slot.parameter.data), slot.region),) if slot.group else () for slot in slots
        ]

    def parameters_changed(self) -> None:
        """A parameter that is frozen later merely gets no more gradients."""
        if self.pipelined or any(slot.parameter.requires_grad and slot not in self._trainable for slot in self.slots):
            super().parameters_changed()

    def install(self, listener: Listener) -> None:
        super().install(listener)
        self.hooks.wrap(self.optimizer, "_add_to_bucket", _unless_withheld)
        if self.pipelined:
            self.hooks.after(self.optimizer, "sync_dp_grads", self._pipeline_reduced)

    def backward_ended(self) -> None:
        self.synced = bool(self.optimizer.require_grad_sync)

    def ignores_step(self) -> bool:
        return not self.optimizer.require_grad_sync  # The backward ran inside no_sync.

    def _pipeline_reduced(self) -> None:
        self.synced = True
        if self.device.type != "cpu":  # Unlike the engine's backward, this call leaves its side stream running.
            torch.get_device_module(self.device).synchronize()

    def _chunk(self, slot: ColossalSlot) -> int:
        """The length of each rank's range. It is cut from the slice with its padded vocabulary."""
        return -(-slot.parameter.numel() // self.mesh.data_size)

    def _range(self, slot: ColossalSlot) -> torch.Tensor | None:
        values = self._store.get_working_grad_by_param_id(id(slot.parameter))
        return None if values is None else values.data

    def _pieces(self, slot: ColossalSlot, scale: float) -> Pieces:
        pieces = []
        if (values := self._range(slot)) is not None:
            piece = Piece(slot.placement.in_buffer(values), slot.placement, scale)
            if not self.synced and not self.pipelined and slot.partial_over:
                # Outside a pipeline, it is the store that the engine sums over the parts of the sequence.
                piece = dataclasses.replace(piece, placement=slot.placement.summed(*slot.partial_over))
            pieces.append(piece)
        if not self.synced and slot.parameter.grad is not None:
            pieces.append(slot.local_sum(slot.parameter.grad, self.mesh, scale))
        return pieces

    def _wait_for_weights(self) -> None:
        if getattr(self.optimizer, "_overlap_allgather", False):
            self.optimizer._force_wait_all_gather()

    def inspect_buffers(self) -> Event | None:
        optimizer = self.optimizer
        if not self.has_gradients():
            return None
        local = any(slot.group and slot.parameter.grad is not None for slot in self.slots)
        stored = any(slot.group and self._range(slot) is not None for slot in self.slots)
        # The engine's own backward leaves no bucket half full, and under ZeRO-2 nothing in `.grad`.
        waiting = any(bucket.num_elements_in_bucket() for bucket in optimizer.pg_to_bucket_store.values())
        unscaled = local and not stored and self.scaling is not None and not self.awaits_unscaling()
        self.bare = waiting or unscaled or (local and optimizer._partition_grads)
        self.synced = not local
        # The store outlives the step, which is also the first to make the buckets for its all-gather.
        fresh = self.bare or not stored or self.awaits_unscaling() or not hasattr(optimizer, "pg_to_tensor_bucket")
        return Event.GRADIENT_FOUND if fresh else Event.LEFTOVER_FOUND


def _unless_withheld(add: Callable[..., None], parameter: torch.Tensor, *args: Any) -> None:
    """The engine's hook also fires for a weight whose gradient will come late, and its reduction would fail on None."""
    if parameter.grad is not None:
        add(parameter, *args)
