"""A function of whole tensors, each on one rank.

Each parameter has an *owner*. In a round, every owner collects one bucket of its parameters from the ranks that hold
them, all owners compute at the same time, and each sends the holders their parts of the results.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gradtap.comm.call import Call
from gradtap.errors import BadValueError
from gradtap.layout.catalog import Entry
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import FlatSplit, Placement
from gradtap.ops import arguments
from gradtap.ops.edit import assign, replace, store
from gradtap.ops.gather import Gather, in_buckets
from gradtap.ops.memory import require_room
from gradtap.sources.access import Access

Function = Callable[[str, torch.Tensor], object]
Wholes = dict[int, torch.Tensor]
"""Full tensors, by the position of their entry."""

_MOST_REPLICAS = 4
"""An owner would send each replica its own copy, so for more than this a broadcast is quicker."""


class Owners:
    """Gives each parameter a rank when it is first transformed, and never moves it."""

    def __init__(self) -> None:
        self._by_name: dict[str, int] = {}
        self._loads: dict[int, int] = defaultdict(int)

    def of(self, entries: Sequence[Entry], size: int) -> list[int]:
        """The largest goes first, each to the rank that has least. All ranks must ask alike."""
        new = [entry for entry in entries if self._by_name.get(entry.name, size) >= size]
        heap = sorted((self._loads[rank], rank) for rank in range(size)) if new else []
        for entry in sorted(new, key=lambda entry: -entry.numel):
            rank = self._by_name[entry.name] = heap[0][1]
            self._loads[rank] += entry.numel
            heapq.heapreplace(heap, (self._loads[rank], rank))
        return [self._by_name[entry.name] for entry in entries]


class _Part(NamedTuple):
    """What one rank holds of an entry."""

    at: int
    placement: Placement
    gives: bool
    """Whether it is the replica that sends its values to the owner."""


class Transform:
    """Make it inside the call, and `run` it afterwards. `device` is where `fn` gets its tensors."""

    def __init__(self, call: Call, access: Access, fn: object, device: torch.device) -> None:
        if not callable(fn):
            raise BadValueError(f"transform_() takes a function of a name and a tensor, not {type(fn).__name__}.")
        self._fn: Function = fn
        self._access, self._ranks, self._device = access, access.ranks, device
        largest = max((entry.nbytes for entry in access.entries), default=0)
        mend = "Leave the largest parameters out with select(...)."
        require_room(2 * largest, device, "transform_()", mend, on_every_rank=False)
        self._gather = Gather(call, access)
        places = {at: access.place(at) for at, entry in enumerate(access.entries) if entry.slot}
        copies = access.source.copies(access.entries)
        self._widespread = call.share(
            at in places and self._is_widespread(places[at], some) for at, some in enumerate(copies)
        )
        self._mine = {
            at: _Part(at, place, bool(access.pieces[at]) and access.entries[at].speaks_for(place))
            for at, place in places.items()
            if place.numel
        }
        self._theirs: dict[int, list[tuple[int, _Part]]] = defaultdict(list)
        """For each entry that this rank owns, the ranks that hold some of it, and what."""
        self._unreduced: list[bool] = []
        self._broadcast: list[bool] = []

    def run(self, owners: Owners, new_call: Callable[[], Call]) -> None:
        """Each round's functions run inside a call, so that an exception in one stops all ranks."""
        access, entries = self._access, self._access.entries
        self._unreduced, self._broadcast = access.unreduced, self._widespread.resolve()
        owned: list[list[int]] = [[] for _ in range(self._ranks.size)]
        for at, (owner, present) in enumerate(zip(owners.of(entries, len(owned)), access.present, strict=True)):
            if present:
                owned[owner].append(at)
        self._tell_owners(owned)
        for buckets in itertools.zip_longest(*(in_buckets(some, entries.__getitem__) for some in owned)):
            turns = [(owner, bucket) for owner, bucket in enumerate(buckets) if bucket]
            wholes: Wholes = {}
            for owner, bucket in turns:
                wholes.update(self._collect(owner, bucket))
            with new_call():
                for at in wholes:
                    # A result may be a buffer that `fn` fills again in its next call.
                    wholes[at] = self._result(entries[at], wholes[at], copy=len(wholes) > 1)
            for owner, bucket in turns:
                self._hand_back(owner, bucket, wholes)

    def _is_widespread(self, place: Placement, copies: Sequence[Piece]) -> bool:
        """Whether the ranks need so much of the result that all may as well get the whole."""
        everywhere = place.replicas == self._ranks.size or place.replicas > _MOST_REPLICAS
        return everywhere or any(copy.placement != place for copy in copies)

    def _tell_owners(self, owned: Sequence[Sequence[int]]) -> None:
        told = [[_described(self._mine[at]) for at in some if at in self._mine] for some in owned]
        for rank, rows in enumerate(self._ranks.exchange_pairwise(told)):
            for row in rows:
                self._theirs[row[0]].append((rank, _part(row, self._access.entries[row[0]].shape)))

    @torch.no_grad()
    def _result(self, entry: Entry, whole: torch.Tensor, *, copy: bool) -> torch.Tensor:
        result = self._fn(entry.name, whole.to(self._device))
        if not isinstance(result, torch.Tensor) or result.shape != entry.shape:
            got = f"the shape {tuple(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
            raise BadValueError(
                f"the function for transform_() must return a tensor of the shape {entry.shape} for {entry.name!r}, "
                f"not {got}. To leave a tensor as it is, return it."
            )
        return arguments.tensor(entry, result).to(whole.device, whole.dtype, copy=copy).contiguous()

    # To the owner

    def _collect(self, owner: int, bucket: list[int]) -> Wholes:
        """The bucket's tensors on its owner, and nothing on the other ranks."""
        ranks, entries, pieces = self._ranks, self._access.entries, self._access.pieces
        wholes: Wholes = {}
        for some, sums in self._gather.buckets([at for at in bucket if self._unreduced[at]]):
            wholes.update({at: whole for at, whole in zip(some, sums, strict=True) if whole is not None})
        reduced = [at for at in bucket if not self._unreduced[at]]
        given = [part for part in self._own_parts(reduced) if part.gives]
        if ranks.rank != owner:
            wire, views = self._wire(given)
            for part, view in zip(given, views, strict=True):
                _unscale(view, pieces[part.at][0].tensor, pieces[part.at][0].scale)
            ranks.transfer(sends={owner: wire} if given else {})
            return {}
        for at in reduced:
            wholes[at] = torch.zeros(entries[at].shape, dtype=entries[at].dtype, device=ranks.device)
        for part in given:
            for mine, place in part.placement.pairs(pieces[part.at][0].tensor, wholes[part.at]):
                _unscale(place, mine, pieces[part.at][0].scale)
        coming = self._by_peer(reduced, only_giving=True)
        direct = {rank: room for rank, parts in coming.items() if (room := _as_view(parts, wholes)) is not None}
        staged = {rank: self._wire(parts) for rank, parts in coming.items() if rank not in direct}
        ranks.transfer(receives=direct | {rank: wire for rank, (wire, _) in staged.items()})
        for rank, (_, views) in staged.items():
            for part, view in zip(coming[rank], views, strict=True):
                part.placement.put(view, wholes[part.at])
        return dict(sorted(wholes.items()))

    # And back

    def _hand_back(self, owner: int, bucket: list[int], wholes: Wholes) -> None:
        for_all = [at for at in bucket if self._unreduced[at] or self._broadcast[at]]
        if for_all:
            self._hand_to_all(owner, for_all, wholes)
        if in_parts := sorted(set(bucket).difference(for_all)):
            self._hand_out_parts(owner, in_parts, wholes)

    def _hand_to_all(self, owner: int, positions: list[int], wholes: Wholes) -> None:
        entries = [self._access.entries[at] for at in positions]
        parts = [_Part(at, Placement(entry.shape), True) for at, entry in zip(positions, entries, strict=True)]
        if self._ranks.rank == owner:
            wire, values = self._packed(parts, wholes), [wholes[at] for at in positions]
        else:
            wire, values = self._wire(parts)
        if len(wire):
            self._ranks.broadcast_([(owner, wire)])
        assign(self._access.source, dict(zip(entries, values, strict=True)))

    def _hand_out_parts(self, owner: int, positions: list[int], wholes: Wholes) -> None:
        ranks, source, entries = self._ranks, self._access.source, self._access.entries
        if ranks.rank == owner:
            wanted = self._by_peer(positions, only_giving=False)
            packed = {parts: self._packed(parts, wholes) for parts in set(wanted.values())}  # Replicas share one.
            ranks.transfer(sends={rank: packed[parts] for rank, parts in wanted.items()})
            assign(source, {entries[at]: wholes[at] for at in positions})
            return
        wire, views = self._wire(parts := self._own_parts(positions))
        ranks.transfer(receives={owner: wire} if parts else {})
        received = {entries[part.at]: view for part, view in zip(parts, views, strict=True)}

        def fill(entry: Entry, piece: Piece) -> None:
            if entry in received:
                store(Piece(piece.tensor, Placement(piece.placement.local_shape), piece.scale), received[entry])

        replace(source, [entries[at] for at in positions], fill)

    # Messages

    def _own_parts(self, positions: list[int]) -> list[_Part]:
        return [self._mine[at] for at in positions if at in self._mine]

    def _by_peer(self, positions: list[int], *, only_giving: bool) -> dict[int, tuple[_Part, ...]]:
        found: dict[int, list[_Part]] = defaultdict(list)
        for at in positions:
            for rank, part in self._theirs[at]:
                if rank != self._ranks.rank and (part.gives or not only_giving):
                    found[rank].append(part._replace(gives=only_giving))
        return {rank: tuple(parts) for rank, parts in found.items()}

    def _wire(self, parts: Sequence[_Part]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """A flat buffer for some parts of one bucket, and a view of it for each."""
        sizes = [part.placement.numel for part in parts]
        dtype = self._access.entries[parts[0].at].dtype if parts else torch.float32
        wire = torch.empty(sum(sizes), dtype=dtype, device=self._ranks.device)
        return wire, [v.view(part.placement.local_shape) for part, v in zip(parts, wire.split(sizes), strict=False)]

    def _packed(self, parts: Sequence[_Part], wholes: Wholes) -> torch.Tensor:
        if (direct := _as_view(parts, wholes)) is not None:
            return direct
        wire, views = self._wire(parts)
        for part, view in zip(parts, views, strict=True):
            for mine, place in part.placement.pairs(view, wholes[part.at]):
                mine.copy_(place)
        return wire


def _as_view(parts: Sequence[_Part], wholes: Wholes) -> torch.Tensor | None:
    """A message that is one stretch of one tensor needs no buffer of its own. Large tensors travel like that."""
    if len(parts) > 1 or parts[0].placement.spans is not None:
        return None
    return parts[0].placement.in_region(wholes[parts[0].at]).view(-1)


def _unscale(target: torch.Tensor, values: torch.Tensor, scale: float) -> None:
    target.copy_(values)
    if scale != 1:
        target.div_(scale)


def _described(part: _Part) -> list[Any]:
    flat = part.placement.flat
    return [part.at, part.placement.spans, flat and dataclasses.astuple(flat), part.gives]


def _part(described: list[Any], shape: tuple[int, ...]) -> _Part:
    at, spans, flat, gives = described
    kept = spans and tuple(tuple((start, stop) for start, stop in some) for some in spans)
    return _Part(at, Placement(shape, kept, flat and FlatSplit(*flat)), gives)
