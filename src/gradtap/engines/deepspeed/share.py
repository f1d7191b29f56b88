"""What a rank has of the unsplit model before ZeRO cuts it further."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
import torch.distributed as dist

from gradtap.layout.axes import ALONE, Axis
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
    stages: Axis = ALONE
    """The pipeline stages that hold it. Their gradients are summed just before the data-parallel ranks average."""

    @property
    def data_axis(self) -> Axis:
        return Axis.of("data", self.data_group)

    @functools.cached_property
    def unreduced(self) -> Placement:
        """The placement of this rank's own gradient, before the engine has reduced it."""
        return self.placement.summed(self.data_axis, self.stages)
