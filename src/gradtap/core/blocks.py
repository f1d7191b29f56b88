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


def block_size(device: torch.device) -> int:
    """Elements in a block: on a CPU it should stay in the cache, and on a GPU it should be worth a launch."""
    return 1 << 17 if device.type == "cpu" else 1 << 21


class Block(NamedTuple):
    """Rows of equal length, from one tensor or from several."""

    parts: list[torch.Tensor]
    """One-dimensional, each a whole number of rows."""
    owners: list[int]
    """For each part, the position of the tensor that it is from."""
    width: int

    def rows(self, dtype: torch.dtype, bank: int = 0) -> torch.Tensor:
        """The block as a matrix, not to be written to. It is valid until scratch space `bank` is used again."""
        first = self.parts[0]
        if len(self.parts) == 1 and first.dtype == dtype:
            return first.view(-1, self.width)
        numel = sum(part.numel() for part in self.parts)
        if len(self.parts) > 1:
            first = torch.cat(self.parts, out=scratch(numel, first.dtype, first.device, bank))
        if first.dtype != dtype:
            first = scratch(numel, dtype, first.device, bank).copy_(first)
        return first.view(-1, self.width)


def blocks(tensors: Sequence[torch.Tensor], *, split: bool = True) -> Iterator[Block]:
    """Every element once. Without `split`, a large tensor comes as one block, for kernels that need no scratch."""
    pending: dict[tuple[int, torch.dtype, torch.device], Block] = {}
    filled: dict[tuple[int, torch.dtype, torch.device], int] = {}
    for owner, tensor in enumerate(tensors):
        flat = tensor if tensor.dim() == 1 else tensor.reshape(-1)
        numel, device = flat.numel(), flat.device
        size, tail = block_size(device), numel % ROW
        parts = [(flat[:-tail], ROW), (flat[-tail:], tail)] if tail and numel > ROW else [(flat, tail or ROW)]
        for part, width in parts if numel else ():
            count = part.numel()
            if count >= size // 8:
                step = size if split else size * ROW // 8
                for chunk in part.split(step) if count > step else (part,):
                    yield Block([chunk], [owner], width)
                continue
            key = width, part.dtype, device
            if key in pending and filled[key] + count > size:
                yield pending.pop(key)
            if key not in pending:
                pending[key], filled[key] = Block([], [], width), 0
            pending[key].parts.append(part)
            pending[key].owners.append(owner)
            filled[key] += count
    yield from pending.values()


def in_step(first: torch.Tensor, *others: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching views of tensors of one shape, small enough that a temporary copy of one does not matter."""
    limit = max(block_size(first.device), 1 << 20)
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
            _scratch.buffers[dtype, bank] = torch.empty(block_size(device), dtype=dtype, device=device)
    return _scratch.buffers[dtype, bank][:numel]
