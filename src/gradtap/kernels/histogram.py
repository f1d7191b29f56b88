"""Counting local values by sign and power of two."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from gradtap.kernels.bins import BINS, HIGHEST, LOWEST
from gradtap.kernels.blocks import HOST, Tensors, blocks, in_memory_order, in_step, numbers_on, scratch
from gradtap.kernels.routes import Routes
from gradtap.kernels.scales import scales_on

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def histograms(tensors: Tensors, scales: Sequence[float], device: torch.device) -> torch.Tensor:
    """A column for each `tensor / scale`: the positive bins, the negative bins, the zeros, and what is not finite."""
    return _ROUTES.columns(device, tensors, scales)


def _on_host(tensors: Tensors, scales: Sequence[float]) -> torch.Tensor:
    counts = torch.zeros(len(tensors), 2 * BINS + 2, dtype=torch.float64, device=HOST)
    for tensor, scale, row in zip(tensors, scales, counts, strict=True):
        for block in blocks([tensor]):
            row += _count(block.flat(torch.promote_types(tensor.dtype, torch.float32)), float(scale))
    return counts.T


def _count(values: torch.Tensor, scale: float) -> torch.Tensor:
    numel, device = values.numel(), values.device
    if scale != 1:
        values = torch.div(values, scale, out=scratch(numel, values.dtype, device, 1))
    integer, mantissa, bias = (torch.int32, 23, 127) if values.dtype == torch.float32 else (torch.int64, 52, 1023)
    # The bin is the exponent field, which is far quicker to read than to search for.
    bins = torch.bitwise_right_shift(values.view(integer), mantissa, out=scratch(numel, integer, device, 2))
    bins.bitwise_and_(2 * bias + 1)
    nonfinite = bins == 2 * bias + 1
    bins.sub_(bias + LOWEST - 1).clamp_(0, BINS - 1).add_(values < 0, alpha=BINS)
    bins.masked_fill_(values == 0, 2 * BINS).masked_fill_(nonfinite, 2 * BINS + 1)
    return torch.bincount(bins, minlength=2 * BINS + 2)


def on_accelerator(tensors: Tensors, scales: Sequence[float]) -> torch.Tensor:
    """Here a search among the edges is one pass, where the arithmetic of `_count` would be ten."""
    device = tensors[0].device
    counts = torch.zeros(len(tensors), 2 * BINS + 3, dtype=torch.int64, device=device)
    one = counts.new_ones(())
    edges = {scale: _edges(scale, tensors[0].dtype, device) for scale in set(scales)}
    for tensor, scale, row in zip(tensors, scales, counts, strict=True):
        for (view,) in in_step(in_memory_order(tensor)):
            places = torch.bucketize(view.contiguous(), edges[scale], out_int32=True, right=True)
            # bincount would wait for the host to learn the largest bin.
            row.index_add_(0, places.view(-1), one.expand(view.numel()))
    lowest, negative, zeros, positive, highest = counts.T.split([1, BINS, 1, BINS, 1])
    return torch.cat([positive, negative.flip(0), zeros, lowest + highest]).double()


def _edges(scale: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The least value in `dtype` of each bin, from the most negative bin to infinity. A search puts NaN after that."""
    powers = numbers_on(device, [0.0, *(2.0**power for power in range(LOWEST, HIGHEST + 1)), math.inf])
    exact = (powers * scales_on(device, [scale])).clamp_(min=math.ulp(0.0))
    # Neighbouring positive values have neighbouring bits. CUDA has no `nextafter` for fp16 in torch 2.5.
    nearest = exact.to(dtype)
    bits = nearest.view(_INTEGERS[dtype.itemsize]) + (nearest.double() < exact)
    return torch.cat([(bits - 1).view(dtype).flip(0).neg(), bits.view(dtype)])


_ROUTES = Routes("histograms", _on_host, on_accelerator, second="scales")
