"""Where a parameter's gradient lies on this rank as the reduction proceeds. DDP and FSDP each supply the buffers."""

from __future__ import annotations

from abc import ABC, abstractmethod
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
class MegatronSlot(Slot, ABC):
    """Its `placement` says where the gradient lies after `finalize_model_grads`, and with it the master weight."""

    share: Share
    buckets: Buckets | None
    """None if the parameter is frozen."""
    local_layout: tuple[Placement, int]
    """Where the gradient lies while it is `LOCAL`, and what the reduction will divide the sum by."""
    scaler: Any = None
    """Under fp16: the loss scaler of the optimizer that steps it."""
    _layouts: dict[Progress, tuple[Placement, int]] = field(default_factory=dict)

    @abstractmethod
    def buffer(self) -> torch.Tensor:
        """What holds the gradient now: the whole region, or just this rank's flat range of it."""

    @abstractmethod
    def written(self) -> None:
        """After an edit: bring in line what a second backward would add to."""

    @abstractmethod
    def weight(self) -> Piece:
        """This rank's piece of the most precise copy."""

    @abstractmethod
    def working_copies(self) -> Pieces:
        """The other live copies."""

    @property
    def local_name(self) -> str:
        return self.share.local_name

    @property
    def progress(self) -> Progress:
        return self.buckets.progress if self.buckets else Progress.FINALIZED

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
        buffer = self.buffer()
        if buffer.numel() != placement.numel:
            buffer = placement.in_region(buffer)
        elif not placement.flat and buffer.shape != placement.region:
            buffer = buffer.view(placement.region)
        return Piece(buffer, placement, scale * divisor)

    def contribution(self, gradient: torch.Tensor, context: Axis, divisor: int) -> Piece:
        """The ranks along `context` compute the rest of it, from the other parts of the same samples."""
        placement = self.share.region.summed(context)
        for some in (self.share.across_tensor, self.share.across_stages):
            placement = placement.summed(some.axis) if some.partial else placement.replicated(some.axis)
            divisor *= some.divisor if some.partial else 1
        return Piece(placement.in_region(gradient.detach()), placement, divisor)

    def _layout(self, progress: Progress) -> tuple[Placement, int]:
        """The placement, and what the sum of its addends is still to be divided by."""
        if progress is Progress.FINALIZED:
            return self.placement, 1
        placement, divisor = self.local_layout if progress is Progress.LOCAL else (self.placement, 1)
        for some in (self.share.across_tensor, self.share.across_stages):
            if some.partial:
                placement, divisor = placement.summed(some.axis), divisor * some.divisor
        return placement, divisor


def with_copies(placement: Placement, share: Share) -> Placement:
    """Note the model-parallel ranks that hold the same values once they are finalized."""
    return placement.replicated(share.across_tensor.axis, share.across_stages.axis)
