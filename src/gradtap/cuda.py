"""Keeping out of the way of the training's stream, and of a CUDA graph's capture, during which nothing may wait."""

from __future__ import annotations

import ctypes
import functools

import torch

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def set_up_thread(device: torch.device) -> None:
    """For a thread that works beside the training. It must wait for an event before it reads what that has launched.

    On the training's stream a copy to the host would wait for all that is queued, and CUDA lets no other thread launch
    meanwhile. And by default, a capture on any thread fails if this one waits or allocates memory.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
        library, function = _driver()
        getattr(ctypes.CDLL(library), function)(ctypes.byref(ctypes.c_int(_RELAXED)))
        torch.cuda.set_stream(_side_stream(torch.cuda.current_device()))


def finish_launched(device: torch.device) -> None:
    """Before such a thread lets go of the training's tensors, whose memory the training's stream may reuse at once."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@functools.cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """Torch hands out 32 streams of each priority in turn, and a capture takes one of the usual priority."""
    return torch.cuda.Stream(index, priority=-1)


def _driver() -> tuple[str, str]:
    if torch.version.hip:
        return "libamdhip64.so", "hipThreadExchangeStreamCaptureMode"
    return "libcuda.so.1", "cuThreadExchangeStreamCaptureMode"
