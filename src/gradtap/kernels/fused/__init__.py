"""Triton kernels, which read all local tensors once. This file decides whether they are used, and needs no Triton.

A kernel is used on a device once it has agreed with torch's own operations there. That check waits for the device, so
another thread may have to make it.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
import os
import threading
import warnings
from collections.abc import Callable
from types import ModuleType

import torch

from gradtap import cuda, waiting
from gradtap.errors import GradtapWarning
from gradtap.internals import Tensor
from gradtap.kernels.blocks import HOST

SWITCH = "GRADTAP_TRITON"
"""The environment variable that turns the kernels off, if it is 0."""

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_Key = tuple[str, torch.device, tuple[torch.dtype, ...]]
_passed: dict[_Key, bool] = {}
_one_at_a_time = threading.Lock()
"""Triton's interpreter patches its own modules while it runs."""


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def may_serve(tensor: torch.Tensor) -> bool:
    """Whether the kernels are meant for it. A subclass, or autograd's ZeroTensor, may have no memory at its address."""
    suits = is_on_gpu(tensor) and type(tensor) is torch.Tensor and tensor.dtype in _DTYPES
    return suits and not Tensor.is_zero_tensor(tensor)() and os.environ.get(SWITCH) != "0" and _is_installed()


def has_passed(name: str, device: torch.device, dtypes: tuple[torch.dtype, ...], check: Callable[[], None]) -> bool:
    """Whether `check` has run and raised nothing. It runs once, and warns if it did."""
    key = name, device, dtypes
    if key not in _passed:
        _passed[key] = False
        if waiting.is_forbidden():
            # Compiling takes many seconds, in which the log must go on. No daemon, since an exit inside it can abort.
            threading.Thread(target=_check_in_thread, args=(key, check), name="gradtap Triton check").start()
        else:
            _check(key, check)
    return _passed[key]


def _check_in_thread(key: _Key, check: Callable[[], None]) -> None:
    cuda.set_up_thread(key[1])
    with _one_at_a_time:
        _check(key, check)


def _check(key: _Key, check: Callable[[], None]) -> None:
    name, device, dtypes = key
    try:
        check()
        _passed[key] = True
    except Exception as error:  # A compiler, a driver or a library may be missing, and each fails in its own way.
        reason = " ".join(str(error).split())[-300:]
        warnings.warn(
            f"gradtap's Triton kernel for {name} of {dtypes[0]} is not used on {device} ({type(error).__name__}: "
            f"{reason}). Torch's own operations give the figures instead, more slowly. Set {SWITCH}=0 to use them "
            "from the start.",
            GradtapWarning,
            stacklevel=2,
        )


def launchers() -> ModuleType:
    """Importing it imports Triton, which takes time and may fail, so that waits until a check asks for it."""
    return importlib.import_module("gradtap.kernels.fused.launch")


def finite_samples(device: torch.device, dtype: torch.dtype, shift: int = 0) -> list[torch.Tensor]:
    """Empty, short, long and misaligned tensors, with zeros. Their mean is not zero, so no sum cancels."""
    generator = torch.Generator().manual_seed(shift)  # The user's random state must stay untouched.
    sizes = [8 * shift, 4096, 0, 1, 777, 75_001]
    values = torch.randn(sum(sizes), generator=generator, dtype=torch.float32, device=HOST).add_(1)
    values[::7] = 0
    values[-2] = -9
    return list(values.to(device, dtype).split(sizes))[1:]


def samples(device: torch.device, dtype: torch.dtype, shift: int = 0) -> list[torch.Tensor]:
    """Those, and some more that have one sign or are not finite."""
    more = [[-1.0, -2.0], [3.0, -0.0, math.inf], [math.nan, 0.0, -math.inf, 2.0]]
    return finite_samples(device, dtype, shift) + [torch.tensor(row, dtype=dtype, device=device) for row in more]


def require_close(found: torch.Tensor, expected: torch.Tensor, margin: float = 0.0) -> None:
    """The tolerance is below one in the largest count of a sample, so counts must be equal."""
    if found.shape != expected.shape or not torch.allclose(found, expected, rtol=1e-5, atol=margin, equal_nan=True):
        raise ArithmeticError("its figures differ from torch's")


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None
