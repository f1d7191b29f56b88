"""ZeRO-3: each parameter is padded, and cut into one chunk for each rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradtap.engines.deepspeed.engine import DeepSpeed, DeepSpeedSlot
from gradtap.engines.events import Event, Listener
from gradtap.engines.refusals import require_attributes, unsupported
from gradtap.engines.state import Record, records_of
from gradtap.kernels import measure
from gradtap.layout.axes import Axis
from gradtap.layout.pieces import Piece, Pieces
from gradtap.layout.placement import Placement

_PARTITIONS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"

# Releases with this method record which partitions have been written since the last step. The others are stale.
_RECORDS_WINDOW = "_fill_missing_grad_partitions"


class Zero3(DeepSpeed):
    """Every backward reduces into one buffer. With offload, the boundary copies it to a second, for the step."""

    optimizer_class = "DeepSpeedZeroOptimizer_Stage3"
    muon_marker = "_apply_muon_to_accumulated_grads"

    def refuse_unknown_settings(self) -> None:
        super().refuse_unknown_settings()
        optimizer = self.optimizer
        require_attributes(self, optimizer, _PARTITIONS, "grad_position", "sub_group_to_group_id", "swap_optimizer")
        require_attributes(self, optimizer, "independent_gradient_partition_epilogue")
        if optimizer.swap_optimizer or optimizer.params_in_nvme_and_cpu:
            raise unsupported(self, "offload to NVMe", 'Offload to "cpu".')
        if optimizer.zero_quantized_nontrainable_weights:
            raise unsupported(self, "zero_quantized_nontrainable_weights", "Set it to false.")

    def optimized_parameters(self) -> Sequence[Sequence[torch.Tensor]]:
        return list(self.optimizer.fp16_groups)

    def group_index(self, list_index: int) -> int:
        return int(self.optimizer.sub_group_to_group_id[list_index])

    def place(self, slot: DeepSpeedSlot) -> Placement:
        parameter: Any = slot.parameter
        if not hasattr(parameter, "ds_tensor"):
            return slot.everywhere()
        group = parameter.ds_process_group or slot.data_group
        return slot.share.placement.sharded(Axis.of("data", group), chunk=parameter.ds_tensor.ds_numel)

    def inspect_buffers(self) -> Event | None:
        optimizer = self.optimizer
        if not hasattr(optimizer, _RECORDS_WINDOW):
            return Event.GRADIENT_FOUND if optimizer.micro_step_id > 0 else None
        # The next forward turns the flag into a count.
        begun = optimizer._epilogue_ran_this_backward or optimizer.micro_step_id > 0
        return Event.GRADIENT_FOUND if begun else None

    def require_readable(self) -> None:
        super().require_readable()
        if self.ds.gradient_accumulation_steps() > 1:
            self.require_boundary(_RECORDS_WINDOW)

    def gradients(self, slots: Sequence[DeepSpeedSlot]) -> list[Pieces]:
        scale = self.loss_scale()
        written = getattr(self.optimizer, "_offload_boundary_param_ids", None)
        partition = self._partitions()
        result: list[Pieces] = []
        for slot in slots:
            if slot.at is None:
                result.append(())
            elif written is None or slot.parameter.ds_id in written:
                result.append((Piece(partition(slot), slot.placement, scale),))
            else:
                zeros = torch.zeros((), device=self.device).expand(slot.placement.numel)
                result.append((Piece(zeros, slot.placement, scale),))
        return result

    def open_gradients(self, slots: Sequence[DeepSpeedSlot]) -> None:
        written = getattr(self.optimizer, "_offload_boundary_param_ids", None)
        for slot in slots:
            # The optimizer compares the record's length with the number of partitions that hold real elements.
            if written is not None and slot.placement.numel and slot.parameter.ds_id not in written:
                getattr(self.optimizer, _PARTITIONS)[slot.parameter.ds_id].zero_()
                written.add(slot.parameter.ds_id)

    def gradients_written(self, slots: Sequence[DeepSpeedSlot]) -> None:
        super().gradients_written(slots)
        optimizer = self.optimizer
        if not optimizer.offload_optimizer:
            return
        # Before the boundary this is redundant, and harmless: the optimizer copies what it has not copied itself.
        owned = [slot for slot in slots if slot.placement.numel]
        partitions = [self._partition(slot) for slot in owned]
        norms = measure.squares(partitions, self.device).sqrt()
        for slot, partition, norm in zip(owned, partitions, norms, strict=True):
            self._in_flat(slot, optimizer.fp32_partitioned_groups_flat[slot.list_index].grad).copy_(partition)
            optimizer.norm_for_param_grads[optimizer.get_param_id(slot.parameter)] = norm

    def stale_buffers(self, slot: DeepSpeedSlot) -> Sequence[torch.Tensor]:
        optimizer = self.optimizer
        if hasattr(optimizer, _RECORDS_WINDOW):
            return ()
        if not optimizer.offload_optimizer:
            return (self._partition(slot),)
        return self._partition(slot), self._in_flat(slot, optimizer.fp32_partitioned_groups_flat[slot.list_index].grad)

    def install(self, listener: Listener) -> None:
        super().install(listener)
        if hasattr(self.optimizer, _RECORDS_WINDOW):  # The others would still step on it.
            self.watch_clearing(self.optimizer)

    def watch_reduction(self) -> None:
        self.hooks.after(self.optimizer, "independent_gradient_partition_epilogue", self._reduced)

    def weights(self, slots: Sequence[DeepSpeedSlot]) -> list[Piece]:
        masters = [master.data for master in self.optimizer.fp32_partitioned_groups_flat]
        return [
            Piece(self._in_flat(slot, masters[slot.list_index]) if slot.at else self._working(slot), slot.placement)
            for slot in slots
        ]

    def state_records(self) -> list[Record]:
        backup = getattr(self.optimizer, "backup_optimizer", None)  # It steps what a partial offload leaves behind.
        return records_of([*self.torch_optimizers(), *filter(None, [backup])])

    def weights_written(self, slots: Sequence[DeepSpeedSlot]) -> None:
        super().weights_written(slots)
        self.wait_for_streams()  # The next forward gathers on a stream that does not wait for the current one.

    def working_copies(self, slots: Sequence[DeepSpeedSlot]) -> list[Pieces]:
        self.wait_for_streams()  # A gather that was queued earlier may still be reading the partitions.
        result: list[Pieces] = []
        for slot in slots:
            parameter, whole = slot.parameter, slot.share.placement
            copies = [Piece(self._working(slot), slot.placement)] if slot.at else []
            status = getattr(parameter, "ds_status", None)
            if status is not None and status.name == "INFLIGHT":
                raise unsupported(
                    self, f"editing {slot.names[0]!r} while it is being prefetched", "Edit after backward."
                )
            # ZeRO-3 keeps small parameters gathered, so they have a whole copy too.
            if status is not None and status.name == "AVAILABLE":
                copies.append(Piece(parameter.data, whole))
            # With hpZ, each node holds a secondary partition of the weights.
            if (secondary := getattr(parameter, "ds_secondary_tensor", None)) is not None:
                group = parameter.ds_zero_param_process_group
                placement = whole.sharded(Axis.of("data", group), chunk=secondary.numel())
                copies.append(Piece(placement.in_buffer(secondary.data), placement))
            result.append(copies)
        return result

    def clear_buffers(self) -> None:
        optimizer = self.optimizer
        optimizer.zero_grad(set_to_none=True)
        if optimizer.offload_optimizer:
            optimizer.reset_cpu_buffers()
        else:
            optimizer.averaged_gradients = {}

    def _partition(self, slot: DeepSpeedSlot) -> torch.Tensor:
        return self._partitions()(slot)

    def _partitions(self) -> Callable[[DeepSpeedSlot], torch.Tensor]:
        """What finds a slot's partition of the gradient. The optimizer is asked once for any number of slots."""
        optimizer = self.optimizer
        partitions, set_by_user = getattr(optimizer, _PARTITIONS), getattr(optimizer, "_offload_grad_set_param_ids", ())

        def find(slot: DeepSpeedSlot) -> torch.Tensor:
            if (key := slot.parameter.ds_id) in set_by_user:  # `safe_set_full_grad` wrote to the step's buffer alone.
                return self._in_flat(slot, optimizer.fp32_partitioned_groups_flat[slot.list_index].grad)
            partition: torch.Tensor = partitions[key]
            return partition if partition.numel() == slot.placement.numel else partition[: slot.placement.numel]

        return find

    def _in_flat(self, slot: DeepSpeedSlot, flat: torch.Tensor) -> torch.Tensor:
        _, offset, _ = self.optimizer.grad_position[self.optimizer.get_param_id(slot.parameter)]
        return flat[offset : offset + slot.placement.numel]

    def _working(self, slot: DeepSpeedSlot) -> torch.Tensor:
        parameter = slot.parameter
        working: torch.Tensor = (
            parameter.ds_tensor.data[: slot.placement.numel] if slot.placement.flat else parameter.data
        )
        return working
