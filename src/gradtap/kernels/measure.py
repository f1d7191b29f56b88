"""Sums and extremes of local tensors: one fp64 figure for each, in bounded memory, left on the device.

On a CPU the rows are reduced in fp32, and the few tensors whose squares leave fp32's range are measured again in fp64.
Other devices are served by `fused`, or else by `accelerator`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch.linalg import vector_norm

from gradtap.kernels import accelerator
from gradtap.kernels.blocks import HOST, ROW, Block, Tensors, blocks, in_step, joined_blocks, numbers_on, scratch
from gradtap.kernels.routes import Routes
from gradtap.kernels.totals import Totals

SQUARES, NONFINITE, SUM, ZEROS, MAX, NEGATED_MIN = range(6)
"""The rows of what `moments` returns. Those before MAX add up, and the others combine by their maximum."""

_TINY = 1e-30
"""Above this mean of the squares, what fp32 lost to underflow (1e-38 a value) cannot matter."""

_NEGATIVE_ZERO = -(2**31)
_NO_ZEROS = torch.zeros((), dtype=torch.float32, device=HOST)

_DTYPE = operator.attrgetter("dtype")

_HASHED = 1 << 17
# By the size of an element. A word of 64 bits would hash its top ones badly.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def squares(tensors: Tensors, device: torch.device) -> torch.Tensor:
    """The sum of squares of each tensor."""
    return _SQUARES.columns(device, tensors)[0]


def moments(tensors: Tensors, device: torch.device) -> torch.Tensor:
    """A column for each tensor, with the rows SQUARES to NEGATED_MIN. A NaN shows in the sums, not in the extremes.

    Without Triton an accelerator is waited for. While that is forbidden, NONFINITE is NaN where SQUARES is not finite.
    """
    return _MOMENTS.columns(device, tensors)


def peaks(tensors: Tensors, device: torch.device) -> torch.Tensor:
    """Two rows: the largest magnitude in each tensor, and 1 where it has a NaN."""
    return _PEAKS.columns(device, tensors)


def products(left: Tensors, right: Tensors, device: torch.device) -> torch.Tensor:
    """Three rows: a·b, a·a and b·b for each pair of tensors."""
    return _PRODUCTS.columns(device, left, right)


def powers(tensors: Tensors, units: Sequence[float], order: float, device: torch.device) -> torch.Tensor:
    """The sum of `abs(x / unit) ** order` over each tensor."""
    totals = Totals(len(tensors), ["sum"], device)
    for owner, (tensor, unit) in enumerate(zip(tensors, units, strict=True)):
        for block in blocks([tensor]):
            values = block.flat(torch.float64)
            relative = torch.div(values, unit, out=_spare(values))
            totals.add(block._replace(owners=[owner]), _sums(block, relative.abs_().pow_(order)))
    return totals.result()[0]


def fingerprints(tensors: Tensors) -> list[int]:
    """A 62-bit hash of each tensor's bits, which is the same on every device. This does synchronise."""
    return fingerprints_on_device(tensors).tolist()


def fingerprints_on_device(tensors: Tensors) -> torch.Tensor:
    hashes = []
    for tensor in tensors:
        weights, bits = _hash_weights(tensor.device), tensor.contiguous().view(-1).view(_BITS[tensor.element_size()])
        total = None
        for chunk in bits.split(_HASHED) if bits.numel() > _HASHED else (bits,):
            wide = scratch(chunk.numel(), torch.int64, chunk.device, 0).copy_(chunk)
            part = wide.mul_(weights[: chunk.numel()]).sum()
            total = part if total is None else total.mul_(weights[0]).add_(part)
        hashes.append(torch.as_tensor(total, device=tensors[0].device))
    return torch.stack(hashes) >> 2 if hashes else torch.zeros(0, dtype=torch.int64, device="cpu")


@functools.cache
def _hash_weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)  # The user's random state must stay untouched.
    return (torch.randint(-(2**62), 2**62, (_HASHED,), generator=generator, device="cpu") | 1).to(device)


def _squares_on_host(tensors: Tensors) -> torch.Tensor:
    def measure(some: Tensors, dtype: torch.dtype) -> torch.Tensor:
        totals = Totals(len(some), ["squares"], HOST)
        for block in joined_blocks(some, dtype):
            totals.add(block, vector_norm(block.flat(dtype).view(-1, block.width), dim=1))
        return totals.result()

    return _fast_or_exact(tensors, measure, lambda figures: figures[0])


def _moments_on_host(tensors: Tensors) -> torch.Tensor:
    def measure(some: Tensors, dtype: torch.dtype) -> torch.Tensor:
        squared, nonfinite = Totals(len(some), ["squares"], HOST), Totals(len(some), ["sum"], HOST)
        others = Totals(len(some), ["sum", "sum", "max", "negated min"], HOST)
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
        sizes = numbers_on(HOST, list(map(torch.Tensor.numel, tensors)))
        # Beside a large mean, the spread is a small difference of two sums, and needs their fp64 digits.
        return figures[SQUARES].masked_fill(figures[SUM].square() > figures[SQUARES] * sizes / 4, math.nan)

    return _fast_or_exact(tensors, measure, unless_off_centre)


def _peaks_anywhere(tensors: Tensors) -> torch.Tensor:
    totals = Totals(len(tensors), ["max", "negated min"], tensors[0].device if tensors else HOST)
    for block in blocks(tensors):
        totals.add(block, *_extremes(block, block.flat(block.parts[0].dtype)))
    peak = totals.result().amax(0).clamp_(min=0)
    return torch.stack([peak.nan_to_num(0, math.inf), peak.isnan()])


def _products_on_host(left: Tensors, right: Tensors) -> torch.Tensor:
    sums = torch.zeros(len(left), 3, dtype=torch.float64, device=HOST)
    for total, first, second in zip(sums, left, right, strict=True):
        for parts in in_step(first, second):
            a, b = (scratch(parts[0].numel(), torch.float64, HOST, bank) for bank in (0, 1))
            a.view_as(parts[0]).copy_(parts[0])
            b.view_as(parts[1]).copy_(parts[1])
            total += torch.stack([a @ b, a @ a, b @ b])
    return sums.T


_SQUARES = Routes("squares", _squares_on_host, accelerator.squares)
_MOMENTS = Routes("moments", _moments_on_host, accelerator.moments)
_PEAKS = Routes("peaks", _peaks_anywhere, _peaks_anywhere)
_PRODUCTS = Routes("products", _products_on_host, accelerator.products, second="tensors")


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

    Counting takes two passes and a copy, and most blocks of a gradient have no zero. Their bits prove that sooner.
    Read as an int32, -0.0 is the least of all, and positive values keep their order. And the top byte of 0.0
    is 0, which it shares only with values below 3e-38.
    """
    if values.dtype is torch.float32 and block.width == ROW:
        least, greatest = values.view(torch.int32).aminmax()
        if least.item() != _NEGATIVE_ZERO and greatest.item() > 0:
            # Taking 128 values at a time fills the vector registers.
            least_bytes = values.view(torch.uint8).view(-1, 128).amin(0)
            if all(least_bytes.tolist()[3::4]):
                if len(block.owners) > 1:
                    return _NO_ZEROS.expand(values.numel() // ROW), *_extremes(block, values)
                return _NO_ZEROS, greatest.view(torch.float32), values.amin()
    high, low = _extremes(block, values)  # This comes first, since the copy pushes the values out of the cache.
    return _sums(block, torch.eq(values, 0, out=_spare(values))), high, low


def _spare(values: torch.Tensor) -> torch.Tensor:
    return scratch(values.numel(), values.dtype, values.device, 1)


def _fast_or_exact(
    tensors: Tensors,
    measure: Callable[[Tensors, torch.dtype], torch.Tensor],
    trusted_squares: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """`trusted_squares(figures)` gives the sums of squares, with NaN for any other reason to measure again."""
    if torch.float64 in set(map(_DTYPE, tensors)):
        return measure(tensors, torch.float64)
    figures = measure(tensors, torch.float32)
    totals = trusted_squares(figures).tolist()
    suspects = [at for at, total in enumerate(totals) if not _TINY * tensors[at].numel() <= total < math.inf]
    # A sum of zero is mostly just that, which is quicker to confirm than to measure again.
    doubtful = [at for at in suspects if totals[at] != 0 or tensors[at].count_nonzero()]
    if doubtful:
        figures[:, doubtful] = measure([tensors[at] for at in doubtful], torch.float64)
    return figures
