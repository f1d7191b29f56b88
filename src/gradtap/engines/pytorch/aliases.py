"""Gradients that share memory. `torch.autograd.grad` returns one tensor for both terms of a sum, or an expanded one."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradtap.engines.pytorch.slots import TorchSlot


def separate(edited: Sequence[TorchSlot], slots: Sequence[TorchSlot]) -> None:
    """Give each of `edited` a gradient of its own, where a write to it would also change another value."""
    if not (storages := [gradient.untyped_storage() for _, gradient in _plain(edited)]):
        return
    low, high = min(one.data_ptr() for one in storages), max(one.data_ptr() + one.nbytes() for one in storages)
    plain = [(slot, one) for slot, one in _plain(slots) if low <= one.data_ptr() < high and one.numel()]
    shared = {slot for slot, one in plain if not one.is_contiguous() and _is_expanded(one)}
    end, furthest = 0, None
    for start, at in sorted((one.data_ptr(), at) for at, (_, one) in enumerate(plain)):
        slot, gradient = plain[at]
        if start < end and furthest:
            shared.update((slot, furthest))
        if (own_end := start + _extent(gradient)) > end:
            end, furthest = own_end, slot
    for slot in shared.intersection(edited):
        if (old := slot.parameter.grad) is not None:
            slot.parameter.grad = torch.empty_like(slot.parameter, dtype=old.dtype).copy_(old)


def _plain(slots: Sequence[TorchSlot]) -> list[tuple[TorchSlot, torch.Tensor]]:
    return [
        (slot, one)
        for slot in slots
        if slot.shows_assignments and type(one := slot.parameter.grad) is torch.Tensor and not one.is_sparse
    ]


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from its first value to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
