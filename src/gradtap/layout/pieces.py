"""Pieces: the local tensors that a parameter's value is made of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from gradtap.layout.placement import Placement


@dataclass(slots=True, eq=False)
class Piece:
    """A local tensor that contributes `tensor / scale` to a parameter's value, at `placement`."""

    values: torch.Tensor
    """A plain view of the live buffer, of `placement.local_shape`. A flat range may come in any contiguous shape."""
    placement: Placement
    scale: float = 1.0
    """The loss scale, times whatever the engine will still divide by."""
    presumed: Piece | None = None
    """The same values as a reduced piece, where only a communication hook of the user's may have left them unreduced.

    Calls that communicate take the mean, which is right either way. `local` cannot, and shows what this rank steps on.
    """

    @property
    def tensor(self) -> torch.Tensor:
        """The values in `placement.local_shape`. Making a view costs more than measuring a small tensor does."""
        return self.values.view(-1) if self.placement.flat and self.values.dim() != 1 else self.values

    def with_values(self, values: torch.Tensor) -> Piece:
        return Piece(values, self.placement, self.scale, self.presumed and self.presumed.with_values(values))

    def unscaled(self, dtype: torch.dtype) -> torch.Tensor:
        """A contiguous copy without the scale."""
        copy = self.tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        return copy if self.scale == 1 else copy.div_(self.scale)


Pieces = Sequence[Piece]
"""What one rank has of one parameter; empty if nothing. There are several only between micro-batches, where an engine
keeps a reduced sum and a local one. A write goes to the first."""


def is_reduced(pieces: Pieces) -> bool:
    return not pieces or (len(pieces) == 1 and pieces[0].placement.addends == 1)


def unreduced_among(many: Sequence[Pieces]) -> list[bool]:
    """The opposite of `is_reduced` for each, without the cost of a call."""
    return [len(some) > 1 or some[0].placement.addends > 1 if some else False for some in many]


@dataclass(frozen=True)
class Reduction:
    """How an engine turns what autograd gives each rank into a gradient: a sum over `groups`, over `divisor`."""

    groups: tuple[dist.ProcessGroup, ...]
    divisor: float
    """Includes the loss scale."""
