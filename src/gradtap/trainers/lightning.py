"""Lightning's `Trainer`, from `lightning` or from `pytorch_lightning`.

Its `on_before_optimizer_step` is of no use: under DeepSpeed it fires on every micro-batch
(https://github.com/Lightning-AI/pytorch-lightning/issues/19350).
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn

from gradtap.engines.hooks import Hooks
from gradtap.errors import BadValueError, UnsupportedError
from gradtap.step.lifecycle import Lifecycle
from gradtap.trainers.base import Link


class LightningLink(Link):
    package = "lightning"
    _optimizers: list[Any] | None = None
    """Those that are followed in this `fit`."""

    def model(self) -> nn.Module | None:
        model: nn.Module | None = self.trainer.lightning_module
        return model

    def steps(self) -> int:
        return int(self.trainer.global_step)

    def log(self, figures: dict[str, float], step: int) -> None:
        if not self.trainer.loggers:
            raise BadValueError("the trainer has no logger. Give it one with Trainer(logger=...).")
        # The loggers' axis counts batches where the module optimizes by hand, and steps otherwise.
        position = getattr(self.trainer.fit_loop.epoch_loop, "_batches_that_stepped", step)
        for logger in self.trainer.loggers:
            logger.log_metrics(dict(figures), step=position)

    def is_training(self) -> bool:
        state = self.trainer.state
        return state.fn == "fit" and state.status == "running" and bool(self.trainer.optimizers)

    def engine(self) -> tuple[nn.Module, Any]:
        strategy = self.trainer.strategy
        if not strategy.optimizers:
            raise UnsupportedError(
                "Lightning without an optimizer has no step to follow. In on_train_start, attach to the model: "
                "gradtap.attach(self.trainer.model)."
            )
        if strategy.root_device.type == "xla":
            raise UnsupportedError("Lightning on XLA is not supported: gradients are reduced in its step.")
        return strategy.model, list(strategy._lightning_optimizers)

    def resumed_from(self) -> Path | None:
        is_replaced = self._optimizers is not None and self.trainer.optimizers != self._optimizers
        return Path(self.trainer.ckpt_path) if self.trainer.ckpt_path and not is_replaced else None

    def count_steps(self, lifecycle: Lifecycle) -> None:
        """Lightning counts the step of each optimizer, where gradtap counts one for all that share a gradient."""
        if len(self.trainer.optimizers) == 1:
            super().count_steps(lifecycle)
        else:
            lifecycle.go_on_from(self.steps() // len(self.trainer.optimizers))

    def watch_start(self, hooks: Hooks) -> None:
        trainer = self.trainer
        if getattr(trainer.strategy, "_start_method", None) in ("spawn", "forkserver") and not self.is_training():
            raise UnsupportedError(
                "Lightning's ddp_spawn pickles the trainer, and hooks do not survive that. Use strategy='ddp', or call "
                "gradtap.attach(self.trainer) in the module's on_train_start."
            )
        # Otherwise the last run's engine would stay in memory while the next one is built.
        hooks.before(trainer, "fit", self._fit_begins)
        hooks.before(trainer.fit_loop, "run", self.bind)
        hooks.before(trainer.fit_loop.epoch_loop, "advance", self._follow_optimizer)

    def watch_clipping(self, hooks: Hooks) -> None:
        # It calls `configure_gradient_clipping`, and follows `on_before_optimizer_step`, where reads thus still work.
        hooks.before(self.trainer.precision_plugin, "_clip_gradients", self.begin_step)

    def bind(self) -> None:
        super().bind()
        self._optimizers = list(self.trainer.optimizers)

    def _fit_begins(self) -> None:
        self.tap.unbind()
        self._optimizers = None

    def _follow_optimizer(self) -> None:
        """Callbacks may call `strategy.setup_optimizers` in the middle of a run."""
        if self.tap.is_bound and self.trainer.optimizers != self._optimizers:
            self.bind()
