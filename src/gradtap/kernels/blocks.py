"""Many local tensors, cut into blocks of short rows.

Three things call for this. An fp32 sum of millions of values loses digits, while that of a short row does not, and
rows can be combined in fp64. A kernel for each of hundreds of small tensors costs more than their data. And converting
a whole tensor to another dtype would take memory in proportion to the model.
"""

from __future__ import annotations

import array
import math
import operator
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

Tensors = Sequence[torch.Tensor]

HOST = torch.device("cpu")

ROW = 512
"""Elements in a row. Its fp32 norm is off by about 5e-7 at the worst, when all values are equal."""

HOST_BLOCK, DEVICE_BLOCK = 1 << 18, 1 << 21
"""Elements in a block: on a CPU it should fit a core's own cache, and on a GPU it should be worth a launch."""

_HOST_ALONE, _DEVICE_ALONE = 1 << 14, 1 << 20
"""From this size on, a tensor is worth a kernel of its own, and is not copied into a block with others."""

_JOINED_ROWS = 1 << 14

_MANY = 8
"""From this many small tensors of one shape on, they get blocks of their own, and need no view each."""

_KIND = operator.attrgetter("shape", "dtype")
_TYPECODES = {torch.float64: "d", torch.int64: "q"}


class Block(NamedTuple):
    """Rows of equal length, from one tensor or from several."""

    parts: list[torch.Tensor]
    """Views, to be laid end to end. If there are several, they are contiguous, and flat or all of one shape."""
    owners: list[int]
    """The positions of the tensors that the rows are from, in order."""
    rows: list[int]
    """How many rows each of those contributes."""
    width: int

    def flat(self, dtype: torch.dtype) -> torch.Tensor:
        """The block's values, not to be written to. They are valid until scratch bank 0 is used again."""
        values = self.parts[0]
        if len(self.parts) > 1:
            shape, values = values.shape[1:], scratch(sum(self.rows) * self.width, values.dtype, values.device, 0)
            torch.cat(self.parts, out=values.view(-1, *shape))
        if values.dtype is dtype and values.stride() == (1,):
            return values
        copy = scratch(values.numel(), dtype, values.device, 0)
        copy.view_as(values).copy_(values)
        return copy


def blocks(tensors: Tensors) -> list[Block]:
    """Every element once, in blocks that fit the scratch space. They are views: nothing is copied yet.

    A list, since cutting between the kernels would find Python's own data pushed out of the cache each time.
    """
    return list(_cut(tensors, range(len(tensors)), DEVICE_BLOCK))


def joined_blocks(tensors: Tensors, dtype: torch.dtype) -> list[Block]:
    """Like `blocks`, but neighbours in one flat buffer that have `dtype` already come as one long view.

    It suits a kernel that makes one pass and needs no scratch space. Engines lay most gradients out like that.
    """
    runs: list[Block] = []
    others: list[int] = []
    follows, total, row_bytes = None, 0, ROW * dtype.itemsize
    for owner, tensor in enumerate(tensors):
        rows, tail = divmod(tensor.numel(), ROW)
        if tail or not 0 < rows <= _JOINED_ROWS or tensor.dtype is not dtype or not tensor.is_contiguous():
            others.append(owner)
            continue
        address, total = tensor.data_ptr(), total + rows
        if address != follows or total > _JOINED_ROWS:
            runs.append(run := Block([], [], [], ROW))
            total = rows
        run.owners.append(owner)
        run.rows.append(rows)
        follows = address + rows * row_bytes
    for run in runs:
        first, numel = tensors[run.owners[0]], sum(run.rows) * ROW
        # Separate allocations can be neighbours by chance.
        if numel < _HOST_ALONE or first.untyped_storage().nbytes() < (first.storage_offset() + numel) * dtype.itemsize:
            others += run.owners
        else:
            run.parts.append(first.as_strided((numel,), (1,)))
    return [*(run for run in runs if run.parts), *_cut(tensors, others, _JOINED_ROWS * ROW)]


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A view with the same elements, which is contiguous unless they have gaps. channels_last has none."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _cut(tensors: Tensors, owners: Sequence[int], device_block: int) -> Iterator[Block]:
    """With many small tensors the host's work for each is the cost, so those that are alike are handled together."""
    chosen = list(map(tensors.__getitem__, owners))
    kinds: dict[tuple[tuple[torch.Size, torch.dtype], int], list[int]] = defaultdict(list)
    for kind, owner in zip(
        zip(map(_KIND, chosen), map(torch.Tensor.get_device, chosen), strict=True), owners, strict=True
    ):
        kinds[kind].append(owner)
    others: list[int] = []
    for ((shape, _), _), alike in kinds.items():
        numel, parts = shape.numel(), list(map(tensors.__getitem__, alike))
        size, alone = (HOST_BLOCK, _HOST_ALONE) if parts[0].is_cpu else (device_block, _DEVICE_ALONE)
        width = numel if numel < ROW else math.gcd(numel, ROW)
        suits = len(alike) >= _MANY and shape and 0 < numel < alone and width >= min(numel, ROW // 4)
        if not suits or not all(map(torch.Tensor.is_contiguous, parts)):
            others += alike
            continue
        for first in range(0, len(alike), step := size // numel):
            some = alike[first : first + step]
            yield Block(parts[first : first + step], some, [numel // width] * len(some), width)
    yield from _cut_each(((owner, in_memory_order(tensors[owner])) for owner in others), device_block)


def _cut_each(tensors: Iterable[tuple[int, torch.Tensor]], device_block: int) -> Iterator[Block]:
    pending: dict[tuple[int, torch.dtype, int], Block] = {}
    room: dict[tuple[int, torch.dtype, int], int] = {}
    for owner, tensor in tensors:
        if not tensor.is_contiguous():  # Flattening it here would copy all of it.
            for (view,) in in_step(tensor):
                width = math.gcd(view.numel(), ROW)
                yield Block([view], [owner], [view.numel() // width], width)
            continue
        flat = tensor if tensor.dim() == 1 else tensor.view(-1)
        numel, device = flat.numel(), flat.get_device()
        size, alone = (HOST_BLOCK, _HOST_ALONE) if flat.is_cpu else (device_block, _DEVICE_ALONE)
        tail = numel % ROW
        if numel - tail >= alone:
            body = flat[:-tail] if tail else flat
            for chunk in body.split(size) if numel > size else (body,):
                yield Block([chunk], [owner], [chunk.numel() // ROW], ROW)
            small = [(flat[-tail:], tail, tail)] if tail else []
        elif tail and numel > ROW:
            small = [(flat[:-tail], numel - tail, ROW), (flat[-tail:], tail, tail)]
        else:
            small = [(flat, numel, tail or ROW)] if numel else []
        for part, count, width in small:
            key = width, part.dtype, device
            if count > room.get(key, 0):
                if key in pending:
                    yield pending[key]
                pending[key], room[key] = Block([], [], [], width), size
            room[key] -= count
            parts, owners, rows, _ = pending[key]
            parts.append(part)
            owners.append(owner)
            rows.append(count // width)
    yield from pending.values()


def block_size(tensor: torch.Tensor) -> int:
    """How many elements fit the scratch space on the tensor's device."""
    return HOST_BLOCK if tensor.is_cpu else DEVICE_BLOCK


def in_step(first: torch.Tensor, *others: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching views of tensors of one shape, small enough that a temporary copy of one does not matter."""
    limit = block_size(first)
    if first.numel() <= limit:
        yield first, *others
        return
    rows = limit // math.prod(first.shape[1:])
    for views in zip(*(tensor.split(rows) if rows else tensor.unbind() for tensor in (first, *others)), strict=True):
        yield from in_step(*views)


def scaled(view: torch.Tensor, factor: float, bank: int = 0) -> torch.Tensor:
    """A view from `in_step` times `factor`, in scratch space. In at least fp32, so a loss scale cannot overflow it."""
    dtype = torch.promote_types(view.dtype, torch.float32)
    return scratch(view.numel(), dtype, view.device, bank).view(view.shape).copy_(view).mul_(factor)


def moved(temporary: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`temporary.to(device)`, but from the host it does not wait for the work that is queued on the device."""
    if temporary.is_cpu and device.type == "cuda":  # A copy from pageable memory may wait, even if it is told not to.
        temporary = temporary.contiguous().pin_memory()
    return temporary.to(device, non_blocking=temporary.is_cpu)


def numbers_on(device: torch.device, numbers: Sequence[Any], dtype: torch.dtype = torch.float64) -> torch.Tensor:
    """A tensor of Python's numbers. Made on an accelerator directly, it would be a synchronisation."""
    if dtype in _TYPECODES and len(numbers) > _MANY and type(numbers[0]) in (int, float):
        # This is several times as quick as torch's own conversion of a long list.
        return moved(torch.frombuffer(array.array(_TYPECODES[dtype], numbers), dtype=dtype), device)
    return moved(torch.tensor(numbers, dtype=dtype, device=HOST), device)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[tuple[torch.dtype, int], torch.Tensor] = {}
        self.staging: torch.Tensor | None = None


_scratch = _Scratch()


def staging(nbytes: int, device: torch.device, keep_up_to: int) -> torch.Tensor:
    """Bytes that are valid until this thread asks again. Like `scratch`, they are kept on the host."""
    if device.type != "cpu" or nbytes > keep_up_to:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    if _scratch.staging is None or len(_scratch.staging) < nbytes:
        with torch.inference_mode(False):
            _scratch.staging = None  # The old buffer is freed first, so that both are never held at once.
            _scratch.staging = torch.empty(nbytes, dtype=torch.uint8, device=device)
    return _scratch.staging


def scratch(numel: int, dtype: torch.dtype, device: torch.device, bank: int) -> torch.Tensor:
    """Room for one block. On the host it is kept, because faulting in fresh pages costs more than the arithmetic."""
    if device.type != "cpu":
        return torch.empty(numel, dtype=dtype, device=device)
    if (dtype, bank) not in _scratch.buffers:
        with torch.inference_mode(False):
            _scratch.buffers[dtype, bank] = torch.empty(HOST_BLOCK, dtype=dtype, device=device)
    return _scratch.buffers[dtype, bank][:numel]
