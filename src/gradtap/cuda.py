"""Keeping out of the way of a CUDA graph's capture, during which nothing runs and nothing may wait for the device."""

from __future__ import annotations

import ctypes

import torch

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def set_up_thread(device: torch.device) -> None:
    """By default, a capture on any thread fails if this one waits for an event or allocates memory meanwhile."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        library, function = _driver()
        getattr(ctypes.CDLL(library), function)(ctypes.byref(ctypes.c_int(_RELAXED)))


def _driver() -> tuple[str, str]:
    if torch.version.hip:
        return "libamdhip64.so", "hipThreadExchangeStreamCaptureMode"
    return "libcuda.so.1", "cuThreadExchangeStreamCaptureMode"
