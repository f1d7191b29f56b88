"""Where a local tensor's elements lie in the full parameter.

A placement is a nest of splits. Tensor parallelism keeps *spans* of some dimensions, and what remains is the
*region*. Data-parallel sharding then keeps a *flat range* of the region, in row-major order. The outermost split, the
pipeline stage, needs no description: a rank has no slot for the parameters of other stages.

A placement also names the ranks that take part in each split, and those that hold replicas or addends.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from gradtap.layout.axes import Axis, joint_index, joint_size

Span = tuple[int, int]
"""A half-open range of indices."""

Box = tuple[Span, ...]


def chunk_span(size: int, parts: int, index: int) -> Span:
    """Part `index` of `size` indices, cut as by `torch.chunk`: the last parts may be short or empty."""
    chunk = -(-size // parts)
    return min(index * chunk, size), min((index + 1) * chunk, size)


def fused_spans(sections: Sequence[int], parts: int, index: int) -> list[Span]:
    """Part `index` of each of several sections that lie end to end, as in fused QKV or a gated MLP."""
    offsets = itertools.accumulate(sections, initial=0)
    cuts = (chunk_span(size, parts, index) for size in sections)
    return [(offset + start, offset + stop) for offset, (start, stop) in zip(offsets, cuts, strict=False)]


@dataclass(frozen=True)
class FlatSplit:
    """The region lies at `offset` in a flat buffer, which is cut into `parts` ranges of `chunk` elements."""

    offset: int
    chunk: int
    parts: int
    index: int

    def span(self, numel: int, index: int) -> Span:
        """What range `index` holds of a region of `numel` elements."""
        start = index * self.chunk - self.offset
        return min(max(start, 0), numel), min(max(start + self.chunk, 0), numel)

    def owners(self, numel: int) -> range:
        """The ranges that hold some of a region of `numel` elements."""
        if numel == 0:
            return range(0)
        return range(self.offset // self.chunk, (self.offset + numel - 1) // self.chunk + 1)


@dataclass(frozen=True)
class Placement:
    """The elements of a parameter of `shape` that one rank holds. Placements are equal if they hold the same ones.

    Start from `Placement(shape)`, the whole, and narrow it with `sliced`, then `sharded`. The local tensor is
    one-dimensional after `sharded`, and has the region's shape otherwise.
    """

    shape: tuple[int, ...]
    spans: tuple[tuple[Span, ...], ...] | None = None
    """For each dimension, the spans that the region consists of. None if the region is the whole parameter."""
    flat: FlatSplit | None = None
    split_over: tuple[Axis, ...] = field(default=(), compare=False, repr=False)
    """The ranks along these axes hold other elements."""
    replicated_over: tuple[Axis, ...] = field(default=(), compare=False, repr=False)
    """The ranks along these axes hold the same values. Tensor-parallel ranks and stages each have a flat buffer of
    their own, so along their axes it is the region that is the same, and its flat ranges may be cut at other places."""
    summed_over: tuple[Axis, ...] = field(default=(), compare=False, repr=False)
    """The ranks along these axes hold the same elements, with values that have yet to be added up."""

    def sliced(self, dim: int, spans: Sequence[Span], axis: Axis) -> Placement:
        """Keep these spans of the region along `dim`. Indices past its end are padding, and are dropped."""
        kept = list(self._spans)
        kept[dim] = tuple(part for span in spans for part in _resolve(kept[dim], span))
        narrowed = None if tuple(kept) == Placement(self.shape)._spans else tuple(kept)
        return replace(self, spans=narrowed, split_over=_extended(self.split_over, [axis]))

    def sharded(self, *axes: Axis, chunk: int | None = None, offset: int = 0) -> Placement:
        """Keep this rank's flat range of the region. By default the region is padded and cut on its own."""
        parts = joint_size(axes)
        if chunk is None:
            chunk = -(-math.prod(self.region) // parts)
        flat = FlatSplit(int(offset), int(chunk), parts, joint_index(axes))  # Gemini has NumPy's, which overflow.
        return replace(self, flat=flat, split_over=_extended(self.split_over, axes))

    def replicated(self, *axes: Axis) -> Placement:
        """Note that the ranks along `axes` hold these same values."""
        return replace(self, replicated_over=_extended(self.replicated_over, axes))

    def summed(self, *axes: Axis) -> Placement:
        """Note that the ranks along `axes` each hold an addend, and so are not replicas of each other yet."""
        others = tuple(axis for axis in self.replicated_over if axis not in axes)
        return replace(self, replicated_over=others, summed_over=_extended(self.summed_over, axes))

    @cached_property
    def replicas(self) -> int:
        """How many ranks hold these same values."""
        return joint_size(self.replicated_over)

    @cached_property
    def replica(self) -> int:
        """This rank's index among them."""
        return joint_index(self.replicated_over)

    @cached_property
    def addends(self) -> int:
        """How many ranks' values are still to be summed. It is 1 once they are reduced."""
        return joint_size(self.summed_over)

    @cached_property
    def region(self) -> tuple[int, ...]:
        """The shape of the tensor-parallel slice."""
        return tuple(sum(stop - start for start, stop in spans) for spans in self._spans)

    @cached_property
    def start(self) -> int:
        """Where the local elements begin in the flattened region."""
        return self.flat.span(math.prod(self.region), self.flat.index)[0] if self.flat else 0

    @cached_property
    def numel(self) -> int:
        """How many elements this rank holds."""
        total = math.prod(self.region)
        return self.flat.span(total, self.flat.index)[1] - self.start if self.flat else total

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return (self.numel,) if self.flat else self.region

    @cached_property
    def buffer_start(self) -> int:
        """Where the local elements begin in this rank's range of the flat buffer."""
        if self.flat is None or self.numel == 0:
            return 0
        return self.flat.offset + self.start - self.flat.index * self.flat.chunk

    @cached_property
    def plain_role(self) -> tuple[int, int | None] | None:
        """The number of ranks and this one's index if the parameter is only sharded; the number alone if only
        replicated. A rank can then tell what the others hold."""
        if self.spans is not None:
            return None
        return (self.flat.parts, self.flat.index) if self.flat else (self.replicas, None)

    @cached_property
    def owners(self) -> range:
        """The ranges of the flat split that hold some of the region."""
        assert self.flat is not None
        return self.flat.owners(math.prod(self.region))

    @cached_property
    def shares(self) -> list[tuple[int, int]]:
        """Each of `owners`, with the number of elements that it holds."""
        assert self.flat is not None
        spans = [(owner, self.flat.span(math.prod(self.region), owner)) for owner in self.owners]
        return [(owner, stop - start) for owner, (start, stop) in spans]

    @cached_property
    def equal_share(self) -> int:
        """How many elements each range of the flat split holds, if the region fills all of them; otherwise 0."""
        assert self.flat is not None
        return self.flat.chunk if self.flat.chunk * self.flat.parts == math.prod(self.region) else 0

    def in_buffer(self, buffer: torch.Tensor) -> torch.Tensor:
        """The local tensor, as a view of this rank's range of the flat buffer."""
        return buffer[self.buffer_start : self.buffer_start + self.numel]

    def in_region(self, region: torch.Tensor) -> torch.Tensor:
        """The local tensor, as a view of a tensor that holds the whole region, perhaps followed by padding."""
        if self.flat:
            return region.view(-1)[self.start : self.start + self.numel]
        return region[tuple(slice(size) for size in self.region)] if region.shape != self.region else region

    def pairs(self, local: torch.Tensor, full: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Views of `local` and of `full` that stand for the same elements, and together cover `local`.

        Nothing is copied, so `full` may be a broadcast view, and a write to either side goes through.
        """
        if self.numel == 0:
            return
        if self.spans is None and self.flat is None:
            yield local, full
        elif self.spans is None and full.is_contiguous():
            yield local, self.in_region(full)
        elif self.flat is None:
            yield from self._box_pairs(tuple((0, size) for size in self.region), local, full)
        else:
            done = 0
            for box in _boxes(self.region, self.start, self.start + self.numel):
                shape = [stop - start for start, stop in box]
                yield from self._box_pairs(box, local[done : done + math.prod(shape)].view(shape), full)
                done += math.prod(shape)

    def take(self, full: torch.Tensor) -> torch.Tensor:
        """A copy of the elements of `full` that this rank holds."""
        local = full.new_empty(self.local_shape)
        for mine, theirs in self.pairs(local, full):
            mine.copy_(theirs)
        return local

    def put(self, local: torch.Tensor, full: torch.Tensor) -> None:
        """Copy `local` to its place in `full`."""
        for mine, theirs in self.pairs(local, full):
            theirs.copy_(mine)

    @property
    def _spans(self) -> tuple[tuple[Span, ...], ...]:
        return self.spans or tuple(((0, size),) for size in self.shape)

    def _box_pairs(
        self, box: Box, local: torch.Tensor, full: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Like `pairs`, for a `local` that holds one box of the region."""
        cuts = []
        for spans, span in zip(self._spans, box, strict=True):
            parts = list(_resolve(spans, span))
            offsets = itertools.accumulate((stop - start for start, stop in parts), initial=0)
            cuts.append([(slice(at, at + b - a), slice(a, b)) for at, (a, b) in zip(offsets, parts, strict=False)])
        for cut in itertools.product(*cuts):
            yield local[tuple(mine for mine, _ in cut)], full[tuple(theirs for _, theirs in cut)]


def _extended(axes: tuple[Axis, ...], more: Sequence[Axis]) -> tuple[Axis, ...]:
    return (*axes, *(axis for axis in more if axis.size > 1))


def _resolve(spans: Sequence[Span], wanted: Span) -> Iterator[Span]:
    """The part of `spans` that `wanted` selects, counting along the spans laid end to end."""
    passed = 0
    for start, stop in spans:
        low, high = max(wanted[0] - passed, 0), min(wanted[1] - passed, stop - start)
        if low < high:
            yield start + low, start + high
        passed += stop - start


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """A flat range as boxes, in order: the end of a row, whole rows, and the beginning of a row."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and stop - start >= row:
            rows = (stop - start) // row
            yield ((index, index + rows), *((0, size) for size in shape[1:]))
            start += rows * row
        else:
            end = min(row, within + stop - start)
            yield from (((index, index + 1), *box) for box in _boxes(shape[1:], within, end))
            start += end - within
