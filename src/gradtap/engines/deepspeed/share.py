"""What a rank has of the unsplit model before ZeRO cuts it further."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.distributed as dist

from gradtap.layout.names import Site
from gradtap.layout.placement import Placement


@dataclass(eq=False, repr=False)
class Share:
    """A parameter's stage, tensor-parallel slice or expert."""

    names: tuple[str, ...]
    """As the unsplit model has them."""
    local_name: str
    """As this rank's module has it."""
    parameter: torch.Tensor
    sites: tuple[Site, ...]
    placement: Placement
    data_group: dist.ProcessGroup
    """The ranks that hold this same share, and average its gradient."""
    order: tuple[int, ...] = ()
    """Empty if all ranks have the same parameters."""
    stages: int = 1
    """How many pipeline stages hold it. Their gradients are summed just before the data-parallel ranks average."""

    def unreduced(self) -> tuple[Placement, int]:
        """The placement of a local gradient, and how many of those will be summed."""
        placement = self.placement if self.stages == 1 else Placement(self.placement.shape)
        return placement, self.data_group.size() * self.stages
