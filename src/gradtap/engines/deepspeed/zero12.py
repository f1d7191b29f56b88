"""ZeRO-1 and 2: each parameter group is flattened, and cut into one equal range for each rank."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradtap.engines.deepspeed.engine import DeepSpeed, DeepSpeedSlot
from gradtap.engines.events import Event
from gradtap.engines.refusals import require_attributes, unsupported
from gradtap.kernels import measure
from gradtap.layout.pieces import Piece, Pieces
from gradtap.layout.placement import Placement

# Releases with this method record what each buffer holds between micro-batches.
_RECORDS_WINDOW = "_publish_unpublished_offload_grads"


class Zero12(DeepSpeed):
    """A gradient is the reduced range, plus under ZeRO-1 a whole local sum that the next boundary will reduce."""

    optimizer_class = "DeepSpeedZeroOptimizer"

    def __init__(self, engine: Any) -> None:
        self._has_reduced = False
        self._awaiting: dict[int, DeepSpeedSlot] = {}
        """By the parameter's id, the slots whose local sum was written and has not joined a reduction yet."""
        super().__init__(engine)

    def refuse_unknown_settings(self) -> None:
        super().refuse_unknown_settings()
        optimizer = self.optimizer
        require_attributes(self, optimizer, "averaged_gradients", "params_in_partition", "use_grad_accum_attribute")
        require_attributes(self, optimizer, "independent_gradient_partition_epilogue", "reduce_gradients")
        require_attributes(self, optimizer, "reduce_independent_p_g_buckets_and_remove_grads")
        if optimizer.use_grad_accum_attribute and optimizer.gradient_accumulation_dtype != torch.float32:
            raise unsupported(
                self, "a 16-bit grad_accum_dtype other than the model's", "Set it to fp32, or leave it out."
            )

    def optimized_parameters(self) -> Sequence[Sequence[torch.Tensor]]:
        return list(self.optimizer.bit16_groups)

    def place(self, slot: DeepSpeedSlot) -> Placement:
        if slot.at is None:
            return slot.everywhere()
        # The parameter's `_hp_mapping` would do, but is wrong under round_robin_gradients.
        flat, group = self.optimizer.bit16_groups_flat[slot.list_index], slot.data_group
        if self.optimizer.real_dp_process_group[slot.list_index].size() != group.size():
            raise unsupported(
                self,
                f"{slot.names[0]!r} in a parameter group that is sharded over other ranks than hold it",
                "Build the groups with deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer.",
            )
        offset = self.offset_in(flat, slot)
        return slot.share.placement.sharded(slot.share.data_axis, chunk=len(flat) // group.size(), offset=offset)

    def inspect_buffers(self) -> Event | None:
        optimizer = self.optimizer
        local = any(slot.at and self._local_sum(slot) is not None for slot in self.slots)
        # The optimizer counts micro-batches up from -1, also on a rank that owns nothing.
        if optimizer.micro_step_id < 0:
            return Event.GRADIENT_FOUND if local else None
        if optimizer.partition_gradients:
            # This records the state during the last backward, which the engine has moved on from.
            boundary = optimizer.is_gradient_accumulation_boundary
            self.synced = bool(boundary() if callable(boundary) else boundary)
        elif hasattr(optimizer, "ready_for_gradients"):
            # A backward raises this flag and counts, unless the flag is up already. A reduction lowers it.
            self.synced = not optimizer.ready_for_gradients
            self._has_reduced = self.synced or optimizer.micro_step_id > 0
        else:
            self.synced = not local
            self._has_reduced = self.synced or any(optimizer.averaged_gradients.values())
        return Event.GRADIENT_FOUND

    def require_readable(self) -> None:
        super().require_readable()
        if self.optimizer.partition_gradients:
            self.require_boundary(_RECORDS_WINDOW)

    def gradients(self, slots: Sequence[DeepSpeedSlot]) -> list[Pieces]:
        scale, trained = self.loss_scale(), [slot for slot in slots if slot.at]
        reduced = dict(zip(trained, self._reduced_ranges(trained), strict=True)) if self._holds_ranges() else {}
        local = not self.optimizer.partition_gradients and not self.synced
        result: list[Pieces] = []
        for slot in slots:
            pieces = [Piece(reduced[slot], slot.placement, scale)] if slot in reduced else []
            if local and slot.at and (own := self._local_sum(slot)) is not None:
                pieces.append(self.local_piece(slot, own, scale))
            result.append(pieces)
        return result

    def open_gradients(self, slots: Sequence[DeepSpeedSlot]) -> None:
        optimizer = self.optimizer
        if self._holds_ranges():
            self._open_ranges(slots)
            return
        for slot in slots:
            if self._local_sum(slot) is not None:
                continue
            if optimizer.use_grad_accum_attribute:
                slot.parameter.grad_accum = torch.zeros_like(slot.parameter, dtype=torch.float32)
            else:
                slot.parameter.grad = torch.zeros_like(slot.parameter)

    def gradients_written(self, slots: Sequence[DeepSpeedSlot]) -> None:
        super().gradients_written(slots)
        if self.optimizer.overlap_comm and not self._holds_ranges():
            self._awaiting.update({id(slot.parameter): slot for slot in slots})
        if self.synced and self.optimizer.use_grad_accum_attribute:
            # These are reduced already, but the engine would add them to a further backward once more.
            for slot in slots:
                slot.parameter.grad_accum = None

    def weights(self, slots: Sequence[DeepSpeedSlot]) -> list[Piece]:
        masters = [master.data for master in self.optimizer.single_partition_of_fp32_groups]
        return [
            Piece(
                slot.placement.in_buffer(masters[slot.list_index]) if slot.at else slot.parameter.data, slot.placement
            )
            for slot in slots
        ]

    def working_copies(self, slots: Sequence[DeepSpeedSlot]) -> list[Pieces]:
        return [(Piece(slot.parameter.data, slot.share.placement),) if slot.at else () for slot in slots]

    def clear_buffers(self) -> None:
        optimizer = self.optimizer
        optimizer.micro_step_id = -1
        optimizer.zero_grad(set_to_none=True)
        for buffers in (optimizer.averaged_gradients, getattr(optimizer, "all_grad_tensors", {})):
            buffers.update(dict.fromkeys(buffers))

    def clipped_norm(self) -> float | None:
        """This optimizer divides by the loss scale from before the step."""
        return float(self.optimizer._global_grad_norm)

    def watch_reduction(self) -> None:
        optimizer = self.optimizer
        # `coalesce_grad_reduction` gets here without `allreduce_gradients`.
        self.hooks.after(optimizer, "independent_gradient_partition_epilogue", self._reduced)
        if optimizer.overlap_comm and not optimizer.partition_gradients:
            self.hooks.wrap(optimizer, "reduce_independent_p_g_buckets_and_remove_grads", self._join_reduction)
            self.hooks.before(optimizer, "reduce_gradients", self._reduce_awaiting)

    def step_ended(self) -> None:
        super().step_ended()
        self._has_reduced = False
        self._awaiting.clear()

    def _join_reduction(self, join: Callable[..., None], parameter: torch.Tensor, group: int) -> None:
        self._awaiting.pop(id(parameter), None)
        join(parameter, group)

    def _reduce_awaiting(self) -> None:
        """With overlap_comm, ZeRO-1 reduces only what the last backward reaches, and would lose other writes."""
        for slot in sorted(self._awaiting.values(), key=lambda slot: (slot.list_index, slot.position)):
            self.optimizer.reduce_ready_partitions_and_remove_grads(slot.parameter, slot.list_index)

    def _reduced(self) -> None:
        self._has_reduced |= bool(self.ds.is_gradient_accumulation_boundary())
        super()._reduced()

    def _holds_ranges(self) -> bool:
        """Whether anything has been reduced since the last step. All ranks answer alike."""
        return bool(self.optimizer.partition_gradients or self._has_reduced or self.synced)

    def _local_sum(self, slot: DeepSpeedSlot) -> torch.Tensor | None:
        parameter: Any = slot.parameter
        own: torch.Tensor | None = parameter.grad_accum if self.optimizer.use_grad_accum_attribute else parameter.grad
        return own

    def _is_compact(self, group: int) -> bool:
        """Whether the group accumulates in one fp32 buffer, which is built when it is first needed."""
        query = getattr(self.optimizer, "_use_compact_grad_partition_buffer", None)
        return bool(query and query(group))

    def _reduced_ranges(self, slots: Sequence[DeepSpeedSlot]) -> list[torch.Tensor]:
        fragments = {group: self._fragments(group) for group in {slot.list_index for slot in slots}}
        empty = torch.zeros(0, device=self.device)
        ranges = []
        for slot in slots:
            placement = slot.placement
            fragment = fragments[slot.list_index].get(placement.buffer_start) if placement.numel else empty
            if fragment is None:
                ranges.append(torch.zeros((), device=self.device).expand(placement.numel))
            else:
                ranges.append(fragment if fragment.dim() == 1 else fragment.view(-1))
        return ranges

    def _fragments(self, group: int) -> dict[int, torch.Tensor]:
        """What this rank has of each parameter's reduced gradient, by where it begins in the rank's range."""
        optimizer = self.optimizer
        if (fragments := optimizer.averaged_gradients.get(group)) is not None:
            starts = itertools.accumulate((fragment.numel() for fragment in fragments), initial=0)
            return dict(zip(starts, fragments, strict=False))
        return self._fragments_of_wholes(group)

    def _wholes(self, group: int) -> list[torch.Tensor]:
        """Between micro-batches, the gradients of `params_in_partition`. Only this rank's range need be valid."""
        return getattr(self.optimizer, "all_grad_tensors", {}).get(group) or []

    def _fragments_of_wholes(self, group: int) -> dict[int, torch.Tensor]:
        pairs = zip(self.optimizer.params_in_partition[group], self._wholes(group), strict=False)
        by_parameter = {id(parameter): whole for parameter, whole in pairs}
        return {
            slot.placement.buffer_start: slot.placement.in_region(by_parameter[id(slot.parameter)])
            for slot in self.slots
            if id(slot.parameter) in by_parameter and slot.placement.numel
        }

    def _open_ranges(self, slots: Sequence[DeepSpeedSlot]) -> None:
        for group in {slot.list_index for slot in slots}:
            if self._is_compact(group):
                self.optimizer._get_compact_grad_partition_buffer(group)


class Zero12Offload(Zero12):
    """The step consumes a buffer on the host, with norms and an overflow flag that were computed during backward.

    Until the boundary has published a parameter there, its running sum is in a second host buffer, or with fp32
    accumulation in one on the device.
    """

    muon_marker = "_apply_muon_updates_cpu_offload"

    def refuse_unknown_settings(self) -> None:
        super().refuse_unknown_settings()
        require_attributes(self, self.optimizer, "norm_for_param_grads", "local_overflow", "reset_cpu_buffers")

    def clear_buffers(self) -> None:
        super().clear_buffers()
        self.optimizer.reset_cpu_buffers()
        for record in ("accumulated", "partition_only", "unpublished"):
            self._record(record).clear()

    def gradients_written(self, slots: Sequence[DeepSpeedSlot]) -> None:
        super().gradients_written(slots)
        if not self._holds_ranges():
            return
        optimizer, owned = self.optimizer, [slot for slot in slots if slot.placement.numel]
        ranges = self._reduced_ranges(owned)
        norms = measure.squares(ranges, torch.device("cpu")).sqrt()
        for slot, values, norm in zip(owned, ranges, norms, strict=True):
            key = optimizer.get_param_id(slot.parameter)
            optimizer.norm_for_param_grads[key] = norm
            self._record("accumulated").add(key)
            if self._on_device(slot.list_index):
                self._published(slot).copy_(values)
            elif self._is_compact(slot.list_index):
                optimizer._host_owned_compact_partitions.add(slot.list_index)
            elif key not in self._record("unpublished"):
                # A further backward then adds to the value that the step would read.
                self._record("partition_only").add(key)
        # The engine's own norms lie on the device, and are fetched together.
        known = optimizer.norm_for_param_grads.values()
        by_device = [[norm for norm in known if norm.device == device] for device in {norm.device for norm in known}]
        optimizer.local_overflow = not all(torch.stack(some).isfinite().all() for some in by_device)

    def stale_buffers(self, slot: DeepSpeedSlot) -> Sequence[torch.Tensor]:
        return () if hasattr(self.optimizer, _RECORDS_WINDOW) else (self._published(slot),)

    def _reduced_ranges(self, slots: Sequence[DeepSpeedSlot]) -> list[torch.Tensor]:
        optimizer, unpublished = self.optimizer, self._record("unpublished")
        if hasattr(optimizer, "_wait_for_offload_copies"):
            optimizer._wait_for_offload_copies()
        else:
            self.wait_for_streams()
        on_device = [slot for slot in slots if self._on_device(slot.list_index)]
        ranges = dict(zip(on_device, super()._reduced_ranges(on_device), strict=True))
        for slot in slots:
            if slot not in ranges and unpublished and optimizer.get_param_id(slot.parameter) in unpublished:
                ranges[slot] = optimizer._get_cpu_offload_accumulator_slice(slot.parameter)
        return [ranges[slot] if slot in ranges else self._published(slot) for slot in slots]

    def _open_ranges(self, slots: Sequence[DeepSpeedSlot]) -> None:
        """The published buffer is always there, and holds zeros for what has had no gradient."""

    def _published(self, slot: DeepSpeedSlot) -> torch.Tensor:
        return torch.as_tensor(
            slot.placement.in_buffer(self.optimizer.single_partition_of_fp32_groups[slot.list_index].grad)
        )

    def _on_device(self, group: int) -> bool:
        return self._is_compact(group) and self.optimizer.averaged_gradients.get(group) is not None

    def _record(self, name: str) -> set[int]:
        """One of the optimizer's sets of parameter ids; a throwaway in releases that keep none."""
        return getattr(self.optimizer, f"_offload_{name}_param_ids", set())
