"""What a step's forwards and backwards have shown on all ranks: the loss, activations, and what stands out in them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from gradtap.catching import catching
from gradtap.comm.call import Call
from gradtap.record.activations import Measured

NONE = -1


class Suspects(NamedTuple):
    """What one rank knows. All are floats while they travel."""

    losses: float = 0
    """How many of its backwards were of a loss."""
    loss: float = 0
    highest: float = 0
    highest_at: float = NONE
    """The micro-batch of the highest loss, or of the first that is not finite."""
    broken_at: float = NONE
    """The first micro-batch with an activation or a gradient that is not finite. The next three say where in it."""
    is_backward: float = 0
    row: float = NONE
    """In backward, that of the module which has passed the gradient on. Past the last one it is the loss."""
    sample: float = NONE
    weight: float = 0
    """How much the sample brings that brings most. The next two say which that is."""
    heaviest_at: float = NONE
    heaviest: float = NONE
    parameter: float = NONE
    """The index of the first entry whose weight is not finite."""
    state: float = NONE
    """That of the first key under which its optimizer's state is not."""
    kept: float = 0
    """How many micro-batches, from the first on, can be saved."""
    has_failed: float = 0
    """Whether some loss could not be taken, as for want of memory."""


class Passes:
    """Make it inside the call. It waits for the device as the call is left, on whichever thread does that."""

    def __init__(
        self,
        call: Call,
        losses: Sequence[torch.Tensor | None],
        names: Sequence[str],
        order: Sequence[int],
        measured: Sequence[Measured],
        divisor: Callable[[], float],
        look: Callable[[], dict[str, float]],
    ) -> None:
        """`order` has the rows of this rank's modules as they run.

        `divisor` turns this rank's gradients into those of one process. `look` gives more of its `Suspects`.
        """
        self.names, self._ranks, self._divisor, self._look = names, call.ranks, divisor, look
        self._losses, self._measured = losses, measured
        # Other stages' modules keep their places, and this rank's fill the rest.
        own, ran = set(order), iter(order)
        self._rows = [next(ran) if row in own else row for row in range(len(names))]
        self._width = 4 * len(names) + len(Suspects._fields) * call.ranks.size
        self._table = torch.zeros(self._width + len(names), dtype=torch.float64, device="cpu")
        """By module four sums, then each rank's suspects, and last by module the largest magnitude."""
        call.share_later(self._fill)
        self._piggyback = call.piggyback(self._table)
        call.exchanges.append(self._exchange)

    def _fill(self) -> list[bool]:
        own = Suspects(has_failed=1)
        with catching():
            own = Suspects(**self._of_losses(), **self._of_activations(), **self._look())
        with catching():
            start = 4 * len(self.names) + len(own) * self._ranks.rank
            self._table[start : start + len(own)] = torch.tensor(own, dtype=torch.float64, device="cpu")
        self._losses, self._measured, self._look = (), (), dict
        return []

    def _of_losses(self) -> dict[str, float]:
        known = {at: loss for at, loss in enumerate(self._losses) if loss is not None}
        if not known:
            return {}
        divisor = self._divisor()
        losses = {at: value / divisor for at, (value,) in zip(known, _to_host([*known.values()]), strict=True)}
        at = next((at for at, loss in losses.items() if not math.isfinite(loss)), max(losses, key=losses.__getitem__))
        return {"losses": len(losses), "loss": sum(losses.values()), "highest": losses[at], "highest_at": at}

    def _of_activations(self) -> dict[str, float]:
        if not self._measured:
            return {}
        divisor, sums, maxima = self._divisor(), [0.0] * (4 * len(self.names)), [0.0] * len(self.names)
        squares: defaultdict[tuple[int, int], dict[bool, list[float]]] = defaultdict(dict)
        broken = []
        for one, figures in zip(self._measured, _to_host([one.figures for one in self._measured]), strict=True):
            norms = [norm / divisor for norm in figures] if one.is_gradient else figures[:-2]
            each, at = [norm * norm for norm in norms], 4 * one.row + 2 * one.is_gradient
            sums[at], sums[at + 1] = sums[at] + sum(each), sums[at + 1] + one.numel
            if not one.is_gradient and not math.isnan(figures[-1]):
                maxima[one.row] = max(maxima[one.row], -figures[-2], figures[-1])
            if one.has_samples:
                squares[one.micro_batch, one.row][one.is_gradient] = each
            if not math.isfinite(sum(each)):
                sample = next(n for n, norm in enumerate(each) if not math.isfinite(norm)) if one.has_samples else NONE
                place = self._rows.index(one.row)
                broken.append((one.micro_batch, one.is_gradient, -place if one.is_gradient else place, sample))
        self._table[: len(sums)] = torch.tensor(sums, dtype=torch.float64, device="cpu")
        self._table[self._width :] = torch.tensor(maxima, dtype=torch.float64, device="cpu")
        if broken:
            micro_batch, is_backward, place, sample = min(broken)
            # The gradient of a module's output comes from the module after it.
            row = [*self._rows, len(self._rows)][abs(place) + is_backward]
            return {"broken_at": micro_batch, "is_backward": is_backward, "row": row, "sample": sample}
        return _heaviest(squares)

    def _exchange(self) -> None:
        if self._piggyback.received:
            self._table = self._piggyback.combined(self._width)
        else:
            self._ranks.combine_(self._table, self._width)

    # After the exchange

    def suspects(self) -> list[Suspects]:
        """By rank."""
        rows = self._table[4 * len(self.names) : self._width].view(self._ranks.size, -1)
        return [Suspects(*row) for row in rows.tolist()]

    def activations(self) -> Iterator[tuple[str, float, float, float]]:
        """Ratios of sums need no account of which ranks hold the same values."""
        sums, maxima = self._table[: 4 * len(self.names)].view(-1, 4).tolist(), self._table[self._width :].tolist()
        for row in self._rows:
            name, (squares, count, back, arrived), most = self.names[row], sums[row], maxima[row]
            if count:
                gradient = math.sqrt(back / arrived) if arrived else math.nan
                yield name, math.sqrt(squares / count), math.nan if math.isnan(squares) else most, gradient


def _heaviest(squares: dict[tuple[int, int], dict[bool, list[float]]]) -> dict[str, float]:
    """An output's norm times its gradient's is alike in size for all modules, as a weight's gradient goes by both."""
    weights: defaultdict[tuple[int, int], float] = defaultdict(float)
    for (micro_batch, _), sides in squares.items():
        for sample, (forward, backward) in enumerate(zip(sides.get(False, ()), sides.get(True, ()), strict=False)):
            weights[micro_batch, sample] += forward * backward
    if not weights:
        return {}
    micro_batch, sample = max(weights, key=weights.__getitem__)
    return {"weight": weights[micro_batch, sample], "heaviest_at": micro_batch, "heaviest": sample}


def _to_host(tensors: Sequence[torch.Tensor]) -> list[list[float]]:
    """With one wait for the device."""
    flat = iter(torch.cat([one.reshape(-1).to(tensors[0].device, torch.float64) for one in tensors]).tolist())
    return [[next(flat) for _ in range(one.numel())] for one in tensors]
