"""Weight gradients that were computed after backward, reduced as the engine would have and added to its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch

from gradtap.comm.ranks import Ranks
from gradtap.kernels.blocks import in_step
from gradtap.layout.catalog import Entry
from gradtap.layout.pieces import Piece, Reduction
from gradtap.ops.edit import writing
from gradtap.ops.gather import in_buckets
from gradtap.sources.base import Source


def deliver(source: Source, late: Mapping[Entry, tuple[torch.Tensor, Reduction]], device: torch.device) -> None:
    """Each tensor is this rank's own gradient for its tensor-parallel slice. The tensors are left as they are."""
    by_groups: dict[tuple[object, ...], list[Entry]] = defaultdict(list)
    for entry, (_, reduction) in late.items():
        by_groups[reduction.groups].append(entry)
    for entries in by_groups.values():
        rings = [Ranks(group, device) for group in late[entries[0]][1].groups]
        for bucket in in_buckets(entries, lambda entry: entry):
            sizes = [late[entry][0].numel() for entry in bucket]
            wire = torch.empty(sum(sizes), dtype=bucket[0].dtype, device=rings[0].device if rings else device)
            for entry, part in zip(bucket, wire.split(sizes), strict=True):
                part.view(late[entry][0].shape).copy_(late[entry][0])
            for ring in rings:
                wire = ring.sum(wire)
            totals = dict(zip(bucket, wire.split(sizes), strict=True))
            for entry, (piece, *_), copies in writing(source, bucket):
                # A gradient's copy contains the piece, so adding to both would add twice.
                _add(copies[0] if copies else piece, totals[entry].view(late[entry][0].shape), late[entry][1].divisor)


def _add(piece: Piece, total: torch.Tensor, divisor: float) -> None:
    placement = piece.placement
    whole = total.shape == placement.shape
    for pair in placement.pairs(piece.tensor, total) if whole else [(piece.tensor, placement.in_region(total))]:
        for mine, value in in_step(*pair):
            mine.add_(value.to(mine.device), alpha=piece.scale / placement.addends / divisor)
