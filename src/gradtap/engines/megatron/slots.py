"""Where a parameter's gradient and weights lie on this rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from gradtap.engines.megatron.buckets import Buckets, Progress
from gradtap.engines.megatron.model import Share
from gradtap.layout.axes import Axis
from gradtap.layout.catalog import Slot
from gradtap.layout.pieces import Piece, Pieces
from gradtap.layout.placement import Placement


@dataclass(eq=False, repr=False, kw_only=True)
class MegatronSlot(Slot):
    share: Share
    data_axis: Axis
    buckets: Buckets | None
    """None if the parameter is frozen."""
    master: torch.Tensor | None = None
    """The fp32 copy of a 16-bit weight, or of this rank's range of it."""
    _layouts: dict[Progress, tuple[Placement, int]] = field(default_factory=dict)

    @property
    def progress(self) -> Progress:
        return self.buckets.progress if self.buckets else Progress.FINALIZED

    @property
    def main_grad(self) -> torch.Tensor:
        gradient: torch.Tensor = self.parameter.main_grad  # type: ignore[attr-defined]
        return gradient

    @property
    def is_partial(self) -> bool:
        """Whether model-parallel ranks each compute only a part of the gradient."""
        return self.share.across_tensor.partial or self.share.across_stages.partial

    def gradient(self, scale: float) -> Piece:
        if self.buckets:
            self.buckets.wait_for_gradients()
        if (progress := self.progress) not in self._layouts:
            self._layouts[progress] = self._layout(progress)
        placement, divisor = self._layouts[progress]
        return Piece(placement.in_region(self.main_grad), placement, scale * divisor)

    def contribution(self, gradient: torch.Tensor) -> Piece:
        placement, divisor = self.share.region, 1
        for some in (self.share.across_tensor, self.share.across_stages):
            placement = placement.summed(some.axis) if some.partial else placement.replicated(some.axis)
            divisor *= some.divisor if some.partial else 1
        return Piece(placement.in_region(gradient.detach()), placement, divisor)

    def clear_foreign_ranges(self) -> None:
        """Outside its own range a rank keeps leftovers of its local sum, which a second reduction would pick up."""
        if self.placement.flat and self.progress is not Progress.LOCAL:
            flat, start = self.main_grad.view(-1), self.placement.start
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

    def _layout(self, progress: Progress) -> tuple[Placement, int]:
        """The placement, and what the sum of its addends is still to be divided by."""
        if progress is Progress.FINALIZED:
            return self.placement, 1
        placement, divisor = self.placement, 1
        copies = self.share.across_tensor, self.share.across_stages
        if progress is Progress.LOCAL:
            placement = self.share.region.replicated(*(some.axis for some in copies)).summed(self.data_axis)
            divisor = self.data_axis.size
        for some in copies:
            if some.partial:
                placement, divisor = placement.summed(some.axis), divisor * some.divisor
        return placement, divisor


def final_placement(share: Share, chunk: Any) -> Placement:
    """Where the gradient lies after `finalize_model_grads`, and with it the most precise copy of the weight."""
    placement, parameter, replicas = share.region, share.found.parameter, chunk.dp_cp_group
    buffer = next((buffer for buffer in chunk.buffers if parameter in buffer.param_index_map), None)
    if buffer is not None and chunk.ddp_config.use_distributed_optimizer:
        start, _, index = buffer.param_index_map[parameter]
        bucket, owners = buffer.buckets[index], Axis.of("data", buffer.data_parallel_group)
        size = bucket.grad_data.numel() // owners.size
        placement = placement.sharded(owners, chunk=size, offset=start - bucket.offset)
        replicas = chunk.inter_dist_opt_group if chunk.ddp_config.num_distributed_optimizer_instances > 1 else None
    return placement.replicated(Axis.of("data", replicas), share.across_tensor.axis, share.across_stages.axis)
