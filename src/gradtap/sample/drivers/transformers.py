"""The Transformers Trainer, over DDP, FSDP or DeepSpeed. It gets the job's batches, and does the rest itself."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from accelerate import DistributedType, PartialState
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainerCallback, TrainingArguments

from gradtap.api.attach import attach
from gradtap.api.gradients import Gradients
from gradtap.errors import BadValueError, UnsupportedError
from gradtap.sample.drivers.base import PATIENCE, Course, Driver
from gradtap.sample.drivers.pytorch import layers
from gradtap.sample.plan import Plan
from gradtap.sample.workload import Workload


class Transformers(Driver):
    course: Course

    def __init__(self, plan: Plan, workload: Workload) -> None:
        super().__init__(plan, workload)
        if plan.config:
            from gradtap.sample.drivers import deepspeed

            self.clip, self._config = deepspeed.prepare(plan), deepspeed.with_optimizer

    def start(self, model: nn.Module, adam: dict[str, Any]) -> None:
        plan, first = self.plan, self.workload.batch(0, 0, 0)
        if self.workload.own_loss or not isinstance(first, dict):
            raise BadValueError("under --trainer, make_batch must return a dict, and the model must compute its loss.")
        autocast = (plan.config or {}).get("torch_autocast", {}).get("enabled")
        self._output = tempfile.TemporaryDirectory()
        arguments = TrainingArguments(
            self._output.name,
            per_device_train_batch_size=plan.batch_size,
            gradient_accumulation_steps=plan.accumulation,
            max_steps=10**6,
            max_grad_norm=self.clip,
            learning_rate=adam["lr"],
            lr_scheduler_type="constant",
            adam_beta1=adam["betas"][0],
            adam_beta2=adam["betas"][1],
            adam_epsilon=adam["eps"],
            weight_decay=adam["weight_decay"],
            bf16=plan.precision == "bf16" and not autocast,
            fp16=plan.precision == "fp16" and not autocast,
            use_cpu=not self.on_gpu,
            deepspeed=self._config(plan, adam) if plan.config else None,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **self._fsdp(model),
        )
        if plan.engine.startswith("fsdp") and not self.on_gpu:  # Accelerate would run DDP, without a word
            os.environ["ACCELERATE_USE_FSDP"] = "true"
            state = PartialState()
            state.distributed_type, state.device = DistributedType.MULTI_GPU, self.device
        self.model = _Trainer(self, model, arguments)

    def _fsdp(self, model: nn.Module) -> dict[str, Any]:
        if not self.plan.engine.startswith("fsdp"):
            return {}
        config: dict[str, Any] = {"version": int(self.plan.engine[-1]), "sync_module_states": False}
        settings = dict(self.plan.fsdp)
        if "sharding_strategy" in settings:  # Trainer takes FSDP1's strategy under this name
            settings["reshard_after_forward"] = settings.pop("sharding_strategy")
        if not settings.pop("wrap_layers", True):
            config["auto_wrap_policy"] = "NO_WRAP"
        elif classes := sorted({type(layer).__name__ for layer in layers(model)}):
            config["transformer_layer_cls_to_wrap"] = classes
        return {"fsdp": True, "fsdp_config": config | settings}

    def attach(self) -> Gradients:
        return attach(self.model, timeout=PATIENCE)

    def train(self, course: Course) -> None:
        self.course = course
        self.model.train()

    def step(self, batches: Sequence[Any], gain: float) -> None:
        raise UnsupportedError("a Trainer takes no single steps, so it cannot be timed here.")


class _Batches(IterableDataset[Any]):
    def __init__(self, driver: Transformers) -> None:
        self._driver = driver

    def __iter__(self) -> Iterator[Any]:
        """Plain dicts, since weighing the micro-batches by their labels is up to the trainer."""
        for attempt in range(self._driver.course.most_attempts):
            yield from map(dict, self._driver.batches(attempt))


class _Stop(TrainerCallback):  # type: ignore[misc]
    def __init__(self, driver: Transformers) -> None:
        self._driver = driver

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        driver = self._driver
        wanted = bool(driver.plan.config), driver.plan.engine.startswith("fsdp")
        if wanted != (driver.model.is_deepspeed_enabled, driver.model.is_fsdp_enabled):
            raise UnsupportedError(f"Trainer did not start {driver.plan.engine} here, but another engine.")

    def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self._driver.course.done


class _Trainer(Trainer):  # type: ignore[misc]
    def __init__(self, driver: Transformers, model: nn.Module, arguments: Any) -> None:
        super().__init__(model, arguments, train_dataset=_Batches(driver), callbacks=[_Stop(driver)])
        self._driver = driver

    def get_train_dataloader(self) -> DataLoader[Any]:
        """The batches are this rank's own already, so Accelerate must not deal them out."""
        return DataLoader(self.train_dataset, batch_size=None)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        return super().compute_loss(*args, **kwargs) * self._driver.course.gain
