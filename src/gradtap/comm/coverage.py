"""The collective part of attaching: the ranks learn each other's parameters, and check that their pieces add up."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradtap.comm.ranks import Ranks
from gradtap.errors import UnsupportedError
from gradtap.layout.catalog import Catalog, Slot


def exchange_catalog(ranks: Ranks, slots: Sequence[Slot], *, heterogeneous: bool, engine: str) -> Catalog:
    """The catalog of the whole model.

    Each element must be counted on exactly one rank. That catches any way of splitting or replicating the model that
    the adapter knows nothing of, where one rank's share would otherwise pass for the whole.
    """
    described = None
    if heterogeneous:
        described = [row for rows in ranks.exchange([slot.describe() for slot in slots]) for row in rows]
    catalog = Catalog(slots, described)
    if not ranks.has_peers:
        return catalog
    counts = [
        entry.slot.placement.numel if entry.slot and entry.speaks_for(entry.slot.placement) else 0
        for entry in catalog.entries
    ]
    for entry, count in zip(catalog.entries, ranks.sum(torch.tensor(counts, dtype=torch.int64)).tolist(), strict=True):
        if count != entry.numel:
            raise UnsupportedError(
                f"{engine}: {entry.name!r} has {entry.numel} elements, but the {ranks.size} ranks account for {count}. "
                "If only some ranks train this model together, pass their process group as group=. Pipeline stages "
                "must keep the names of the unsplit model. Parallelism outside the engine is not supported."
            )
    return catalog
