"""What a rank has of the unsplit model before ZeRO cuts it further."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from gradtap.core.names import Site, find_parameters
from gradtap.core.placement import Placement

if TYPE_CHECKING:
    from gradtap.engines.deepspeed.engine import DeepSpeed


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

    def unreduced(self) -> tuple[Placement, int]:
        """The placement of a local gradient, and how many of those will be summed."""
        return self.placement, self.data_group.size()

    def reducing_groups(self, adapter: DeepSpeed) -> tuple[dist.ProcessGroup, ...]:
        return (self.data_group,)


def find_shares(adapter: DeepSpeed) -> list[Share]:
    engine = adapter.ds
    if engine.pipeline_parallelism or engine.has_moe_layers or engine.mp_world_size > 1:
        raise adapter.unsupported("pipeline, tensor or expert parallelism")
    shares = []
    for found in find_parameters(engine.module):
        shape = tuple(getattr(found.parameter, "ds_shape", found.parameter.shape))
        names, sites = tuple(found.names), tuple(found.sites)
        shares.append(Share(names, names[0], found.parameter, sites, Placement(shape), engine.data_parallel_group))
    return shares
