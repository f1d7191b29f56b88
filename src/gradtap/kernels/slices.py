"""The sum of squares of each slice of a parameter along one dimension, from local pieces, in bounded memory.

As in `measure`, a CPU sums in fp32 and repeats in fp64 what has left fp32's range, and other devices use fp64.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.linalg import vector_norm

from gradtap.kernels.blocks import in_step, moved, numbers_on, scratch
from gradtap.kernels.scales import scales_on
from gradtap.layout.pieces import Piece

_LONGEST_ROW = 4096
"""Torch sums a row's squares one after the other, which beyond this length would cost digits."""

_TINY = 1e-10
"""Above this norm, the squares that fp32 has lost to underflow cannot matter."""


class Sliced(NamedTuple):
    first: int
    """Where the parameter's first slice lies in the result."""
    dim: int
    """Not negative. A scalar is one slice."""
    piece: Piece


class _Box(NamedTuple):
    """A view that holds some of each of several consecutive slices."""

    first: int
    dim: int
    values: torch.Tensor
    scale: float


def slice_squares(terms: Iterable[Sliced], length: int, device: torch.device) -> torch.Tensor:
    """`length` fp64 sums, without the pieces' scale. They are zero where no piece has a part. No synchronisation."""
    kinds: dict[tuple[torch.device, bool], list[_Box]] = defaultdict(list)
    for term in terms:
        values = term.piece.values
        kinds[values.device, values.is_cpu and values.dtype is not torch.float64].extend(_boxes(term))
    totals = torch.zeros(length, dtype=torch.float64, device=device)
    for (_, in_fp32), boxes in kinds.items():
        if not boxes:
            continue
        counts = [box.values.shape[box.dim] for box in boxes]
        norms = torch.cat([_norms(box, torch.float32 if in_fp32 else torch.float64) for box in boxes]).double()
        if in_fp32:
            _repeat_doubtful(boxes, counts, norms)
        sizes = numbers_on(device, counts, torch.int64)
        shifts = numbers_on(device, [box.first for box in boxes], torch.int64) - sizes.cumsum(0) + sizes
        places = shifts.repeat_interleave(sizes, output_size=len(norms)).add_(torch.arange(len(norms), device=device))
        scales = scales_on(device, [box.scale for box in boxes]).repeat_interleave(sizes, output_size=len(norms))
        totals.index_add_(0, places, moved(norms, device).div_(scales).square_())
    return totals


def _boxes(term: Sliced) -> Iterator[_Box]:
    first, dim, piece = term
    placement, shape = piece.placement, piece.placement.shape or (1,)
    if not placement.numel:
        return
    row = math.prod(shape[1:])
    if dim == 0 and placement.spans is None and placement.start % row == 0 == placement.numel % row:
        # Whole rows are the rule, and need none of the views below.
        values = piece.values.view(-1, row) if piece.values.is_contiguous() or placement.flat else piece.values
        yield _Box(first + placement.start // row, 0, values, piece.scale)
        return
    # Each element of this stands at the index of its slice, so a view's offset is the first slice that it touches.
    strides = [int(at == dim) for at in range(len(shape))]
    indices = torch.empty(shape[dim], device="meta").as_strided(shape, strides)
    for mine, place in placement.pairs(piece.tensor, indices):
        yield _Box(first + int(place.storage_offset()), dim if mine.dim() == len(shape) else 0, mine, piece.scale)


def _norms(box: _Box, dtype: torch.dtype) -> torch.Tensor:
    values, dim = box.values, box.dim
    if dim == 0 and values.dim() == 2 and values.dtype is dtype and values.shape[1] <= _LONGEST_ROW:
        return vector_norm(values, dim=1)  # type: ignore[no-any-return]
    totals = torch.zeros(values.shape[dim], dtype=torch.float64, device=values.device)
    spread = totals.as_strided(values.shape, [int(at == dim) for at in range(values.dim())])
    for block, target in in_step(values, spread):
        squares = scratch(block.numel(), dtype, block.device, 0).view(block.shape)
        torch.square(block if block.dtype is dtype else squares.copy_(block), out=squares)
        shape = [size if stride else 1 for size, stride in zip(target.shape, target.stride(), strict=True)]
        target.as_strided(shape, target.stride()).add_(squares.sum_to_size(shape))
    return totals.sqrt_()


def _repeat_doubtful(boxes: Sequence[_Box], counts: list[int], norms: torch.Tensor) -> None:
    doubtful = ((norms < _TINY) | (norms == math.inf)).nonzero().view(-1)
    if len(doubtful):
        parts = norms.split(counts)
        for at in torch.bucketize(doubtful, torch.tensor(counts, device="cpu").cumsum(0), right=True).unique().tolist():
            parts[at].copy_(_norms(boxes[at], torch.float64))
