"""How far the gradients that are reduced together have got. Megatron keeps no record of that."""

from __future__ import annotations

import enum
import sys
import traceback
from abc import ABC, abstractmethod

from gradtap.engines.hooks import Hooks


class Progress(enum.IntEnum):
    LOCAL = enum.auto()
    """The data-parallel ranks have sums of their own. Under FSDP, they may have added up a part of them."""
    STARTED = enum.auto()
    """The reduction over the data-parallel ranks is under way, or done."""
    FINISHED = enum.auto()
    """`finish_grad_sync` has been called, but not by `finalize_model_grads`."""
    FINALIZED = enum.auto()
    """Partial gradients have been added up over the model-parallel ranks too."""


class Buckets(ABC):
    """The buckets that are reduced together."""

    progress = Progress.LOCAL
    cleared = False
    """By `zero_grad_buffer`, with no backward since."""

    @abstractmethod
    def watch(self, hooks: Hooks) -> None:
        """Hook what lies below the model: schedules call its methods through references from before attaching."""

    @abstractmethod
    def wait_for_gradients(self) -> None:
        """Make the current stream wait for the reduction, if one is under way."""

    @abstractmethod
    def holds_values(self) -> bool:
        """Whether any gradient in them is not zero."""

    def reopen(self) -> None:
        """A backward is adding to them."""
        self.progress, self.cleared = Progress.LOCAL, False

    def started(self) -> None:
        self.progress = Progress.STARTED

    def finished(self) -> None:
        # Finishing does not always start the reduction that is missing, and the gradients are then local still.
        if self.progress is not Progress.LOCAL:
            self.progress = Progress.FINALIZED if is_finalizing() else Progress.FINISHED

    def reset(self) -> None:
        self.progress, self.cleared = Progress.LOCAL, True


def is_finalizing() -> bool:
    """Whether `finalize_model_grads` is running. It is a free function that leaves no trace, so ask the stack."""
    return any(
        frame.f_code.co_name == "finalize_model_grads" and frame.f_globals.get("__name__", "").startswith("megatron.")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
