"""What all ranks have seen of a step. Every figure is a sum over the ranks, so one collective brings them all."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch

from gradtap.comm.ranks import Ranks
from gradtap.engines.base import Clipping
from gradtap.kernels.blocks import moved, numbers_on
from gradtap.layout.axes import Axis, joint_index, joint_size
from gradtap.layout.catalog import Entry
from gradtap.record.sketches import Evidence, Look
from gradtap.step.contributions import COUNTERS

# How far a sketch may lie from a multiple of an earlier one, if the values were only scaled in between.
_SCALING, _SCALING_IN_16_BITS = 1e-4, 2e-2

# With fewer counters in use, any change may look like a scaling.
_ENOUGH_COUNTERS = 16


@dataclass
class Summary:
    """Unless it says otherwise, each table has a row for each entry."""

    settled: torch.Tensor
    """The sketch of the gradient as backward left it."""
    expected: torch.Tensor
    """That of the weighted sum of the contributions."""
    term_squares: torch.Tensor
    """The sum of their squared norms, which their sum's rounding goes by."""
    unseen: torch.Tensor
    """Not zero where some contribution is not known."""
    released: torch.Tensor
    """The sketch of the gradient as the step took it."""
    released_spread: torch.Tensor
    """A sketch of how far its replicas lie from their mean."""
    squares: torch.Tensor
    weights: torch.Tensor
    weights_spread: torch.Tensor
    holdings: torch.Tensor
    """Columns: the ranks that hold the entry, and their sums of its learning rate and of two relative precisions."""
    factors: torch.Tensor
    """Columns: how many ranks scaled their piece after backward by some factor, their sum, and that of the squares."""
    by_rank: torch.Tensor
    """For each rank: its loss scale; the one factor by which it scaled all its pieces after backward, or NaN; and the
    part of that which came before a call to clip."""
    by_data_rank: torch.Tensor
    """For each data-parallel rank, the sketch of its contributions."""
    clipping: torch.Tensor
    """The first rank's `Clipping`, or zeros."""

    @classmethod
    def of(
        cls,
        seen: Evidence,
        entries: Sequence[Entry],
        ranks: Ranks,
        data_axes: Sequence[Axis],
        clipping: Clipping | None,
    ) -> Summary:
        """This rank's addend."""
        device, count = ranks.device, len(entries)
        zeros = functools.partial(torch.zeros, dtype=torch.float64, device=device)
        nothing = Look(zeros(count, COUNTERS), [None] * count, [None] * count, {}, 0)
        settled, released, weights = seen.settled or nothing, seen.released or nothing, seen.weights or nothing
        terms = seen.terms.sketches if seen.terms else zeros(count, 0, COUNTERS)
        unseen = numbers_on(device, [bool(seen.terms and at in seen.terms.unseen) for at in range(count)])
        by_rank, by_data_rank = zeros(ranks.size, 3), zeros(joint_size(data_axes), COUNTERS)
        factors, by_rank[ranks.rank, 1] = _factors(seen.settled, (seen.released, seen.announced), device, count)
        _, by_rank[ranks.rank, 2] = _factors(seen.settled, (seen.clipped,), device, count)
        by_rank[ranks.rank, 0].fill_(seen.loss_scale)  # Assigning a number would wait for a GPU.
        if seen.terms:
            by_data_rank[joint_index(data_axes)] = numbers_on(device, seen.terms.shared) @ terms.sum(1)
        held = [float(entry.slot is not None) for entry in entries]
        columns = [held, seen.rates or [0.0] * count, _precisions(released), _precisions(weights)]
        holdings = (
            torch.stack([numbers_on(device, column) for column in columns], 1) * numbers_on(device, held)[:, None]
        )
        return cls(
            *(settled.rows, terms.sum(1), terms.square().sum((1, 2)), unseen),
            *(released.rows, _spread(released), zeros(count) if seen.squares is None else seen.squares),
            *(weights.rows, _spread(weights), holdings, factors, by_rank, by_data_rank),
            numbers_on(device, list(clipping) if clipping and ranks.rank == 0 else [0.0, 0.0]),
        )

    def summed(self, ranks: Ranks, data_size: int) -> Summary:
        """The summary of all ranks, on the host. Collective."""
        self.by_data_rank = torch.nn.functional.pad(self.by_data_rank, (0, 0, 0, data_size - len(self.by_data_rank)))
        tables = [getattr(self, one.name) for one in fields(self)]
        total = ranks.sum(torch.cat([table.reshape(-1) for table in tables])).cpu()
        parts = total.split([table.numel() for table in tables])
        return Summary(*(part.view(table.shape) for part, table in zip(parts, tables, strict=True)))

    @property
    def rates(self) -> torch.Tensor:
        return self._mean_holding(1)

    @property
    def gradient_precisions(self) -> torch.Tensor:
        return self._mean_holding(2)

    @property
    def weight_precisions(self) -> torch.Tensor:
        return self._mean_holding(3)

    @property
    def is_coarse(self) -> bool:
        """Whether there is a sign that the job computes in 16 bits."""
        return bool((self.gradient_precisions > 1e-6).any() or (self.by_rank[:, 0] != 1).any())

    def _mean_holding(self, column: int) -> torch.Tensor:
        return self.holdings[:, column] / self.holdings[:, 0].clamp(min=1)


def _precisions(look: Look) -> list[float]:
    return [torch.finfo(dtype).eps if dtype and dtype.is_floating_point else 0.0 for dtype in look.dtypes]


def _spread(look: Look) -> torch.Tensor:
    """Each replica multiplies its sketch by random numbers that add up to zero, so equal replicas cancel."""
    mixing = [_mixing(one.replicas)[one.replica] if one else _mixing(1)[0] for one in look.placements]
    return look.rows * moved(torch.stack(mixing), look.rows.device) if mixing else look.rows


@functools.cache
def _mixing(replicas: int) -> torch.Tensor:
    """Scaled so that the norm of the result is about the root mean square of the replicas' distances."""
    generator = torch.Generator().manual_seed(0)  # The user's random state must stay untouched.
    signs = torch.randint(0, 2, (replicas, COUNTERS), generator=generator, device="cpu").double().mul_(2).sub_(1)
    return (signs - signs.mean(0)) * math.sqrt(replicas)


def _factors(
    before: Look | None, later: Sequence[Look | None], device: torch.device, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """What the script or a trainer has multiplied this rank's pieces by. Past an edit of gradtap's, that is lost."""
    after = next((one for one in later if before and one and one.writes == before.writes), None)
    if before is None or after is None:
        return (none := torch.zeros(count, 3, dtype=torch.float64, device=device)), none.new_full((), math.nan)
    tolerance = _SCALING_IN_16_BITS if max(_precisions(after), default=0.0) > 1e-6 else _SCALING

    def factors(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        factor = (old * new).sum(1) / old.square().sum(1)
        fits = (new - factor[:, None] * old).norm(dim=1) <= tolerance * new.norm(dim=1)
        return factor.where(fits & (old.count_nonzero(1) >= _ENOUGH_COUNTERS), math.nan)

    each = factors(before.rows, after.rows)
    each = each.where(each > 0, 0.0)  # A mask may well cover one rank's piece and leave another's alone.
    whole = factors(before.rows.view(1, -1), after.rows.view(1, -1))[0]
    return torch.stack([each.sign(), each, each.square()], 1), whole
