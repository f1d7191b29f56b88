"""Many local tensors, cut into blocks of short rows.

Three things call for this. An fp32 sum of millions of values loses digits, while that of a short row does not, and
rows can be combined in fp64. A kernel for each of hundreds of small tensors costs more than their data. And converting
a whole tensor to another dtype would take memory in proportion to the model.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

ROW = 256
"""Elements in a row. Its fp32 norm is off by about 3e-7 at the worst, when all values are equal."""


HOST_BLOCK, DEVICE_BLOCK = 1 << 19, 1 << 21
"""Elements in a block: on a CPU it should stay in the cache, and on a GPU it should be worth a launch."""

_ALONE = 1 << 14
"""From this size on, a tensor is worth a kernel of its own, and is not copied into a block with others."""


class Block(NamedTuple):
    """Rows of equal length, from one tensor or from several."""

    parts: list[torch.Tensor]
    """One-dimensional, each a whole number of rows."""
    owners: list[int]
    """For each part, the position of the tensor that it is from."""
    sizes: list[int]
    width: int

    def flat(self, dtype: torch.dtype) -> torch.Tensor:
        """The block's values, not to be written to. They are valid until scratch bank 0 is used again."""
        values = self.parts[0]
        if len(self.parts) > 1:
            values = torch.cat(self.parts, out=scratch(sum(self.sizes), values.dtype, values.device, 0))
        return values if values.dtype == dtype else scratch(len(values), dtype, values.device, 0).copy_(values)


def blocks(tensors: Sequence[torch.Tensor]) -> Iterator[Block]:
    """Every element once."""
    pending: dict[tuple[int, torch.dtype, int], Block] = {}
    for owner, tensor in enumerate(tensors):
        flat = tensor if tensor.dim() == 1 else tensor.reshape(-1)
        numel, device = flat.numel(), flat.get_device()
        size, tail = HOST_BLOCK if device < 0 else DEVICE_BLOCK, numel % ROW
        if numel - tail >= _ALONE:
            body = flat[:-tail] if tail else flat
            for chunk in body.split(size) if numel > size else (body,):
                yield Block([chunk], [owner], [chunk.numel()], ROW)
            small = [(flat[-tail:], tail, tail)] if tail else []
        elif tail and numel > ROW:
            small = [(flat[:-tail], numel - tail, ROW), (flat[-tail:], tail, tail)]
        else:
            small = [(flat, numel, tail or ROW)] if numel else []
        for part, count, width in small:
            key = width, part.dtype, device
            if (block := pending.get(key)) is None:
                block = pending[key] = Block([], [], [], width)
            block.parts.append(part)
            block.owners.append(owner)
            block.sizes.append(count)
            if len(block.parts) % 8 == 0 and sum(block.sizes) + 8 * _ALONE > size:  # eight more might not fit
                yield pending.pop(key)
    yield from pending.values()


def in_step(first: torch.Tensor, *others: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching views of tensors of one shape, small enough that a temporary copy of one does not matter."""
    limit = HOST_BLOCK if first.is_cpu else DEVICE_BLOCK
    if first.numel() <= limit:
        yield first, *others
        return
    rows = limit // math.prod(first.shape[1:])
    for views in zip(*(tensor.split(rows) if rows else tensor.unbind() for tensor in (first, *others)), strict=True):
        yield from in_step(*views)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[tuple[torch.dtype, int], torch.Tensor] = {}


_scratch = _Scratch()


def scratch(numel: int, dtype: torch.dtype, device: torch.device, bank: int) -> torch.Tensor:
    """Room for one block. On the host it is kept, because faulting in fresh pages costs more than the arithmetic."""
    if device.type != "cpu":
        return torch.empty(numel, dtype=dtype, device=device)
    if (dtype, bank) not in _scratch.buffers:
        with torch.inference_mode(False):
            _scratch.buffers[dtype, bank] = torch.empty(HOST_BLOCK, dtype=dtype, device=device)
    return _scratch.buffers[dtype, bank][:numel]
