"""A count sketch of local pieces: each element is added, with a random sign, to one of a few counters.

Drawing a counter for each element would cost many times the addition. So a parameter is read in *tiles* of about
130,000 positions. The elements of a tile are multiplied by one table of signs and summed down its columns, and only the
column sums are scattered. Each tile takes its counters from its own stretch of one table, and has one more sign.
Any two elements then have independent signs, which is all that it takes to keep inner products in expectation.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from gradtap.kernels import fused
from gradtap.kernels.blocks import moved, numbers_on, scratch
from gradtap.kernels.positions import key_of, random_word, random_words, runs
from gradtap.layout.pieces import Piece

# The rows and columns of a tile. Fewer columns are quicker to scatter, but the elements of one column always share a
# counter, which shows in a long sketch. The widths are primes, so that a column of a weight matrix spreads over them.
_NARROW, _WIDE, _NARROW_UP_TO = (128, 1021), (32, 4093), 128

_TILES_AT_ONCE = 64
"""On an accelerator. A CPU takes one at a time, which fits a core's own cache."""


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


def add_run(totals: torch.Tensor, run: Run, seed: int) -> None:
    """Add to a row of `totals`, with torch's own operations."""
    values, total = run.values, totals[run.row]
    # A change of sign is exact in any format, but a CPU is slow at arithmetic in 16 bits.
    dtype = torch.float32 if values.is_cpu and values.dtype is not torch.float64 else values.dtype
    table = tables(total.numel(), seed, values.device, dtype)
    for tile, column, sums in _column_sums(run.start, values, table):
        if sums.dim() == 1:
            offset, sign = _draw(run.key, tile, table.stretches)
            chosen = table.counters[offset + column : offset + column + sums.numel()]
            total.index_add_(0, chosen, sums.double(), alpha=sign / run.scale)
        else:
            draws = [_draw(run.key, tile + at, table.stretches) for at in range(len(sums))]
            offsets, signs = numbers_on(values.device, draws, torch.int64).T
            chosen = table.counters.unfold(0, table.width, 1).index_select(0, offsets)
            total.index_add_(0, chosen.view(-1), (sums * signs.double()[:, None]).view(-1), alpha=1 / run.scale)


def _can_wait(values: torch.Tensor, piece: Piece) -> bool:
    """Whether a run is a dense part of the piece itself. Keeping the copies that `runs` makes would take memory."""
    return values.is_contiguous() and (values is piece.values or torch._C._is_alias_of(values, piece.values))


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
                add_run(expected, run, 0)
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


def _column_sums(start: int, values: torch.Tensor, table: Tables) -> Iterator[tuple[int, int, torch.Tensor]]:
    """A tile, a column, and the signed sums of the columns from there on. Several whole tiles come as a row each."""
    signs, _, height, width = table
    done, numel, area, on_host = 0, values.numel(), height * width, values.is_cpu
    wide = torch.float64 if signs.dtype is torch.float64 else torch.float32
    while done < numel:
        tile, first = divmod(start + done, area)
        column, count = first % width, min(area - first, numel - done)
        if count == area and not on_host:
            count *= min((numel - done) // area, _TILES_AT_ONCE)
        part = values if count == numel else values[done : done + count]
        if count > area:
            yield tile, 0, (part.reshape(-1, area) * signs).view(-1, height, width).sum(1, dtype=wide)
        elif column + count <= width:
            yield tile, column, part * signs[first : first + count]
        else:
            some = signs if count == area else signs[first : first + count]
            yield tile, 0, _signed_rows(part, some, column, width).sum(0, dtype=wide)
        done += count


def _signed_rows(values: torch.Tensor, signs: torch.Tensor, column: int, width: int) -> torch.Tensor:
    """The products in rows of `width`, beginning at `column`, with zeros before and after them."""
    end = column + values.numel()
    padding = -end % width
    room = inner = scratch(end + padding, signs.dtype, values.device, 1)
    if column or padding:
        inner = room[column:end]
        if column:
            room[:column].zero_()
        if padding:
            room[end:].zero_()
    if values.dtype is signs.dtype:
        torch.mul(values, signs, out=inner)
    else:
        inner.copy_(values).mul_(signs)
    return room.view(-1, width)
