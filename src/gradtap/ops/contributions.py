"""The norm of each rank's and micro-batch's part in the gradient, and the noise scale that follows from those."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from gradtap import text
from gradtap.comm.call import Call
from gradtap.comm.ranks import Ranks
from gradtap.errors import BadValueError
from gradtap.kernels import measure
from gradtap.kernels.blocks import moved, numbers_on
from gradtap.layout.axes import Axis, joint_index, joint_size
from gradtap.layout.catalog import Entry
from gradtap.layout.placement import Placement
from gradtap.ops.plain import plain

TOO_FEW_CONTRIBUTIONS = (
    "the noise scale needs at least two contributions, and this step has one. Accumulate several micro-batches, or "
    "train on several data-parallel ranks."
)

_MOST_MICRO_BATCHES = 1 << 12


@dataclass(frozen=True, slots=True)
class Contribution:
    """What one micro-batch of one data-parallel rank added to the gradient."""

    rank: int
    """Its position among the data-parallel ranks."""
    micro_batch: int
    norm: float
    """Without the loss scale, with whatever 1/accumulation the loss had, and before the ranks are averaged."""


class Contributions(list[Contribution]):
    """By rank, and then by micro-batch. Prints as a table."""

    def to_json(self) -> list[dict[str, Any]]:
        """Plain values for `json.dumps`."""
        return [plain(dataclasses.asdict(row)) for row in self]

    def __repr__(self) -> str:
        rows = [[str(row.rank), str(row.micro_batch), f"{row.norm:.3e}"] for row in self]
        return text.table([["rank", "micro_batch", "norm"], *rows], left=())


@dataclass(frozen=True, slots=True)
class NoiseScale:
    """One step's unbiased estimates (McCandlish et al., 2018). Either may be negative: average each over steps."""

    signal: float
    """The squared norm of the true gradient."""
    noise: float
    """The trace of the covariance of one sample's gradient."""
    scale: float
    """`noise / signal`: about the batch size beyond which a larger one gains little."""

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dumps`."""
        return plain(dataclasses.asdict(self))


class Recorded(Protocol):
    """What this rank has noted of one gradient from autograd."""

    placement: Placement
    squares: torch.Tensor | None
    part: torch.Tensor | None
    micro_batch: int
    loss_scale: float


class Tally:
    """Sums the records of all ranks. Make it inside the call, and `finish` it afterwards.

    `divisors` has, for each entry with records, what the engine divides their sum by.
    """

    def __init__(
        self,
        call: Call,
        records: Mapping[Entry, Sequence[Recorded]],
        divisors: Mapping[Entry, float],
        data_axes: Sequence[Axis],
    ) -> None:
        self._ranks, self._records, self._divisors, self._axes = call.ranks, records, divisors, data_axes
        count = 1 + max((record.micro_batch for some in records.values() for record in some), default=-1)
        if count > _MOST_MICRO_BATCHES:
            raise BadValueError(f"contributions are told apart for at most {_MOST_MICRO_BATCHES} micro-batches a step.")
        self._count = count
        self._reached = call.share(micro < count for micro in range(_MOST_MICRO_BATCHES - 1, -1, -1))

    @property
    def needs_other_groups(self) -> bool:
        """Whether finishing communicates over other process groups than the call's."""
        return any(some[0].placement.summed_over for some in self._records.values())

    def finish(self) -> Tallied:
        device, count = self._ranks.device, sum(self._reached.resolve())
        table = torch.zeros(3, joint_size(self._axes), count, dtype=torch.float64, device=device)
        mine = table[:, joint_index(self._axes)]
        mine[0, : self._count] = 1
        if found := self._squares(count):
            squares = torch.stack([moved(value, device) for _, _, value in found])
            micro_batches = numbers_on(device, [micro for _, micro, _ in found], torch.int64)
            mine[1].index_add_(0, micro_batches, squares)
            mine[2].index_add_(
                0, micro_batches, squares / numbers_on(device, [self._divisors[e] ** 2 for e, _, _ in found])
            )
        seen, squares_by_rank, weighted = self._ranks.sum(table).tolist()
        rows = [
            Contribution(rank, micro, math.sqrt(squares_by_rank[rank][micro]))
            for rank, some in enumerate(seen)
            for micro, any_rank in enumerate(some)
            if any_rank
        ]
        return Tallied(Contributions(rows), sum(map(sum, weighted)))

    def _squares(self, count: int) -> list[tuple[Entry, int, torch.Tensor]]:
        """For each entry and micro-batch that this rank counts, its sum of squares."""
        found = []
        partial: dict[tuple[Axis, ...], list[Entry]] = defaultdict(list)
        for entry, records in self._records.items():
            if axes := records[0].placement.summed_over:
                partial[axes].append(entry)
            elif entry.speaks_for(records[0].placement):
                for record in records:
                    if record.squares is not None:
                        found.append((entry, record.micro_batch, record.squares / float(record.loss_scale) ** 2))
        for axes, entries in sorted(partial.items(), key=lambda item: [axis.name for axis in item[0]]):
            for entry, sums in zip(entries, self._completed(axes, entries, count), strict=True):
                if joint_index(axes) == 0 and entry.speaks_for(self._records[entry][0].placement):
                    squares = measure.squares(sums.unbind(), self._ranks.device)
                    found += [(entry, micro, value) for micro, value in enumerate(squares)]
        return found

    def _completed(self, axes: Sequence[Axis], entries: Sequence[Entry], count: int) -> Sequence[torch.Tensor]:
        """The entries' parts, added up over the ranks that each computed one, with a row for each micro-batch."""
        sizes = [self._records[entry][0].placement.numel for entry in entries]
        wire = torch.zeros(count, sum(sizes), dtype=entries[0].dtype, device=self._ranks.device)
        for entry, columns in zip(entries, wire.split(sizes, dim=1), strict=True):
            for record in self._records[entry]:
                assert record.part is not None
                columns[record.micro_batch].copy_(record.part.view(-1)).div_(float(record.loss_scale))
        for axis in axes:
            wire = Ranks(axis.group(), self._ranks.device).sum(wire)
        return list(wire.split(sizes, dim=1))


@dataclass(frozen=True)
class Tallied:
    rows: Contributions
    squares: float
    """The sum of the squared norms of the contributions, each as the engine weights it."""

    def noise_scale(self, norm: float, batch_size: float) -> NoiseScale:
        """`norm` is the gradient's. With n terms, n times a term is an estimate from one micro-batch."""
        if (terms := len(self.rows)) < 2:
            raise BadValueError(TOO_FEW_CONTRIBUTIONS)
        small, large = terms * self.squares, norm * norm
        signal = (terms * large - small) / (terms - 1)
        noise = (small - large) * batch_size * terms / (terms - 1)
        return NoiseScale(signal, noise, noise / signal if signal else math.nan)
