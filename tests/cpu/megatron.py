"""Megatron Core names CUDA outright wherever it makes a tensor. Here torch takes that name to mean the CPU."""

import functools

import torch
import torch._dynamo  # it lists torch's functions on import, and must find the real ones


def install():
    """Call it before Megatron is imported. It changes torch for the whole process."""
    if hasattr(torch.tensor, "__wrapped__"):
        return
    for name in ("tensor", "zeros", "ones"):
        setattr(torch, name, _without_cuda(getattr(torch, name)))
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.type = functools.partialmethod(_type_as_on_cuda, torch.Tensor.type)
    torch.cuda.current_device = lambda: torch.device("cpu")
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.Stream = _Stream
    torch.cuda.current_stream = _Stream


def _without_cuda(factory):
    @functools.wraps(factory)
    def make(*args, device=None, **kwargs):
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return make


def _type_as_on_cuda(tensor, real, *args, **kwargs):
    """The optimizers tell 16-bit parameters from others by names such as "torch.cuda.HalfTensor"."""
    result = real(tensor, *args, **kwargs)
    return f"torch.cuda.{result.rpartition('.')[2]}" if isinstance(result, str) else result


class _Stream:
    """Work on a CPU is over when its call returns, so there is nothing to wait for."""

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass
