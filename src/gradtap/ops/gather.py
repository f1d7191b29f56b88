"""Whole tensors from pieces, a bucket at a time."""

from __future__ import annotations

import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from gradtap.comm.call import Call, Flags
from gradtap.comm.ranks import Ranks
from gradtap.errors import GradtapError
from gradtap.internals import Core
from gradtap.kernels.blocks import in_step, staging
from gradtap.layout.axes import Axis
from gradtap.layout.catalog import Entry
from gradtap.layout.pieces import Piece, Pieces
from gradtap.layout.placement import FlatSplit, Placement
from gradtap.sources.access import Access

BUCKET_BYTES = 8 << 20

# A bucket with at most this many owners is broadcast by them. That beats gloo's all-gather, and under ZeRO-1/2, where
# a bucket lies on one rank or two, an all-gather would send mostly padding.
MAX_BROADCASTS = {"cpu": 8, "accelerator": 2}

# Much of the cost of a view is autograd's record of its base. torch has no public switch for that.
_untracked_views = Core.untracked_views(Core.module()) or contextlib.nullcontext

_SCALE, _DTYPE = operator.attrgetter("scale"), operator.attrgetter("dtype")

T = TypeVar("T")
Item = tuple[Entry, Pieces, torch.Tensor]
"""An entry, this rank's pieces of it, and the tensor to assemble it in."""


def in_buckets(items: Sequence[T], entry_of: Callable[[T], Entry]) -> Iterator[list[T]]:
    """Runs of items of one dtype and at most BUCKET_BYTES. A larger tensor is a bucket of its own."""
    bucket: list[T] = []
    filled = 0
    for item in items:
        entry = entry_of(item)
        if bucket and (filled + entry.nbytes > BUCKET_BYTES or entry.dtype != entry_of(bucket[0]).dtype):
            yield bucket
            bucket, filled = [], 0
        bucket.append(item)
        filled += entry.nbytes
    if bucket:
        yield bucket


class Gather:
    """Assembles entries of an access, named by their positions in it.

    Without a `call` in which the ranks can compare their layouts, everything takes the route that suits any.
    """

    def __init__(self, call: Call | None, access: Access) -> None:
        self.access, self._ranks = access, access.ranks
        roles = [some[0].placement.plain_role if some and call else None for some in access.pieces]
        sharded, replicated = (self._ranks.size, self._ranks.rank), (self._ranks.size, None)
        share = call.share if call else Flags
        self._not_sharded = share([role != sharded for role in roles])
        self._not_replicated = share([role != replicated for role in roles])
        self._reserved: dict[int, torch.Tensor] = {}
        self._staging: torch.Tensor | None = None
        self._on_host = self._ranks.device.type == "cpu"
        """Whether the results lie there, as well as what is sent."""

    def reserve(self, device: torch.device, wanted: Callable[[Entry], bool] = lambda _: True) -> None:
        """Allocate the results before the agreement, so that a rank without room fails together with the others."""
        entries = self.access.entries
        self._on_host &= device.type == "cpu"
        try:
            for at, entry in enumerate(entries):
                if wanted(entry):
                    self._reserved[at] = _allocate(entry, device)
            if self._ranks.size > 1 and len(entries) > 1:
                self._stage(min(sum(entry.nbytes for entry in entries), BUCKET_BYTES), torch.uint8)
        except RuntimeError as error:
            self._reserved.clear()
            raise GradtapError(
                f"there is no room for the full tensors on {device} ({str(error).splitlines()[0]}). Take fewer with "
                "select(...), or stream them with items()."
            ) from error

    def reserved(self) -> dict[Entry, torch.Tensor | None]:
        """The entries that `reserve` was asked for. This rank still serves the others."""
        entries, wanted = self.access.entries, set(self._reserved)
        return {
            entries[at]: tensor
            for bucket, tensors in self.buckets(range(len(entries)))
            for at, tensor in zip(bucket, tensors, strict=True)
            if at in wanted
        }

    def buckets(self, positions: Sequence[int]) -> Iterator[tuple[list[int], list[torch.Tensor | None]]]:
        """Each bucket's positions, and their values; None for an entry that has none."""
        present, unreduced = self.access.present, self.access.unreduced
        not_sharded, not_replicated = self._not_sharded.resolve(), self._not_replicated.resolve()
        entries, pieces = self.access.entries, self.access.pieces
        by_sum, by_copy, by_ranges = self._by_sum, self._by_copy, self._by_ranges
        for bucket in in_buckets(positions, entries.__getitem__):
            wholes = {at: self._result(at) for at in bucket if present[at]}
            routes: dict[Callable[..., None], list[Item]] = defaultdict(list)
            for at, whole in wholes.items():
                if unreduced[at] or (not_sharded[at] and not_replicated[at]):
                    route = by_sum
                else:
                    route = by_copy if not_sharded[at] else by_ranges
                routes[route].append((entries[at], pieces[at], whole))
            for send, items in routes.items():
                send(items)
            yield bucket, [wholes.get(at) for at in bucket]

    def _result(self, at: int) -> torch.Tensor:
        result = self._reserved.pop(at, None)
        return _allocate(self.access.entries[at], self._ranks.device) if result is None else result

    def _stage(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        nbytes = numel * dtype.itemsize
        if self._staging is None or len(self._staging) < nbytes:
            self._staging = None  # The old buffer is freed first, so that both are never held at once.
            self._staging = staging(nbytes, self._ranks.device, BUCKET_BYTES)
        return self._staging[:nbytes].view(dtype)

    def _wire(self, items: list[Item]) -> tuple[torch.Tensor, bool]:
        """A flat buffer for the items, and whether it is the result itself, as it can be for a single one."""
        first = items[0][2]
        if len(items) == 1 and first.device == self._ranks.device:
            return first.view(-1), True
        return self._stage(sum(entry.numel for entry, _, _ in items), first.dtype), False

    def _by_copy(self, items: list[Item]) -> None:
        """Every rank has the whole value already."""
        for _, (piece,), whole in items:
            _unscale_into(whole, piece)

    def _by_sum(self, items: list[Item]) -> None:
        """Any layout at all: each rank adds its pieces to zeros, and one all-reduce completes them."""
        wire, in_place = self._wire(items)
        wire.fill_(-0.0)  # Adding -0.0 leaves the sign of a zero as it is, where adding 0.0 would not.
        parts = wire.split([entry.numel for entry, _, _ in items])
        for (entry, pieces, _), part in zip(items, parts, strict=True):
            for piece in pieces:
                if entry.speaks_for(piece.placement):
                    for pair in piece.placement.pairs(piece.tensor, part.view(entry.shape)):
                        for mine, total in in_step(*pair):
                            total.add_(mine.to(total.device), alpha=1 / piece.scale)
        self._ranks.sum(wire)
        if not in_place:
            for (entry, _, whole), part in zip(items, parts, strict=True):
                whole.copy_(part.view(entry.shape))

    def _by_ranges(self, items: list[Item]) -> None:
        """Each rank has a flat range, and knows the others' from its own split."""
        placements = [pieces[0].placement for _, pieces, _ in items]
        limit = MAX_BROADCASTS["cpu" if self._ranks.device.type == "cpu" else "accelerator"]
        if self._on_host and len(items) > 1 and self._ranks.size <= limit:
            shares = [placement.equal_share for placement in placements]
            if all(shares):
                self._by_rows(items, shares)
                return
        owners = {placement.owners for placement in placements}
        if all(len(some) <= limit for some in owners) and len(set().union(*owners)) <= limit:
            self._by_broadcast(items)
            return
        splits = [placement.flat for placement in placements if placement.flat]
        padded = sum(split.chunk for split in splits) * self._ranks.size
        if all(split.offset == 0 for split in splits) and padded <= 2 * sum(entry.numel for entry, _, _ in items):
            self._by_all_gather(items, splits)
        else:
            self._by_sum(items)

    def _by_broadcast(self, items: list[Item]) -> None:
        by_owner: dict[int, list[int]] = defaultdict(list)
        for _, (piece,), _ in items:
            for owner, size in piece.placement.shares:
                by_owner[owner].append(size)
        sizes = dict(sorted(by_owner.items()))
        wire, in_place = self._wire(items)
        segments = dict(zip(sizes, wire.split([sum(some) for some in sizes.values()]), strict=True))
        if mine := [piece for _, (piece,), _ in items if piece.placement.numel]:
            _pack(mine, segments[self._ranks.rank])
        self._ranks.broadcast_(list(segments.items()))
        if in_place:
            return
        parts = {owner: iter(segment.split(sizes[owner])) for owner, segment in segments.items()}
        for _, (piece,), whole in items:
            if some := [next(parts[owner]) for owner in piece.placement.owners]:
                _concatenate(some, whole.view(-1))

    def _by_rows(self, items: list[Item], shares: list[int]) -> None:
        """The same messages as `_by_broadcast`, with fewer views, which on a CPU cost more than small tensors do."""
        size = self._ranks.size
        rows = self._stage(sum(shares) * size, items[0][2].dtype).view(size, -1)
        _pack([piece for _, (piece,), _ in items], rows[self._ranks.rank])
        self._ranks.broadcast_(list(enumerate(rows)))
        with _untracked_views():
            torch.split_with_sizes_copy(rows, shares, dim=1, out=[whole.view(size, -1) for _, _, whole in items])

    def _by_all_gather(self, items: list[Item], splits: list[FlatSplit]) -> None:
        chunks = [split.chunk for split in splits]
        rows = self._stage(sum(chunks) * self._ranks.size, items[0][2].dtype).view(self._ranks.size, -1)
        columns = rows.split(chunks, dim=1)
        for (_, (piece,), _), column in zip(items, columns, strict=True):
            _unscale_into(column[self._ranks.rank, : piece.placement.numel], piece)
        self._ranks.all_gather_(rows)
        for (entry, _, whole), column, chunk in zip(items, columns, chunks, strict=True):
            full, rest = divmod(entry.numel, max(chunk, 1))
            whole.view(-1)[: full * chunk].view(full, chunk).copy_(column[:full])
            if rest:
                whole.view(-1)[full * chunk :].copy_(column[full, :rest])


def whole_piece(tensor: torch.Tensor, ranks: Ranks) -> Piece:
    """A gathered tensor as a piece, of which every rank has a replica."""
    return Piece(tensor, Placement(tuple(tensor.shape), replicated_over=(Axis.of("all", ranks.group),)))


def _allocate(entry: Entry, device: torch.device) -> torch.Tensor:
    if entry.shape:  # Torch parses separate sizes much faster than a tuple.
        return torch.empty(*entry.shape, dtype=entry.dtype, device=device)
    return torch.empty((), dtype=entry.dtype, device=device)


def _pack(pieces: Sequence[Piece], target: torch.Tensor) -> None:
    """Lay flat pieces end to end, without their scale."""
    tensors = [piece.values for piece in pieces]
    traits = map(_SCALE, pieces), map(_DTYPE, tensors), map(torch.Tensor.get_device, tensors)
    if all(len(set(trait)) == 1 for trait in traits):
        is_flat = set(map(torch.Tensor.dim, tensors)) == {1}
        _concatenate(tensors if is_flat else [piece.tensor for piece in pieces], target)
        if pieces[0].scale != 1:
            target.div_(pieces[0].scale)
        return
    for piece, part in zip(pieces, target.split([piece.placement.numel for piece in pieces]), strict=True):
        _unscale_into(part, piece)


def _concatenate(parts: list[torch.Tensor], target: torch.Tensor) -> None:
    if parts[0].get_device() == target.get_device():
        torch.cat(parts, out=target)
        return
    for part, place in zip(parts, target.split([len(part) for part in parts]), strict=True):
        place.copy_(part)


def _unscale_into(target: torch.Tensor, piece: Piece) -> None:
    target.copy_(piece.tensor)
    if piece.scale != 1:
        target.div_(piece.scale)
