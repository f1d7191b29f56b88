"""A count sketch of local pieces: each element is added, with a random sign, to one of a few counters.

Drawing a counter for each element would cost many times the addition. So a parameter is read in *tiles* of ROWS by
WIDTH positions. The elements of a tile are multiplied by one table of signs and summed down its columns, and only the
column sums are scattered. Each tile takes its counters from its own stretch of one table, and has one more sign.
Any two elements then have independent signs, which is all that it takes to keep inner products in expectation.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from gradtap.kernels.blocks import moved, scratch
from gradtap.kernels.positions import key_of, random_words, runs
from gradtap.layout.pieces import Piece

ROWS, WIDTH = 32, 4093
"""The width is a prime, so that a column of a weight matrix does not fall into one column of a tile."""


class Term(NamedTuple):
    row: int
    """The row of the result that it is added to."""
    name: str
    piece: Piece


class Tables(NamedTuple):
    signs: torch.Tensor
    """ROWS by WIDTH, in fp32."""
    counters: torch.Tensor
    """Random numbers below the sketch's size."""


def sketches(terms: Iterable[Term], rows: int, size: int, seed: int, device: torch.device) -> torch.Tensor:
    """`rows` sketches of `size` fp64 counters, of the pieces without their scale. There is no synchronisation."""
    totals: dict[torch.device, torch.Tensor] = {}
    for row, name, piece in terms:
        if (home := piece.values.device) not in totals:
            totals[home] = torch.zeros(rows, size, dtype=torch.float64, device=home)
        total, (signs, counters) = totals[home][row], tables(size, seed, home)
        for start, values in runs(piece.values, piece.placement):
            for tile, column, sums in _column_sums(start, values, signs):
                offset, sign = tile_draw(name, seed, tile, len(counters))
                chosen = counters[offset + column : offset + column + len(sums)]
                total.index_add_(0, chosen, sums.double(), alpha=sign / piece.scale)
    parts = [moved(total, device) for total in totals.values()]
    return functools.reduce(torch.add, parts) if parts else torch.zeros(rows, size, dtype=torch.float64, device=device)


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def tables(size: int, seed: int, device: torch.device) -> Tables:
    def words(count: int, purpose: str) -> torch.Tensor:
        return random_words(torch.arange(count, device=device), key_of(purpose, seed))

    signs = (words(ROWS * WIDTH, "signs") >= 0).float().mul_(2).sub_(1).view(ROWS, WIDTH)
    # Two columns that draw the same stretch share a counter. With a table this long, that adds little to the variance.
    counters = words(max(1 << 17, min(4 * size, 1 << 22), size + WIDTH), "counters").remainder_(size)
    return Tables(signs, counters.int())


@functools.lru_cache(maxsize=1 << 16)
def tile_draw(name: str, seed: int, tile: int, length: int) -> tuple[int, int]:
    """Where a tile's stretch of the table of counters begins, and the tile's sign."""
    key = key_of(name, seed, tile)
    return (key >> 1) % (length - WIDTH + 1), 1 if key & 1 else -1


def _column_sums(start: int, values: torch.Tensor, signs: torch.Tensor) -> Iterator[tuple[int, int, torch.Tensor]]:
    """For a run of positions: a tile, a column, and the signed sums of the columns from there on."""
    done, numel, dtype = 0, len(values), torch.promote_types(values.dtype, torch.float32)
    while done < numel:
        tile, within = divmod(start + done, ROWS * WIDTH)
        row, column = divmod(within, WIDTH)
        if column == 0 and (rows := min(ROWS - row, (numel - done) // WIDTH)) > 1:
            count = rows * WIDTH
            signed = scratch(count, dtype, values.device, 1).view(rows, WIDTH)
            torch.mul(values[done : done + count].view(rows, WIDTH), signs[row : row + rows], out=signed)
            yield tile, 0, signed.sum(0)
        else:
            count = min(WIDTH - column, numel - done)
            yield tile, column, values[done : done + count] * signs[row, column : column + count]
        done += count
