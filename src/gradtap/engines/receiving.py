"""Catching what unmodified code assigns or adds to `weight.grad` after backward."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence

import torch

from gradtap.layout.catalog import Slot


@contextlib.contextmanager
def receiving(slots: Sequence[Slot], device: torch.device) -> Iterator[dict[Slot, torch.Tensor]]:
    """Inside, the slots' parameters have no gradient and accept a full-shaped one. Afterwards the dict holds those."""
    received: dict[Slot, torch.Tensor] = {}
    saved, widened = [], []
    try:
        for slot in slots:
            for receiver in slot.receivers():
                shape = slot.autograd_shape()
                # ZeRO-3 leaves a parameter empty, and torch takes no gradient of another shape than the data's.
                reshape = receiver.shape != shape and not hasattr(receiver, "device_mesh")
                saved.append((slot, receiver, receiver.grad, receiver.data if reshape else None))
                receiver.grad = None
                # FSDP2 has autograd widen the gradient, which late code knows nothing of.
                if (dtype := _gradient_dtype(receiver)) != receiver.dtype:
                    widened.append((receiver, dtype))
                    receiver.grad_dtype = None
                if reshape:
                    receiver.data = torch.zeros((), dtype=receiver.dtype, device=device).expand(shape)
        yield received
        for slot, receiver, _, _ in saved:
            if receiver.grad is not None:
                late = slot.as_plain(receiver.grad)
                received[slot] = received[slot] + late if slot in received else late
    finally:
        for _, receiver, gradient, data in saved:
            receiver.grad = None
            if data is not None:
                receiver.data = data
            restore_gradient(receiver, gradient)
        for receiver, dtype in widened:
            receiver.grad_dtype = dtype


def restore_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    """Set `.grad`, even to a tensor that an engine has given another shape, dtype or device than the parameter's."""
    traits = operator.attrgetter("shape", "dtype", "device")
    if gradient is None or traits(gradient) == (parameter.shape, _gradient_dtype(parameter), parameter.device):
        parameter.grad = gradient
        return
    data, gradient.data = gradient.data, parameter.data.new_zeros((), dtype=_gradient_dtype(parameter))
    gradient.data = gradient.data.expand(parameter.shape)
    parameter.grad = gradient
    gradient.data = data


def _gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    return (getattr(parameter, "grad_dtype", None) if parameter.is_leaf else None) or parameter.dtype


def was_assigned(gradient: torch.Tensor | None) -> bool:
    """Whether late code has set the `.grad` of a weight that autograd handed None.

    Only values other than zero show that, since DDP and `zero_grad(set_to_none=False)` leave zeros there.
    """
    return gradient is not None and bool(gradient.any())
