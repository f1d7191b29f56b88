"""Pieces, and the sources that they come from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from gradtap.layout.catalog import Entry
from gradtap.layout.placement import Placement


@dataclass(slots=True, eq=False)
class Piece:
    """A local tensor that contributes `tensor / scale` to a parameter's value, at `placement`."""

    values: torch.Tensor
    """A plain view of the live buffer, of `placement.local_shape`. A flat range may come in any contiguous shape."""
    placement: Placement
    scale: float = 1.0
    """The loss scale, times whatever the engine will still divide by."""

    @property
    def tensor(self) -> torch.Tensor:
        """The values in `placement.local_shape`. Making a view costs more than measuring a small tensor does."""
        return self.values.view(-1) if self.placement.flat and self.values.dim() != 1 else self.values

    def unscaled(self, dtype: torch.dtype) -> torch.Tensor:
        """A contiguous copy without the scale."""
        copy = self.tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        return copy if self.scale == 1 else copy.div_(self.scale)


Pieces = Sequence[Piece]
"""What one rank has of one parameter; empty if nothing. There are several only between micro-batches, where an engine
keeps a reduced sum and a local one. A write goes to the first."""


def is_reduced(pieces: Pieces) -> bool:
    return not pieces or (len(pieces) == 1 and pieces[0].placement.addends == 1)


@dataclass(frozen=True)
class Reduction:
    """How an engine turns what autograd gives each rank into a gradient: a sum over `groups`, over `divisor`."""

    groups: tuple[dist.ProcessGroup, ...]
    divisor: float
    """Includes the loss scale."""


class Source(ABC):
    """Gradients, weights or a snapshot: a value for each parameter, in pieces."""

    kind: str
    """What the values are, for messages and files: "gradients" or "weights"."""
    serial = ""
    """Tells one snapshot from another, alike on all ranks."""

    @property
    def opens_reduced(self) -> bool:
        """Whether a piece that `open` makes now would be a reduced one, at the entry's home."""
        return True

    def require_readable(self, entries: Sequence[Entry]) -> None:  # noqa: B027
        """Raise if the entries cannot be read now."""

    def require_writable(self, entries: Sequence[Entry]) -> None:  # noqa: B027
        """Raise if the entries cannot be written now."""

    @abstractmethod
    def pieces(self, entries: Sequence[Entry]) -> list[Pieces]:
        """This rank's pieces of each entry. They are valid for one call, since engines reallocate their buffers."""

    @abstractmethod
    def home(self, entry: Entry) -> Placement:
        """The placement of an entry that has a slot on this rank, once it is reduced."""

    def open(self, entries: Sequence[Entry]) -> None:  # noqa: B027
        """Before a write: see to it that each entry has a writable piece. All of them have a slot on this rank."""

    def copies(self, entries: Sequence[Entry]) -> list[Pieces]:
        """Further pieces that must equal the value after a write, such as the working copy of a master weight."""
        return [()] * len(entries)

    def written(self, entries: Sequence[Entry]) -> None:  # noqa: B027
        """After a write: refresh whatever was derived from the old values."""
