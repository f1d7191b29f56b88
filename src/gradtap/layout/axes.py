"""The groups of ranks over which a parameter is split, replicated or still to be summed."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch.distributed as dist

# All parameters of a model share one tuple of ranks for each group, however many ranks there are.
_members: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[int, ...]] = weakref.WeakKeyDictionary()

# An axis holds no group itself, since users copy and pickle placements.
_groups: weakref.WeakValueDictionary[tuple[int, ...], dist.ProcessGroup] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Axis:
    """One line of ranks through the job, which includes this rank."""

    name: str = field(compare=False)
    """The kind of parallelism, such as "data", "tensor" or "pipeline", or the name of a mesh's dimension."""
    ranks: tuple[int, ...]
    """The global ranks, in the group's order."""
    index: int
    """This rank's position among them."""

    @classmethod
    def of(cls, name: str, group: dist.ProcessGroup | None) -> Axis:
        """The axis of a process group. None stands for a kind of parallelism that is not in use."""
        if group is None:
            return ALONE
        if group not in _members:
            _members[group] = tuple(dist.get_process_group_ranks(group))
            _groups.setdefault(_members[group], group)
        return cls(name, _members[group], group.rank())

    def group(self) -> dist.ProcessGroup:
        """A process group of these ranks, for an axis that `of` has made."""
        return _groups[self.ranks]

    @property
    def size(self) -> int:
        return len(self.ranks)


ALONE = Axis("alone", (0,), 0)
"""An axis of one rank, which splits and replicates nothing. Placements do not record such axes."""


def joint_size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def joint_index(axes: Iterable[Axis]) -> int:
    """This rank's position in the grid that the axes span, with the first one outermost."""
    index = 0
    for axis in axes:
        index = index * axis.size + axis.index
    return index
