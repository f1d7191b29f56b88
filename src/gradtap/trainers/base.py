"""What it takes to follow any trainer."""

from __future__ import annotations

import contextlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradtap.engines.events import WITHOUT_GRADIENT, Phase
from gradtap.engines.hooks import Hooks
from gradtap.engines.pytorch.engine import TorchEngine
from gradtap.errors import UnsupportedError
from gradtap.step.lifecycle import Lifecycle
from gradtap.step.tap import Tap
from gradtap.trainers.wrappers import unwrap


class Link(ABC):
    """Binds a tap to each engine that a trainer builds.

    It wraps methods of the trainer and its parts rather than add a callback: users' callbacks then find the tap bound
    whatever their order, and nothing of gradtap's gets into a checkpoint.
    """

    package: str
    log_shift = 0
    """1 if it logs a step's loss after counting the step."""

    def __init__(self, trainer: Any, tap: Tap, connect: Callable[..., object]) -> None:
        """`connect(model, optimizer, scaler=...)` binds `tap`."""
        self.trainer, self.tap, self._connect = trainer, tap, connect

    # What each trainer answers

    @abstractmethod
    def model(self) -> nn.Module | None:
        """What it is going to train, if it has been told."""

    @abstractmethod
    def steps(self) -> int:
        """Its own count of steps, which its checkpoints restore."""

    @abstractmethod
    def log(self, figures: dict[str, float], step: int) -> None:
        """Write to its loggers, beside the loss of the same step."""

    @abstractmethod
    def is_training(self) -> bool:
        """Whether it has built its engine, and not finished."""

    @abstractmethod
    def engine(self) -> tuple[nn.Module, Any]:
        """The wrapped model and the optimizer, or several. Raises if its way of training cannot be followed."""

    @abstractmethod
    def watch_start(self, hooks: Hooks) -> None:
        """Have `bind` called whenever it has built an engine."""

    @abstractmethod
    def watch_clipping(self, hooks: Hooks) -> None:
        """Have `begin_step` called between the last backward of a step and its clipping."""

    def resumed_from(self) -> Path | None:
        """The folder of the optimizer in the checkpoint that this run has loaded."""
        return None

    # The same for all

    def install(self) -> None:
        tap = self.tap
        tap.trainer_model, tap.trainer_steps, tap.trainer_log = self.model, self.steps, self.log
        tap.log_shift = self.log_shift
        with self._explained():
            self.watch_start(tap.hooks)

    def bind(self) -> None:
        """Collective."""
        self.tap.unbind()
        with self._explained():
            model, optimizer, scaler = unwrap(*self.engine())
            self.tap.resumed_from = self.resumed_from()
        # The trainer runs backward itself, so a scaler that it does not have is some other model's.
        self._connect(model, optimizer, scaler=scaler or torch.amp.GradScaler(enabled=False))
        engine = self.tap.binding.engine
        self.count_steps(self.tap.lifecycle)
        if isinstance(engine, TorchEngine):  # The other engines clip inside their own step.
            with self._explained():
                self.watch_clipping(engine.hooks)

    def count_steps(self, lifecycle: Lifecycle) -> None:
        lifecycle.count_steps_by(self.steps)

    def begin_step(self) -> None:
        if self.tap.is_bound and self.tap.lifecycle.phase not in WITHOUT_GRADIENT - {Phase.CLEARED}:
            self.tap.lifecycle.prepare_step()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except AttributeError as error:
            self.tap.unbind()  # If the trainer were only half followed, the hooks could see a clipped gradient.
            version = getattr(sys.modules.get(self.package), "__version__", "unknown")
            raise UnsupportedError(
                f"this trainer ({self.package} {version}) lacks something that gradtap needs: {error}. Install a "
                "release that gradtap's docs/trainers.md names, or a newer gradtap."
            ) from error
