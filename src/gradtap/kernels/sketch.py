"""A count sketch of local pieces: each element is added, with a random sign, to one of a few counters.

Drawing a counter for each element would cost many times the addition. So a parameter is read in *tiles* of about
130,000 positions. The elements of a tile are multiplied by one table of signs and summed down its columns, and only the
column sums are scattered. Each tile takes its counters from its own stretch of one table, and has one more sign.
Any two elements then have independent signs, which is all that it takes to keep inner products in expectation.
"""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from gradtap.kernels import fused
from gradtap.kernels.blocks import HOST, moved, numbers_on
from gradtap.kernels.positions import key_of, random_word, random_words, runs
from gradtap.layout.pieces import Piece

# The rows and columns of a tile. Fewer columns are quicker to scatter, but the elements of one column always share a
# counter, which shows in a long sketch. The widths are primes, so that a column of a weight matrix spreads over them.
_NARROW, _WIDE, _NARROW_UP_TO = (128, 1021), (32, 4093), 128

_TILES_AT_ONCE = 64

_layer_norm_backward = torch.ops.aten.native_layer_norm_backward.default


class Term(NamedTuple):
    row: int
    """The row of the result that it is added to."""
    name: str
    piece: Piece


class Run(NamedTuple):
    """Values at consecutive positions of one parameter."""

    values: torch.Tensor
    start: int
    key: int
    """What the draws of the parameter's tiles depend on."""
    scale: float
    row: int


class Tables(NamedTuple):
    signs: torch.Tensor
    """One for each position in a tile, end to end."""
    counters: torch.Tensor
    """Random numbers below the sketch's size."""
    height: int
    width: int

    @property
    def stretches(self) -> int:
        """In how many places a tile's stretch of the counters can begin."""
        return self.counters.numel() - self.width + 1


def sketches(terms: Iterable[Term], rows: int, size: int, seed: int, device: torch.device) -> torch.Tensor:
    """`rows` sketches of `size` fp64 counters, of the pieces without their scale. There is no synchronisation."""
    totals: dict[torch.device, torch.Tensor] = {}
    batches: dict[tuple[torch.device, torch.dtype], list[Run]] = defaultdict(list)
    for row, name, piece in terms:
        if (home := piece.values.device) not in totals:
            totals[home] = torch.zeros(rows, size, dtype=torch.float64, device=home)
        for start, values in runs(piece.values, piece.placement):
            run = Run(values, start, _key(name, seed), piece.scale, row)
            if fused.may_serve(values) and _can_wait(values, piece) and _is_fused(home, values.dtype):
                batches[home, values.dtype].append(run)
            else:
                add_run(totals[home], run, seed)
    for (home, _), batch in batches.items():
        _add_fused(totals[home], batch, seed)
    parts = [moved(total, device) for total in totals.values()]
    return functools.reduce(torch.add, parts) if parts else torch.zeros(rows, size, dtype=torch.float64, device=device)


def begin_sketch(name: str, piece: Piece, size: int, seed: int) -> Callable[[], torch.Tensor]:
    """Reads the piece now, and returns what finishes its sketch, on the piece's device.

    Between autograd's own operations a CPU finds nothing in its caches, so each further operation there costs several
    times what it does in a loop.
    """
    if not piece.values.is_cpu:
        return functools.partial(torch.squeeze, sketches([Term(0, name, piece)], 1, size, seed, piece.values.device), 0)
    key, folded = _key(name, seed), list[_Folded]()
    for start, values in runs(piece.values, piece.placement):
        folded += _fold(Run(values, start, key, piece.scale, 0), size, seed)
    return lambda: _scatter(folded, torch.zeros(size, dtype=torch.float64, device=HOST))


def add_run(totals: torch.Tensor, run: Run, seed: int) -> None:
    """Add to a row of `totals`, with torch's own operations."""
    if run.values.is_cpu:
        _scatter(_fold(run, totals.shape[1], seed), totals[run.row])
    else:
        add_on_accelerator(totals, run, seed)


def add_on_accelerator(totals: torch.Tensor, run: Run, seed: int) -> None:
    """Many tiles go into one launch. They stay in their own dtype, since a change of sign is exact in any."""
    values, total = run.values, totals[run.row]
    signs, counters, height, width = table = tables(len(total), seed, values.device, values.dtype)
    area, done = height * width, 0
    while done < len(values):
        tile, first = divmod(run.start + done, area)
        if whole := 0 if first else min((len(values) - done) // area, _TILES_AT_ONCE):
            count = whole * area
            signed = values[done : done + count].reshape(whole, area) * signs
        else:
            count = min(area - first, len(values) - done)
            signed = values[done : done + count] * signs[first : first + count]
            signed = torch.constant_pad_nd(signed, (first % width, -(first + count) % width))
        sums = signed.view(whole or 1, -1, width).sum(1, dtype=torch.promote_types(values.dtype, torch.float32))
        draws = [_draw(run.key, tile + at, table.stretches) for at in range(len(sums))]
        offsets, flips = numbers_on(values.device, draws, torch.int64).T
        chosen = counters.unfold(0, width, 1).index_select(0, offsets)
        total.index_add_(0, chosen.view(-1), (sums * flips.double()[:, None]).view(-1), alpha=1 / run.scale)
        done += count


_Folded = tuple[torch.Tensor, torch.Tensor, float]
"""A tile's column sums, their counters, and what they are to be multiplied by."""


def _fold(run: Run, size: int, seed: int) -> Iterator[_Folded]:
    dtype = torch.float64 if run.values.dtype is torch.float64 else torch.float32
    return _host_sketcher(size, seed, dtype, threading.get_ident()).fold(run)


def _scatter(folded: Iterable[_Folded], total: torch.Tensor) -> torch.Tensor:
    for sums, chosen, factor in folded:
        total.index_add_(0, chosen, sums.double(), alpha=factor)
    return total


class _Frame(NamedTuple):
    """Views for some consecutive positions of a tile."""

    signs: torch.Tensor
    products: torch.Tensor
    padding: list[torch.Tensor]
    """What lies before and after the products in their first and last row."""
    rows: torch.Tensor
    """All of that. If it is only one row, it is the products alone, and has one dimension."""


class _HostSketcher:
    """A CPU takes one tile at a time, which fits a core's own cache.

    Making a view costs as much as sketching thousands of values, and every step needs the same views. So they are kept.
    """

    def __init__(self, table: Tables) -> None:
        self._table = table
        self._room = torch.empty_like(table.signs)
        signs = table.signs.view(table.height, table.width)
        self._layer = signs, [table.width], signs.new_zeros(table.height, 1), signs.new_ones(table.height, 1), signs[0]
        """The input, shape, means, inverse deviations and weight of a layer norm that leaves the signs as they are."""
        self._frames: dict[tuple[int, int], _Frame] = {}
        self._plans: dict[tuple[int, int, int], tuple[list[int], list[tuple[_Frame, torch.Tensor, int]]]] = {}

    def fold(self, run: Run) -> Iterator[_Folded]:
        values, is_narrower, area = run.values, run.values.dtype is not self._room.dtype, self._room.numel()
        if (place := (run.key, run.start, values.numel())) not in self._plans:
            self._plans[place] = self._plan(*place)
        counts, steps = self._plans[place]
        parts = values.split_with_sizes(counts) if len(counts) != 1 else [values]
        for part, ((signs, products, padding, rows), chosen, sign) in zip(parts, steps, strict=True):
            if rows is products:
                yield part * signs, chosen, sign / run.scale
                continue
            if part.numel() == area:
                yield self._fold_tile(products.copy_(part) if is_narrower else part), chosen, sign / run.scale
                continue
            if is_narrower:
                products.copy_(part).mul_(signs)
            else:
                torch.mul(part, signs, out=products)
            for gap in padding:
                gap.zero_()
            yield rows.sum(0), chosen, sign / run.scale

    def _fold_tile(self, values: torch.Tensor) -> torch.Tensor:
        """The gradient of that layer's weight is the products' column sums. Torch stores no product for it."""
        rows = values.view(self._table.height, self._table.width)
        sums: torch.Tensor = _layer_norm_backward(rows, *self._layer, None, [False, True, False])[1]
        return sums

    def _plan(self, key: int, start: int, numel: int) -> tuple[list[int], list[tuple[_Frame, torch.Tensor, int]]]:
        """How many of a run's values lie in each tile; and for each tile its frame, its counters and its sign."""
        table, counts, steps, end = self._table, [], [], start + numel
        while start < end:
            tile, first = divmod(start, len(table.signs))
            counts.append(count := min(len(table.signs) - first, end - start))
            frame, (offset, sign) = self._frame(first, count), _draw(key, tile, table.stretches)
            offset += first % table.width if frame.rows is frame.products else 0
            steps.append((frame, table.counters[offset : offset + frame.rows.shape[-1]], sign))
            start += count
        return counts, steps

    def _frame(self, first: int, count: int) -> _Frame:
        if (first, count) not in self._frames:
            width, signs = self._table.width, self._table.signs[first : first + count]
            column, after = first % width, -(first + count) % width
            rows = self._room[: column + count + after]
            head, products, tail = rows[:column], rows[column : column + count], rows[column + count :]
            if len(rows) == width:
                frame = _Frame(signs, products, [], products)
            else:
                frame = _Frame(signs, products, [gap for gap in (head, tail) if len(gap)], rows.view(-1, width))
            self._frames[first, count] = frame
        return self._frames[first, count]


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)
def _host_sketcher(size: int, seed: int, dtype: torch.dtype, thread: int) -> _HostSketcher:
    """Each thread has its own, since it writes to it."""
    return _HostSketcher(tables(size, seed, HOST, dtype))


def _can_wait(values: torch.Tensor, piece: Piece) -> bool:
    """Whether a run is a dense part of the piece itself. Keeping the copies that `runs` makes would take memory."""
    return values.is_contiguous() and values.untyped_storage().data_ptr() == piece.values.untyped_storage().data_ptr()


def _add_fused(totals: torch.Tensor, batch: Sequence[Run], seed: int) -> None:
    fused.launchers().add_sketches(totals, batch, *tables(totals.shape[1], seed, totals.device, torch.int8))


def _is_fused(device: torch.device, dtype: torch.dtype) -> bool:
    def check() -> None:
        samples = fused.finite_samples(device, dtype)
        batch = [Run(values, 70_001 * at, key_of(at), 1.0 + at, at % 2) for at, values in enumerate(samples)]
        for size in _NARROW_UP_TO, _NARROW_UP_TO + 1:
            found, expected = torch.zeros(2, 2, size, dtype=torch.float64, device=device)
            _add_fused(found, batch, 0)
            for run in batch:
                add_on_accelerator(expected, run, 0)
            fused.require_close(found, expected, margin=1e-3)

    return fused.has_passed("sketches", device, (dtype,), check)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def tables(size: int, seed: int, device: torch.device, dtype: torch.dtype) -> Tables:
    """What all tiles share, with the signs in `dtype`."""

    def words(count: int, purpose: str) -> torch.Tensor:
        return random_words(torch.arange(count, device=device), key_of(purpose, seed))

    height, width = _NARROW if size <= _NARROW_UP_TO else _WIDE
    signs = (words(height * width, "signs") >= 0).to(dtype).mul_(2).sub_(1)
    # Two columns that draw the same stretch share a counter. With a table this long, that adds little to the variance.
    counters = words(max(1 << 17, min(4 * size, 1 << 22), size + width), "counters").remainder_(size)
    return Tables(signs, counters.int(), height, width)


_key = functools.lru_cache(maxsize=1 << 16)(key_of)


def _draw(key: int, tile: int, stretches: int) -> tuple[int, int]:
    """Where a tile's stretch of the table of counters begins, and the tile's sign."""
    word = random_word(tile, key)
    return (word >> 1) % stretches, 1 if word & 1 else -1
