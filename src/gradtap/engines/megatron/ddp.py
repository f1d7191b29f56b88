"""Megatron's DDP. Gradients accumulate in `main_grad`, a full view of this rank's tensor-parallel slice.

The optimizer copies them from there when the step begins, and only then unscales, checks and clips, so an edit of
`main_grad` needs nothing refreshed.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradtap.engines.hooks import Hooks
from gradtap.engines.megatron.buckets import Buckets, Progress
from gradtap.engines.megatron.groups import Groups
from gradtap.engines.megatron.model import Share
from gradtap.engines.megatron.optimizers import Optimizers
from gradtap.engines.megatron.slots import MegatronSlot, with_copies
from gradtap.layout.axes import Axis
from gradtap.layout.pieces import Piece, Pieces
from gradtap.layout.placement import Placement


class DdpBuckets(Buckets):
    def __init__(self, group: Any) -> None:
        self._group = group
        self.progress = Progress.LOCAL if group.grad_reduce_handle is None else Progress.STARTED

    def watch(self, hooks: Hooks) -> None:
        hooks.after(self._group, "start_grad_sync", self.started)
        hooks.after(self._group, "finish_grad_sync", self.finished)
        hooks.after(self._group, "reset", self.reset)

    def wait_for_gradients(self) -> None:
        self._wait("grad_reduce_handle")
        if self.progress is Progress.STARTED and (stream := getattr(self._group, "communication_stream", None)):
            torch.cuda.current_stream().wait_stream(stream)

    def wait_for_weights(self) -> None:
        self._wait("param_gather_handle")

    def holds_values(self) -> bool:
        # `offload_grad_buffers` frees the storage and leaves the tensors.
        buffers = [bucket.grad_data for bucket in self._group.buckets]
        return any(buffer.untyped_storage().nbytes() and buffer.any() for buffer in buffers)

    def _wait(self, name: str) -> None:
        # Some handles copy their result into place each time that they are waited for, which would undo an edit.
        if (handle := getattr(self._group, name)) is not None:
            handle.wait()
            setattr(self._group, name, _Done())


class _Done:
    def wait(self) -> None:
        """It has been waited for already."""


@dataclass(eq=False, repr=False, kw_only=True)
class DdpSlot(MegatronSlot):
    buckets: DdpBuckets | None
    master: torch.Tensor | None
    """The fp32 copy of a 16-bit weight, or of this rank's range of it."""

    def buffer(self) -> torch.Tensor:
        parameter: Any = self.parameter
        # A gradient that accumulates in fp32 on its own moves into the bucket, and comes back when that has finished.
        in_bucket = getattr(parameter, "main_grad_copy_in_grad_buffer", None)
        buffer: torch.Tensor = parameter.main_grad
        return in_bucket if in_bucket is not None and self.progress is Progress.STARTED else buffer

    def written(self) -> None:
        """Outside its own range a rank keeps leftovers of its local sum, which a second reduction would pick up."""
        if self.placement.flat and self.progress is not Progress.LOCAL:
            flat, start = self.buffer().view(-1), self.placement.start
            flat[:start].zero_()
            flat[start + self.placement.numel :].zero_()

    def weight(self) -> Piece:
        if self.buckets:
            self.buckets.wait_for_weights()
        tensor = self.placement.in_region(self.parameter.data) if self.master is None else self.master.data
        return Piece(tensor, self.placement)

    def working_copies(self) -> Pieces:
        if self.master is None and self.placement.flat is None:
            return ()
        return (Piece(self.parameter.data, self.share.region),)


def ddp_slots(chunk: Any, shares: Iterable[Share], groups: Groups, optimizers: Optimizers) -> Iterator[DdpSlot]:
    buckets = {group: DdpBuckets(group) for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups)}
    buffers = {
        parameter: buffer
        for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers)
        for parameter in buffer.param_index_map
    }
    for share in shares:
        found, parameter = share.found, share.found.parameter
        yield DdpSlot(
            tuple(found.names),
            parameter,
            tuple(found.sites),
            with_copies(_reduced(share, chunk, buffers.get(parameter), optimizers.owners.get(parameter)), share),
            share=share,
            buckets=buckets.get(chunk.param_to_bucket_group.get(parameter)),
            # An expert has heard from the batches of all data-parallel ranks, so it too is divided by their number.
            local_layout=(with_copies(share.region, share).summed(share.data_axis), groups.data.size()),
            master=optimizers.masters.get(parameter),
        )


def _reduced(share: Share, chunk: Any, buffer: Any, owner: int | None) -> Placement:
    """What this rank's optimizer consumes of the region."""
    region, parameter, config = share.region, share.found.parameter, chunk.ddp_config
    if owner is not None:  # A layer-wise optimizer steps the whole region on one rank, which is a flat split too.
        return region.sharded(share.data_axis, chunk=max(region.numel, 1), offset=owner * region.numel)
    if buffer is None or not config.use_distributed_optimizer:
        return region.replicated(share.data_axis)
    start, _, index = buffer.param_index_map[parameter]
    bucket, owners = buffer.buckets[index], Axis.of("data", buffer.data_parallel_group)
    instances = chunk.inter_dist_opt_group if config.num_distributed_optimizer_instances > 1 else None
    ranges = region.sharded(owners, chunk=bucket.grad_data.numel() // owners.size, offset=start - bucket.offset)
    return ranges.replicated(Axis.of("data", instances))
