"""What a watch may add to a line. Each is a task of its own, so that a line does not depend on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gradtap.api.contributions import tally
from gradtap.api.view import View
from gradtap.comm.call import Call
from gradtap.errors import UnsupportedError
from gradtap.monitor.couriers import Action
from gradtap.monitor.lines import joined, largest_of, quotients
from gradtap.monitor.outputs import Line
from gradtap.ops.statistics import Moments, Norms
from gradtap.sources.state import OptimizerState
from gradtap.step.tap import Tap


@dataclass
class Draft:
    """One step's line while it is being put together."""

    line: Line | None = None
    """There is one only on the first rank, and only if the step could be measured."""
    labels: Sequence[str] = ()
    """The row of each entry."""
    weight_norms: Sequence[float] = ()
    """Of each entry, before the step."""
    is_recorded: bool = True
    """Turns False, on all ranks alike, once the step is known to get no line."""


def contributions(view: View, draft: Draft, batch_size: float | None, call: Call) -> Action:
    """The largest contribution, and with a `batch_size` the noise scale."""
    counting = tally(view, call)
    if counting.needs_other_groups and call.ranks is not view.tap.binding.ranks:
        raise UnsupportedError("several ranks each compute a part of some contributions. Pass background=False.")

    def finish() -> None:
        tallied = counting.finish()
        if draft.line:
            record = draft.line.record
            record.largest = largest_of(tallied.rows)
            if batch_size and math.isfinite(record.norm):
                record.noise = tallied.noise_scale(record.norm, batch_size)

    return finish


def surprises(view: View, draft: Draft, call: Call) -> Action:
    """Adam's second moment, before this step has added to it, is what it expects of the squared gradient."""
    tap = view.tap
    moments = Moments(call, view.of(OptimizerState(tap, "exp_avg_sq")).read(call, view.entries_in(tap.binding.catalog)))
    correction = _bias_correction(tap)

    def finish() -> None:
        table = moments.finish()
        if draft.line:
            sums = (stat.mean * stat.numel for stat in table(draft.labels).values())
            expected = (math.sqrt(total / correction) if total > 0 else 0.0 for total in sums)
            draft.line.record.surprises = quotients(draft.line.record.norms, expected)

    return finish


def updates(view: View, draft: Draft, call: Call) -> Action:
    tap = view.tap
    measuring = Norms(call, view.of(tap.updates).read(call, view.entries_in(tap.binding.catalog)), 2)

    def finish() -> None:
        norms = measuring.finish()
        if draft.line and len(norms) == len(draft.labels):
            moved, weights = joined(draft.labels, norms), joined(draft.labels, draft.weight_norms)
            draft.line.record.updates = quotients(moved.values(), weights.values())

    return finish


def _bias_correction(tap: Tap) -> float:
    """A count that the optimizer keeps on a device would take a synchronisation, so gradtap's own stands in for it."""
    for optimizer in tap.engine.torch_optimizers():
        for group in optimizer.param_groups:
            if len(betas := list(group.get("betas") or ())) > 1:
                count = next((one.get("step") for one in optimizer.state.values()), None)
                count = group.get("step", count)
                if count is None or (isinstance(count, torch.Tensor) and not count.is_cpu):
                    count = tap.step
                return 1 - float(betas[1]) ** max(int(count), 1)
    return 1.0
