"""From what the ranks know of a step's passes to where its NaN or its spike began."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from gradtap.logs.record import Origin
from gradtap.logs.spikes import Totals, is_overflow
from gradtap.monitors.watch_passes import Step
from gradtap.record.passes import NONE, Suspects
from gradtap.record.step import Gradient, StepRecord

MOST_SAVED = 8
"""How many micro-batches a watch saves."""

_HIGHER = 0.1
"""By what share a micro-batch's loss must lie above the mean of the others, to be blamed."""


def loss_of(suspects: Sequence[Suspects], data_size: int) -> float | None:
    """Each rank has divided its own as the engine does, and tensor-parallel ranks have the same."""
    losses = [one.loss for one in suspects if one.losses]
    return sum(losses) * data_size / len(losses) if losses and not any(one.has_failed for one in suspects) else None


class Origins:
    """All ranks have one and show it the same steps, so the rank with the batch knows when to save it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._totals, self._was_finite, self._last_number = folder, Totals(), True, -1
        self._saved: list[int] = []
        """The steps whose inputs were saved."""

    def see(self, record: StepRecord, gradient: Gradient, step: Step, rank: int, tag: int) -> Origin:
        """As far as this step tells. The judge keeps it if it finds a NaN or a spike. See `Outputs.tag`."""
        number, norm, loss_scale = record.step, gradient.norm, record.loss_scale
        self._totals, self._last_number = Totals() if number <= self._last_number else self._totals, number
        loss = loss_of(suspects := step.passes.suspects(), step.data_size)
        is_finite = math.isfinite(norm + (loss or 0))
        origin = _of_spike(suspects) if is_finite else _of_nan(suspects, step)
        if is_finite:
            rises = self._totals.see(norm, loss, list(map(float, step.rates)), gradient.rescaled)
            is_new = any(rises) and self._totals.is_new
        elif is_overflow(loss, loss_scale) and any(self._totals.see_overflow(loss or 0)):
            is_new = self._totals.is_new
            origin = _of_spike(suspects) if origin.rank is None else origin._replace(module="", direction="")
        else:
            is_new = self._was_finite and (loss_scale <= 1 or origin.direction == "forward")
        self._was_finite = is_finite
        if not is_new or origin.weight or origin.rank is None or origin.micro_batch is None:
            return origin
        if len(self._saved) >= MOST_SAVED or origin.micro_batch >= suspects[origin.rank].kept:
            return origin
        tag += self._saved.count(number)
        self._saved.append(number)
        name = f"inputs-{number:06d}{f'-{tag:x}' * bool(tag)}.safetensors"
        if rank == origin.rank and (batch := step.batches.get(origin.micro_batch)):
            batch.save(self._folder / name, {"step": number, "rank": rank, "micro_batch": origin.micro_batch})
        return origin._replace(inputs=name)


def _of_nan(suspects: Sequence[Suspects], step: Step) -> Origin:
    """Within a micro-batch, the order is forward, the loss, and backward. Across stages a NaN only moves on."""
    if broken := [one for one in suspects if one.parameter != NONE]:
        first = min(broken, key=lambda one: one.parameter)
        name, at = step.parameters[int(first.parameter)].name, int(first.state)
        state = step.state_keys[at] if 0 <= at < len(step.state_keys) else ""
        return Origin(name.rpartition(".")[0], "forward", weight=name, state=state)
    found: list[tuple[tuple[float, ...], Origin]] = []
    for rank, one in enumerate(suspects):
        if one.losses and not math.isfinite(one.highest):
            sample = _known(one.sample) if one.broken_at == one.highest_at else None
            found.append(((one.highest_at, 1), Origin("", "forward", rank, int(one.highest_at), sample)))
        if one.broken_at != NONE:
            module = [*step.passes.names, ""][int(one.row)]
            direction, order = ("backward", (2, -one.row)) if one.is_backward else ("forward", (0, one.row))
            origin = Origin(module, direction, rank, int(one.broken_at), _known(one.sample))
            found.append(((one.broken_at, *order), origin))
    if found:
        return min(found, key=lambda pair: pair[0])[1]
    return _if_alone(suspects)._replace(direction="backward" * any(one.losses for one in suspects))


def _of_spike(suspects: Sequence[Suspects]) -> Origin:
    rank, top = max(enumerate(suspects), key=lambda pair: pair[1].weight)
    if top.weight:
        return Origin(rank=rank, micro_batch=int(top.heaviest_at), sample=int(top.heaviest))
    known = [(rank, one) for rank, one in enumerate(suspects) if one.losses]
    if (count := sum(one.losses for _, one in known)) > 1:
        rank, top = max(known, key=lambda pair: pair[1].highest)
        others = (sum(one.loss for _, one in known) - top.highest) / (count - 1)
        if top.highest - others > _HIGHER * abs(others):
            return Origin(rank=rank, micro_batch=int(top.highest_at))
    return _if_alone(suspects)


def _if_alone(suspects: Sequence[Suspects]) -> Origin:
    return Origin(rank=0, micro_batch=0) if [one.losses for one in suspects] == [1] else Origin()


def _known(number: float) -> int | None:
    return None if number == NONE else int(number)
