"""Megatron-FSDP. A bucket has flat buffers for gradients, masters and weights, which are all cut at the same places.

Each backward reduces into this rank's range of the gradients. `finish_grad_sync` then makes that range the `.grad` of
the master, as a view, or as a copy if the two differ in dtype.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradtap.engines.hooks import Hooks
from gradtap.engines.leaves import current_task
from gradtap.engines.megatron.buckets import Buckets, Progress
from gradtap.engines.megatron.groups import Groups
from gradtap.engines.megatron.model import Share
from gradtap.engines.megatron.slots import MegatronSlot, with_copies
from gradtap.internals import DTensor
from gradtap.layout.axes import Axis
from gradtap.layout.pieces import Piece, Pieces


class FsdpBucket(Buckets):
    def __init__(self, fsdp: Any, number: int, siblings: dict[int, FsdpBucket]) -> None:
        self._fsdp, self._number, self._siblings = fsdp, number, siblings
        self._started_in: int | None = None

    def watch(self, hooks: Hooks) -> None:
        if self._number == next(iter(self._siblings)):  # One set of hooks serves all of the model's buckets.
            buffers = self._fsdp.param_and_grad_buffer
            hooks.wrap(self._fsdp.grad_reduce_pipeline, "_bucket_group_gradient_reduce", self._reduce)
            hooks.after(buffers, "update_main_grads", self._finish_all)
            hooks.after(buffers, "zero_grad", self._reset_all)

    def wait_for_gradients(self) -> None:
        if self._fsdp.grad_reduce_pipeline.grad_reduce_queue:
            self._fsdp.grad_reduce_pipeline.wait_for_previous_grad_reduce(0)

    def holds_values(self) -> bool:
        return bool(self._fsdp.param_and_grad_buffer.parameter_groups[self._number].main_grad_buffer.data.any())

    def reopen(self) -> None:
        # FSDP's hook on a parameter runs before gradtap's, and has reduced the bucket if that was its last one.
        if self._started_in != current_task():
            super().reopen()

    def started(self) -> None:
        self.progress, self.cleared = Progress.STARTED, False
        self._started_in = current_task()

    def _reduce(self, reduce: Callable[..., bool], numbers: Sequence[int], **options: bool) -> bool:
        result = reduce(numbers, **options)
        is_complete = options.get("outer_fsdp_group_grad_reduce") or not self._fsdp.dist_index.use_hybrid_fsdp
        for bucket in filter(None, map(self._siblings.get, numbers)):
            if is_complete:
                bucket.started()
            else:
                bucket.reopen()
        return result

    def _finish_all(self) -> None:
        is_alone = self._fsdp.dist_index.get_dp_group().size() == 1  # FSDP may then leave the reduction out.
        for bucket in self._siblings.values():
            if is_alone:
                bucket.started()
            bucket.finished()

    def _reset_all(self) -> None:
        for bucket in self._siblings.values():
            bucket.reset()


@dataclass(eq=False, repr=False, kw_only=True)
class FsdpSlot(MegatronSlot):
    fsdp: Any
    bucket: Any
    """FSDP's record of the parameters that share buffers with this one."""
    master: Any
    """What the optimizer steps: a DTensor around this rank's range."""

    def buffer(self) -> torch.Tensor:
        if self.progress >= Progress.FINISHED and self.master.grad is not None:
            consumed: torch.Tensor = DTensor.local(self.master.grad).detach()
            return consumed
        return self._range(self.bucket.main_grad_buffer)

    def written(self) -> None:
        consumed, accumulated = self.buffer(), self._range(self.bucket.main_grad_buffer)
        if consumed.dtype != accumulated.dtype:
            accumulated.copy_(consumed.view(-1))

    def weight(self) -> Piece:
        return Piece(self._range(self.bucket.main_weight_buffer or self.bucket.model_weight_buffer), self.placement)

    def working_copies(self) -> Pieces:
        """The step ends by gathering weights for the next forward, so the whole region may be live too."""
        gathering, number = self.fsdp.all_gather_pipeline, self.fsdp.param_and_grad_buffer.param_to_param_group
        gathering.wait_bucket_ready(number[self.parameter], False, empty_ok=True)
        status = gathering.bucket_status[gathering.get_bucket_key(number[self.parameter], False)]
        copies = [Piece(self.parameter.data, self.share.region)] if status.name == "READY_TO_USE" else []
        if self.bucket.main_weight_buffer:
            copies.append(Piece(self._range(self.bucket.model_weight_buffer), self.placement))
        return copies

    def _range(self, buffer: Any) -> torch.Tensor:
        values: torch.Tensor = buffer.get_item(buffer.param_idx[self.parameter], only_shard=True)
        return values


def fsdp_slots(chunk: Any, shares: Iterable[Share], groups: Groups) -> Iterator[FsdpSlot]:
    fsdp, buffers = chunk.module, chunk.param_and_grad_buffer
    masters = {master.orig_param: master for _, master in buffers.optimizer_named_parameters}
    replicas = Axis.of("data", fsdp.dist_index.get_outer_fsdp_group() if fsdp.dist_index.use_hybrid_fsdp else None)
    buckets: dict[int, FsdpBucket] = {}
    for share in shares:
        found, parameter = share.found, share.found.parameter
        bucket = buffers.parameter_groups[number := buffers.param_to_param_group[parameter]]
        if bucket.requires_grad and number not in buckets:
            buckets[number] = FsdpBucket(fsdp, number, buckets)
        buffer = bucket.main_grad_buffer or bucket.model_weight_buffer
        offset = buffer.item_index_map[buffer.param_idx[parameter]].global_data_index
        owners = Axis.of("data", buffer.data_parallel_group)
        ranges = share.region.sharded(owners, chunk=buffer.shard_bucket_index.size, offset=offset)
        if owners.size == 1:  # Such a buffer accumulates undivided gradients, as DDP's does.
            local_layout = with_copies(share.region, share).summed(replicas), groups.data.size()
        else:  # Each backward has reduced and divided, and only HSDP's replicas wait for the last one.
            is_averaged = chunk.ddp_config.average_in_collective
            local_layout = with_copies(ranges, share).summed(replicas), replicas.size if is_averaged else 1
        yield FsdpSlot(
            tuple(found.names),
            parameter,
            tuple(found.sites),
            with_copies(ranges.replicated(replicas), share),
            share=share,
            buckets=buckets.get(number),
            local_layout=local_layout,
            fsdp=fsdp,
            bucket=bucket,
            master=masters[parameter],
        )
