"""Transformers' `Trainer`.

Its `on_pre_optimizer_step` is of no use: it comes after clipping, and under DeepSpeed after the step.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from gradtap.engines.hooks import Hooks
from gradtap.errors import BadValueError, UnsupportedError
from gradtap.trainers.base import Link

# What the handler passes to every callback.
_CONTEXT = (
    "model",
    "processing_class",
    "tokenizer",
    "optimizer",
    "lr_scheduler",
    "train_dataloader",
    "eval_dataloader",
)


class TransformersLink(Link):
    package = "transformers"
    log_shift = 1
    _loaded: Path | None = None

    def model(self) -> nn.Module:
        model: nn.Module = self.trainer.model
        return model

    def steps(self) -> int:
        return int(self.trainer.state.global_step)

    def log(self, figures: dict[str, float], step: int) -> None:
        """Goes straight to the integrations.

        `Trainer.log` would print every figure, put it into every later checkpoint, and cancel the trainer's own line.
        And subclasses and other callbacks may communicate when they log, which one rank alone must not start.
        """
        trainer, handler = self.trainer, self.trainer.callback_handler
        loggers = [callback for callback in handler.callbacks if _is_integration(callback)]
        if not loggers:
            raise BadValueError("the trainer has no logger. Name one in TrainingArguments(report_to=...).")
        state = copy.copy(trainer.state)
        state.global_step = step + self.log_shift
        context = {name: getattr(handler, name) for name in _CONTEXT if hasattr(handler, name)}
        for logger in loggers:
            logger.on_log(trainer.args, state, copy.copy(trainer.control), logs=dict(figures), **context)

    def is_training(self) -> bool:
        return bool(self.trainer.is_in_train) and self.trainer.callback_handler.train_dataloader is not None

    def engine(self) -> tuple[nn.Module, Any]:
        trainer = self.trainer
        if trainer.args.device.type == "xla":
            raise UnsupportedError("Transformers' Trainer on XLA is not supported: gradients are reduced in its step.")
        if getattr(trainer.accelerator, "has_lomo_optimizer", False) or "layerwise" in trainer.args.optim:
            raise UnsupportedError(
                "Transformers' Trainer with LOMO or a layer-wise optimizer is not supported: these step during "
                "backward, so the whole gradient never exists. Choose another optim=."
            )
        return trainer.model_wrapped, trainer.optimizer

    def resumed_from(self) -> Path | None:
        loaded, self._loaded = self._loaded, None
        return loaded

    def watch_start(self, hooks: Hooks) -> None:
        # Otherwise the last run's engine would stay in memory while the next one is built.
        hooks.before(self.trainer, "train", self.tap.unbind)
        hooks.wrap(self.trainer, "_load_optimizer_and_scheduler", self._load_optimizer)
        hooks.before(self.trainer.callback_handler, "on_train_begin", self.bind)

    def watch_clipping(self, hooks: Hooks) -> None:
        hooks.after(self.trainer, "training_step", self._after_micro_batch)

    def _load_optimizer(self, load: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        checkpoint = next(iter((*args, *kwargs.values())), None)
        self._loaded = Path(checkpoint, "optimizer_0") if isinstance(checkpoint, str | Path) else None
        return load(*args, **kwargs)

    def _after_micro_batch(self) -> None:
        if self.trainer.accelerator.sync_gradients:
            self.begin_step()


def _is_integration(callback: object) -> bool:
    return any(cls.__module__.startswith("transformers.integrations") for cls in type(callback).__mro__)
