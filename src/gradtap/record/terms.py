"""The gradient as a sum of terms, one for each data-parallel rank and micro-batch, and fitting a sketch with those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gradtap.comm.ranks import Ranks
from gradtap.kernels.blocks import moved, numbers_on
from gradtap.kernels.positions import key_of
from gradtap.layout.axes import Axis, joint_index, joint_size
from gradtap.layout.catalog import Entry
from gradtap.step.contributions import COUNTERS
from gradtap.step.tap import Binding

BUCKETS = 16
"""A fit has this many sketches to go by, over which the parameters are spread."""

# A fit with fewer values than this for each unknown would match anything.
_VALUES_PER_UNKNOWN = 4


@dataclass
class Terms:
    """This rank's contributions, each with the weight that the engine's reduction is meant to give it."""

    sketches: torch.Tensor
    """By entry and micro-batch."""
    unseen: dict[int, str]
    """By position, the entries of which some contribution is not known, with the reason."""
    shared: list[bool]
    """For each entry, whether the other data-parallel ranks compute the same parameter. Experts differ."""
    data_axes: Sequence[Axis]


def recorded_terms(binding: Binding, entries: Sequence[Entry]) -> Terms | None:
    """None unless this gradient was sketched from its first backward on. It does not communicate."""
    engine, contribution_log, device = binding.engine, binding.contribution_log, binding.ranks.device
    is_current = contribution_log.is_of(engine.backward.window)
    if (is_current and not contribution_log.has_sketches) or (not is_current and not engine.pipelined):
        return None
    count = contribution_log.micro_batches if is_current else 0
    misscaled = engine.loss_scale() / engine.applied_loss_scale()
    peers = {rank for axis in engine.data_axes for rank in axis.ranks} - {binding.ranks.members[binding.ranks.rank]}
    found, places, weights, unseen, shared = [], [], [], {}, [False] * len(entries)
    for at, entry in enumerate(entries):
        if (slot := entry.slot) is None or not is_current:
            continue
        if slot in contribution_log.unseen or slot in engine.backward.withheld:
            unseen[at] = contribution_log.unseen.get(slot, "its layer hands autograd None")
        for offer in contribution_log.offers.get(slot, ()):
            if (sketch := offer.finished_sketch()) is not None:
                found.append(moved(sketch, device))
                places.append(at * count + offer.micro_batch)
                divisor = float(offer.loss_scale) * engine.averaging(slot) * offer.placement.replicas
                weights.append(misscaled / divisor)
                is_own = any(not peers.isdisjoint(axis.ranks) for axis in offer.placement.split_over)
                shared[at] = not is_own and "expert" not in entry.name
    table = torch.zeros(len(entries) * count, COUNTERS, dtype=torch.float64, device=device)
    if found:
        weighted = torch.stack(found) * numbers_on(device, weights)[:, None]
        table.index_add_(0, numbers_on(device, places, torch.int64), weighted)
    return Terms(table.view(len(entries), count, COUNTERS), unseen, shared, engine.data_axes)


def bucketed(rows: torch.Tensor, names: Sequence[str], weights: torch.Tensor | None = None) -> torch.Tensor:
    """From sketches by entry, with any dimensions in between, to one longer sketch of all entries."""
    if weights is not None:
        rows = rows * weights.to(rows.device).view(-1, *[1] * (rows.dim() - 1))
    places = numbers_on(rows.device, [key_of(name) % BUCKETS for name in names], torch.int64)
    buckets = rows.new_zeros(BUCKETS, *rows.shape[1:]).index_add_(0, places, rows)
    return buckets.movedim(0, -2).flatten(-2)


def of_all_ranks(ranks: Ranks, own: torch.Tensor, data_axes: Sequence[Axis]) -> torch.Tensor:
    """From this rank's sketch of each micro-batch to a table by micro-batch and data-parallel rank. Collective."""
    count, size = ranks.max(torch.tensor([len(own), joint_size(data_axes)], device=ranks.device)).tolist()
    table = own.new_zeros(count, size, own.shape[-1])
    table[: len(own), joint_index(data_axes)] = own
    return ranks.sum(table).cpu()


def fitted(
    terms: torch.Tensor, target: torch.Tensor, tolerance: float, extra: torch.Tensor | None = None
) -> tuple[torch.Tensor, float] | None:
    """The weights, by micro-batch and rank, with which `terms` and `extra` add up to `target`. None if none do.

    A weight for each micro-batch or for each rank is tried before one for each term, since it needs fewer values.
    """
    count, size, _ = terms.shape
    for shape, columns in (((count, 1), terms.sum(1)), ((1, size), terms.sum(0)), ((count, size), terms.flatten(0, 1))):
        basis = columns if extra is None else torch.cat([columns, extra[None]])
        if not len(columns) or _VALUES_PER_UNKNOWN * len(basis) > int(basis.any(0).sum()):
            continue
        weights = torch.linalg.lstsq(basis.T, target[:, None], driver="gelsd", rcond=1e-6).solution[:, 0]
        if (weights @ basis - target).norm() <= tolerance * max(target.norm(), terms.norm()):
            each = weights[: len(columns)].view(shape).expand(count, size)
            # A term that is all zeros fits with any weight.
            return each.where(terms.any(2), each[terms.any(2)].median()), 0.0 if extra is None else float(weights[-1])
    return None
