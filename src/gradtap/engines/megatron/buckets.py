"""How far the gradients in one of DDP's bucket groups have been reduced. Megatron keeps no record of that."""

from __future__ import annotations

import enum
import sys
import traceback
from typing import Any

import torch

from gradtap.engines.hooks import Hooks


class Progress(enum.IntEnum):
    LOCAL = enum.auto()
    """Each rank has its own sum."""
    STARTED = enum.auto()
    """The reduction over the data-parallel ranks is under way, or done."""
    FINISHED = enum.auto()
    """`finish_grad_sync` has been called, but not by `finalize_model_grads`."""
    FINALIZED = enum.auto()
    """Partial gradients have been added up over the model-parallel ranks too."""


class Buckets:
    """The buckets that are reduced together."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.progress = Progress.LOCAL if group.grad_reduce_handle is None else Progress.STARTED
        self.cleared = False
        """By `zero_grad_buffer`, with no backward since."""

    def watch(self, hooks: Hooks) -> None:
        # Not on the model: schedules call its methods through references that were taken before attaching.
        hooks.after(self._group, "start_grad_sync", self._started)
        hooks.after(self._group, "finish_grad_sync", self._finished)
        hooks.after(self._group, "reset", self._reset)

    def wait_for_gradients(self) -> None:
        self._wait("grad_reduce_handle")
        if self.progress is Progress.STARTED and (stream := getattr(self._group, "communication_stream", None)):
            torch.cuda.current_stream().wait_stream(stream)

    def wait_for_weights(self) -> None:
        self._wait("param_gather_handle")

    def _wait(self, name: str) -> None:
        # Some handles copy their result into place each time that they are waited for, which would undo an edit.
        if (handle := getattr(self._group, name)) is not None:
            handle.wait()
            setattr(self._group, name, _Done())

    def _started(self) -> None:
        self.progress = Progress.STARTED

    def _finished(self) -> None:
        self.progress = Progress.FINALIZED if is_finalizing() else Progress.FINISHED

    def _reset(self) -> None:
        self.progress, self.cleared = Progress.LOCAL, True


class _Done:
    def wait(self) -> None:
        """It has been waited for already."""


def is_finalizing() -> bool:
    """Whether `finalize_model_grads` is running. It is a free function that leaves no trace, so ask the stack."""
    return any(
        frame.f_code.co_name == "finalize_model_grads" and frame.f_globals.get("__name__", "").startswith("megatron.")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
