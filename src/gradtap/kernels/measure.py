"""Sums and extremes of local tensors: one fp64 figure for each, in bounded memory, with no host synchronisation.

On a CPU the rows are reduced in fp32, and the few tensors whose squares leave fp32's range are measured again in fp64.
On other devices finding those would be a synchronisation, so everything is measured in fp64 from the start.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch.linalg import vector_norm

from gradtap.kernels.blocks import HOST, ROW, Block, blocks, in_step, joined_blocks, moved, numbers_on, scratch

Tensors = Sequence[torch.Tensor]

SQUARES, NONFINITE, SUM, ZEROS, MAX, NEGATED_MIN = range(6)
"""The rows of what `moments` returns. Those before MAX add up, and the others combine by their maximum."""

_TINY = 1e-20
"""Above this sum of squares, what fp32 lost to underflow (1e-38 a value) cannot matter, even in 1e10 values."""

_NEGATIVE_ZERO = -(2**31)
_NO_ZEROS = torch.zeros((), dtype=torch.float32, device=HOST)

_WHERE_AND_WHAT = operator.attrgetter("is_cpu", "dtype")

_HASHED = 1 << 17
# By the size of an element. A word of 64 bits would hash its top ones badly.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def squares(tensors: Tensors, device: torch.device) -> torch.Tensor:
    """The sum of squares of each tensor."""

    def measure(some: Tensors, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        totals = _Totals(len(some), ["squares"], device)
        for block in joined_blocks(some, dtype):
            totals.add(block, vector_norm(block.flat(dtype).view(-1, block.width), dim=1))
        return totals.result()

    if tensors and tensors[0].is_cuda:
        return _squares_on_cuda(tensors, device, lambda rest: measure(rest, torch.float64, device)[0])
    return _fast_or_exact(tensors, device, measure, lambda figures: figures[0])[0]


def _squares_on_cuda(
    tensors: Tensors, device: torch.device, general: Callable[[Tensors], torch.Tensor]
) -> torch.Tensor:
    """There, one kernel sums many tensors in fp64 and copies none, if they are dense, of one dtype and on one GPU."""
    kinds: dict[tuple[torch.dtype, int] | None, list[int]] = defaultdict(list)
    for at, tensor in enumerate(tensors):
        if tensor.numel():
            is_dense = tensor.is_cuda and tensor.is_contiguous()
            kinds[(tensor.dtype, tensor.get_device()) if is_dense else None].append(at)
    totals = torch.zeros(len(tensors), dtype=torch.float64, device=device)
    for kind, positions in kinds.items():
        some = [tensors[at] for at in positions]
        found = torch.stack(torch._foreach_norm(some, 2, torch.float64)).square_() if kind else general(some)
        totals[numbers_on(device, positions, torch.int64)] = moved(found, device)
    return totals


def moments(tensors: Tensors, device: torch.device) -> torch.Tensor:
    """A column for each tensor, with the rows SQUARES to NEGATED_MIN. A NaN shows in the sums, not in the extremes."""

    def measure(some: Tensors, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        squared, nonfinite = _Totals(len(some), ["squares"], device), _Totals(len(some), ["sum"], device)
        others = _Totals(len(some), ["sum", "sum", "max", "negated min"], device)
        for block in blocks(some):
            values = block.flat(dtype)
            squared.add(block, vector_norm(values.view(-1, block.width), dim=1))
            others.add(block, _sums(block, values), *_zeros_and_extremes(block, values))
            if dtype == torch.float64:  # The fast pass need not count these, since such a tensor is measured again.
                nonfinite.add(block, _sums(block, torch.sub(values, values, out=_spare(values)).ne_(0)))
        figures = torch.cat([squared.result(), nonfinite.result(), others.result()])
        figures[MAX:].nan_to_num_(-math.inf, math.inf, -math.inf)
        return figures

    def unless_off_centre(figures: torch.Tensor) -> torch.Tensor:
        sizes = figures.new_tensor([tensor.numel() for tensor in tensors])
        # Beside a large mean, the spread is a small difference of two sums, and needs their fp64 digits.
        return figures[SQUARES].masked_fill(figures[SUM].square() > figures[SQUARES] * sizes / 4, math.nan)

    return _fast_or_exact(tensors, device, measure, unless_off_centre)


def peaks(tensors: Tensors, device: torch.device) -> torch.Tensor:
    """Two rows: the largest magnitude in each tensor, and 1 where it has a NaN."""
    totals = _Totals(len(tensors), ["max", "negated min"], device)
    for block in blocks(tensors):
        totals.add(block, *_extremes(block, block.flat(block.parts[0].dtype)))
    peak = totals.result().amax(0).clamp_(min=0)
    return torch.stack([peak.nan_to_num(0, math.inf), peak.isnan()])


def powers(tensors: Tensors, units: Sequence[float], order: float, device: torch.device) -> torch.Tensor:
    """The sum of `abs(x / unit) ** order` over each tensor."""
    totals = _Totals(len(tensors), ["sum"], device)
    for owner, (tensor, unit) in enumerate(zip(tensors, units, strict=True)):
        for block in blocks([tensor]):
            values = block.flat(torch.float64)
            relative = torch.div(values, unit, out=_spare(values))
            totals.add(block._replace(owners=[owner]), _sums(block, relative.abs_().pow_(order)))
    return totals.result()[0]


def products(left: Tensors, right: Tensors, device: torch.device) -> torch.Tensor:
    """Three rows: a·b, a·a and b·b for each pair of tensors."""
    sums = torch.zeros(len(left), 3, dtype=torch.float64, device=device)
    for total, first, second in zip(sums, left, right, strict=True):
        for parts in in_step(first, second):
            a, b = (scratch(parts[0].numel(), torch.float64, first.device, bank) for bank in (0, 1))
            a.view_as(parts[0]).copy_(parts[0])
            b.view_as(parts[1]).copy_(parts[1])
            total += moved(torch.stack([a @ b, a @ a, b @ b]), device)
    return sums.T


def fingerprints(tensors: Tensors) -> list[int]:
    """A 62-bit hash of each tensor's bits, which is the same on every device. This does synchronise."""
    hashes = []
    for tensor in tensors:
        weights, bits = _hash_weights(tensor.device), tensor.contiguous().view(-1).view(_BITS[tensor.element_size()])
        total = None
        for chunk in bits.split(_HASHED) if bits.numel() > _HASHED else (bits,):
            wide = scratch(chunk.numel(), torch.int64, chunk.device, 0).copy_(chunk)
            part = wide.mul_(weights[: chunk.numel()]).sum()
            total = part if total is None else total.mul_(weights[0]).add_(part)
        hashes.append(torch.as_tensor(total, device=tensors[0].device))
    return (torch.stack(hashes) >> 2).tolist() if hashes else []


@functools.cache
def _hash_weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)  # The user's random state must stay untouched.
    return (torch.randint(-(2**62), 2**62, (_HASHED,), generator=generator, device="cpu") | 1).to(device)


def _sums(block: Block, values: torch.Tensor) -> torch.Tensor:
    """One sum for a block from one tensor, else one for each row. Unlike its norm, torch's sum is pairwise."""
    return values.sum() if len(block.owners) == 1 else values.view(-1, block.width).sum(1)


def _extremes(block: Block, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The maxima and the minima, in the form of `_sums`."""
    if len(block.owners) == 1:
        return values.amax(), values.amin()  # On a CPU, the two calls are quicker than aminmax.
    rows = values.view(-1, block.width)
    return rows.amax(1), rows.amin(1)


def _zeros_and_extremes(block: Block, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """How many zeros there are, and `_extremes`.

    Counting takes two passes and a copy, and most blocks of a gradient have no zero. On a CPU, their bits prove that
    sooner. Read as an int32, -0.0 is the least of all, and positive values keep their order. And the top byte of 0.0
    is 0, which it shares only with values below 3e-38.
    """
    if values.is_cpu and values.dtype is torch.float32 and len(block.owners) == 1 and block.width == ROW:
        least, greatest = values.view(torch.int32).aminmax()
        if least.item() != _NEGATIVE_ZERO and greatest.item() > 0:
            # Taking 128 values at a time fills the vector registers.
            least_bytes = values.view(torch.uint8).view(-1, 128).amin(0)
            if all(least_bytes.tolist()[3::4]):
                return _NO_ZEROS, greatest.view(torch.float32), values.amin()
    high, low = _extremes(block, values)  # This comes first, since the copy pushes the values out of the cache.
    return _sums(block, torch.eq(values, 0, out=_spare(values))), high, low


def _spare(values: torch.Tensor) -> torch.Tensor:
    return scratch(values.numel(), values.dtype, values.device, 1)


def _fast_or_exact(
    tensors: Tensors,
    device: torch.device,
    measure: Callable[[Tensors, torch.dtype, torch.device], torch.Tensor],
    trusted_squares: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """`trusted_squares(figures)` gives the sums of squares, with NaN for any other reason to measure again."""
    if any(not on_host or dtype is torch.float64 for on_host, dtype in set(map(_WHERE_AND_WHAT, tensors))):
        return measure(tensors, torch.float64, device)
    figures = measure(tensors, torch.float32, HOST)
    totals = trusted_squares(figures).tolist()
    suspects = [at for at, total in enumerate(totals) if not _TINY <= total < math.inf]
    # A sum of zero is mostly just that, which is quicker to confirm than to measure again.
    doubtful = [at for at in suspects if totals[at] != 0 or tensors[at].count_nonzero()]
    if doubtful:
        figures[:, doubtful] = measure([tensors[at] for at in doubtful], torch.float64, HOST)
    return moved(figures, device)


class _Totals:
    """Folds figures of rows into fp64 figures of tensors, many blocks at a time.

    `kinds` says how each column of `add` folds: "sum", "squares", "max" or "negated min".
    """

    def __init__(self, count: int, kinds: Sequence[str], device: torch.device) -> None:
        self._kinds = kinds
        self._totals = torch.zeros(len(kinds), count, dtype=torch.float64, device=device)
        for at, kind in enumerate(kinds):
            if kind in ("max", "negated min"):
                self._totals[at].fill_(-math.inf)
        self._columns: list[Sequence[torch.Tensor]] = []
        self._owners: list[int] = []
        self._lengths: list[int] = []
        self._rows = 0

    def add(self, block: Block, *columns: torch.Tensor) -> None:
        first = columns[0]
        limit = 1 << 16 if first.is_cpu else 1 << 18
        if self._columns and (self._rows > limit or first.get_device() != self._columns[0][0].get_device()):
            self._fold()
        rows = first.numel()
        self._columns.append(columns)
        self._owners += block.owners
        self._lengths += [rows] if len(block.owners) == 1 else block.rows
        self._rows += rows

    def result(self) -> torch.Tensor:
        if self._columns:
            self._fold()
        return self._totals

    def _fold(self) -> None:
        device = self._totals.device
        owners, lengths = numbers_on(device, [self._owners, self._lengths], torch.int64)
        for kind, total, column in zip(self._kinds, self._totals, zip(*self._columns, strict=True), strict=True):
            values, adds = moved(torch.hstack(column), device).double(), kind in ("sum", "squares")
            values = values.square_() if kind == "squares" else values.neg_() if kind == "negated min" else values
            runs = torch.segment_reduce(values, "sum" if adds else "max", lengths=lengths, unsafe=True)
            total.scatter_reduce_(0, owners, runs, "sum" if adds else "amax")
        self._columns, self._owners, self._lengths, self._rows = [], [], [], 0
