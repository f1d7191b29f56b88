"""Measuring with torch's own operations on an accelerator, where there is no Triton.

Each pass reads the values where they lie, in their own dtype: a copy in fp64 would cost more than all passes together.
To look at a value, the host would have to wait for it. Tensors come on one device, in one dtype.
"""

from __future__ import annotations

import math

import torch
from torch.linalg import vector_norm

from gradtap import waiting
from gradtap.internals import Torch
from gradtap.kernels.blocks import Tensors, in_step, joined_blocks, moved, numbers_on
from gradtap.kernels.totals import Totals

LONGEST = 1 << 30
"""The most elements of one tensor for `_foreach_norm`, which on CUDA fails past 2**31:
https://github.com/pytorch/pytorch/issues/169930"""


def squares(tensors: Tensors) -> torch.Tensor:
    """Of torch's reductions on a GPU, this one alone widens to fp64 as it reads. It takes dense tensors."""
    if all(0 < tensor.numel() <= LONGEST and tensor.is_contiguous() for tensor in tensors):
        return torch.stack(Torch.foreach_norm(torch)(list(tensors), 2, torch.float64)).square_()[None]
    totals = torch.zeros(len(tensors), dtype=torch.float64, device=tensors[0].device)
    parts, owners = [], []
    for at, tensor in enumerate(tensors):
        if not tensor.is_contiguous():
            for (view,) in in_step(tensor) if tensor.numel() else ():
                totals[at].add_(squares([view.contiguous()])[0, 0])
        elif tensor.numel():
            parts += (some := tensor.view(-1).split(LONGEST))
            owners += [at] * len(some)
    if parts:
        totals.index_add_(0, numbers_on(totals.device, owners, torch.int64), squares(parts)[0])
    return totals[None]


def moments(tensors: Tensors) -> torch.Tensor:
    """The rows of `measure.moments`, in four passes.

    Counting what is not finite takes three more, so the host waits to see whether there is any, where it may.
    """
    dtype, device = tensors[0].dtype, tensors[0].device
    wide = torch.promote_types(dtype, torch.float32)
    # A row of close values in 16 bits has an exact sum in fp32. One of fp32 values has not, and their spread would be
    # lost in the rounding of the sum, so it is measured too.
    has_spread = dtype is torch.float32
    totals = Totals(len(tensors), ["max", "negated min"] + ["sum"] * (2 + has_spread), device)
    for block in joined_blocks(tensors, dtype):
        rows = block.flat(dtype).view(-1, block.width)
        low, high = rows.aminmax(dim=1)
        columns = [high, low, vector_norm(rows, 0, dim=1, dtype=wide)]
        if has_spread:
            variance, mean = torch.stack(torch.var_mean(rows, dim=1, correction=0)).double()
            columns += [mean * block.width, variance.addcmul_(mean, mean).mul_(block.width)]
        else:
            columns.append(rows.sum(1, dtype=wide))
        totals.add(block, *columns)
    figures, (squared,) = totals.result(), squares(tensors)
    high, negated_low, nonzero, total = figures[:4]
    if has_spread:
        # The sum takes on the rounding that the rows' own squares had, so that it cancels in the spread.
        correction = (squared / figures[4]).sqrt_()
        total = torch.where((correction - 1).abs_() < 1e-5, total * correction, total)
        total = torch.where(torch.maximum(high, negated_low) == math.inf, high - negated_low, total)
    nonfinite = squared * 0
    if not waiting.is_forbidden() and nonfinite.isnan().any():
        nonfinite = _nonfinite(tensors, wide)
    zeros = numbers_on(device, [tensor.numel() for tensor in tensors]) - nonzero
    extremes = figures[:2].nan_to_num(-math.inf, math.inf, -math.inf)
    return torch.cat([torch.stack([squared, nonfinite, total, zeros]), extremes])


def _nonfinite(tensors: Tensors, wide: torch.dtype) -> torch.Tensor:
    totals = Totals(len(tensors), ["sum"], tensors[0].device)
    for block in joined_blocks(tensors, dtype := tensors[0].dtype):
        totals.add(block, vector_norm(block.flat(dtype).view(-1, block.width) * 0, 0, dim=1, dtype=wide))
    return totals.result()[0]


def products(left: Tensors, right: Tensors) -> torch.Tensor:
    device = left[0].device
    totals = torch.zeros(len(left), dtype=torch.float64, device=device)
    zero = totals.new_zeros(1)  # As an operand it makes the kernel multiply in fp64, with no copy of the factors.
    for total, first, second in zip(totals, left, right, strict=True):
        for a, b in in_step(first, second):
            total.add_(torch.addcmul(zero, a, b.to(device)).sum())
    return torch.cat([totals[None], squares(left), moved(squares(right), device)])
