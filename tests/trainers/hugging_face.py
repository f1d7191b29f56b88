"""Transformers and Accelerate on each engine. Without an accelerator they would quietly run DDP instead of some."""

import os

import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin, PartialState
from transformers import PrinterCallback, Trainer, TrainingArguments

from tests.harness.job import LOSS_SCALE
from tests.harness.model import ADAM
from tests.harness.ranks import GPU
from tests.trainers.task import ACCUMULATION, CLIP, SAMPLES, STEPS, Model, batch_size


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def arguments(directory, **options):
    defaults = {
        "use_cpu": not GPU,
        "per_device_train_batch_size": batch_size(),
        "gradient_accumulation_steps": ACCUMULATION,
        "max_steps": STEPS,
        "max_grad_norm": CLIP,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "optim": "adamw_torch",
        "learning_rate": ADAM["lr"],
        "adam_epsilon": ADAM["eps"],
        "adam_beta1": ADAM["betas"][0],
        "adam_beta2": ADAM["betas"][1],
    }
    return TrainingArguments(str(directory), **{**defaults, **options})


def make_trainer(engine, directory, kind=InOrder, **options):
    if engine.is_deepspeed:
        options.update(deepspeed=engine.deepspeed_config(), fp16=engine.precision == "fp16")
    elif engine.kind.startswith("fsdp"):
        config = {"version": int(engine.kind[-1]), "transformer_layer_cls_to_wrap": "Block"}
        options.update(fsdp=True, fsdp_config={**config, "sync_module_states": False})
    args = arguments(directory, **options)
    _allow_fsdp(engine)
    trainer = kind(Model(), args, train_dataset=SAMPLES, eval_dataset=SAMPLES[:6])
    trainer.remove_callback(PrinterCallback)
    _add_scaler(engine, trainer.accelerator)
    return trainer


def make_accelerator(engine):
    PartialState(cpu=not GPU)
    options = {}
    if engine.is_deepspeed:
        options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=engine.deepspeed_config())
    elif engine.kind.startswith("fsdp"):
        version = int(engine.kind[-1])
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
            fsdp_version=version,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["Block"],
            **({"use_orig_params": True, "sync_module_states": False} if version == 1 else {}),
        )
    _allow_fsdp(engine)
    accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATION, **options)
    _add_scaler(engine, accelerator)
    return accelerator


def _allow_fsdp(engine):
    if engine.kind.startswith("fsdp") and not GPU:
        os.environ["ACCELERATE_USE_FSDP"] = "true"
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        PartialState._shared_state["device"] = torch.device("cpu")  # FSDP1 tells it from "cpu:0"


def _add_scaler(engine, accelerator):
    """What Accelerate does for fp16 on any device but the CPU."""
    if engine.precision == "fp16" and not engine.is_deepspeed:
        accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
        accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, init_scale=LOSS_SCALE)
