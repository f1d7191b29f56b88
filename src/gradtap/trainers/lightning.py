"""Lightning's `Trainer`, from `lightning` or from `pytorch_lightning`.

Its `on_before_optimizer_step` is of no use: under DeepSpeed it fires on every micro-batch.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from gradtap.engines.hooks import Hooks
from gradtap.errors import BadValueError, UnsupportedError
from gradtap.trainers.base import Link


class LightningLink(Link):
    package = "lightning"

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
        if len(strategy.optimizers) != 1:
            raise UnsupportedError(
                f"Lightning with {len(strategy.optimizers)} optimizers has no one step to follow. In on_train_start, "
                "attach to each: gradtap.attach(self.trainer.model, self.optimizers()[i])."
            )
        if strategy.root_device.type == "xla":
            raise UnsupportedError("Lightning on XLA is not supported: gradients are reduced in its step.")
        return strategy.model, strategy._lightning_optimizers[0]

    def watch_start(self, hooks: Hooks) -> None:
        trainer = self.trainer
        if getattr(trainer.strategy, "_start_method", None) in ("spawn", "forkserver") and not self.is_training():
            raise UnsupportedError(
                "Lightning's ddp_spawn pickles the trainer, and hooks do not survive that. Use strategy='ddp', or call "
                "gradtap.attach(self.trainer) in the module's on_train_start."
            )
        hooks.before(trainer, "fit", self.tap.unbind)  # or the last engine would outlive its successor's birth
        hooks.before(trainer.fit_loop, "run", self.bind)
        hooks.before(trainer.fit_loop.epoch_loop, "advance", self._follow_optimizer)

    def watch_clipping(self, hooks: Hooks) -> None:
        # It calls `configure_gradient_clipping`, and follows `on_before_optimizer_step`, where reads thus still work.
        hooks.before(self.trainer.precision_plugin, "_clip_gradients", self.begin_step)

    def bind(self) -> None:
        super().bind()
        self._optimizers = list(self.trainer.optimizers)

    def _follow_optimizer(self) -> None:
        """Callbacks may call `strategy.setup_optimizers` in the middle of a run."""
        if self.tap.is_bound and self.trainer.optimizers != self._optimizers:
            self.bind()
