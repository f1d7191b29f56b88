"""Inner products of many pairs of local tensors."""

from __future__ import annotations

import math

import torch

from gradtap.kernels import measure
from gradtap.kernels.blocks import HOST, in_step, moved, scratch
from gradtap.kernels.measure import Tensors

_TINY = 1e-20
"""Above this magnitude of a sum, the products that fp32 has lost to underflow cannot matter."""


def products(left: Tensors, right: Tensors, device: torch.device, *, squares: bool) -> torch.Tensor:
    """A column of fp64 figures for each pair: a·b, and with `squares` also a·a and b·b. There is no synchronisation.

    A CPU multiplies in fp32 and adds pairwise, which is off by about 1e-7 of the product of the norms.
    """
    if not all(tensor.is_cpu and tensor.dtype is not torch.float64 for tensor in (*left, *right)):
        return measure.products(left, right, device)[: 3 if squares else 1]
    owners, sums = [], []
    for at, pair in enumerate(zip(left, right, strict=True)):
        for a, b in in_step(*pair):
            room = scratch(a.numel(), torch.float32, HOST, 0).view(a.shape)
            if b.dtype is not torch.float32:
                b = scratch(a.numel(), torch.float32, HOST, 1).view(a.shape).copy_(b)
            owners.append(at)
            sums.append(torch.mul(a if a.dtype is torch.float32 else room.copy_(a), b, out=room).sum())
    found = torch.zeros(len(left), dtype=torch.float64, device=HOST)
    if sums:
        found.index_add_(0, torch.tensor(owners, device=HOST), torch.stack(sums).double())
    if doubtful := [at for at, total in enumerate(found.tolist()) if not _TINY <= abs(total) < math.inf]:
        found[doubtful] = measure.products([left[at] for at in doubtful], [right[at] for at in doubtful], HOST)[0]
    rows = [found, measure.squares(left, HOST), measure.squares(right, HOST)] if squares else [found]
    return moved(torch.stack(rows), device)
