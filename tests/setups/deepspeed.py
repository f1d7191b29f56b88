"""DeepSpeed's data-parallel modes."""

import contextlib
import importlib
import logging
from dataclasses import fields as fields_of
from functools import partial

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_grad

import gradtap
from tests.harness.job import Job, Setup
from tests.harness.model import make_model, make_optimizer
from tests.harness.ranks import GPU

deepspeed.utils.logger.setLevel(logging.ERROR)
with contextlib.suppress(ImportError):  # `initialize` would import these on every forked rank, at two seconds each
    importlib.import_module("deepspeed.module_inject.auto_ep_layer")
    importlib.import_module("deepspeed.runtime.zero.muon.original_muon")
    importlib.import_module("deepspeed.comm.mori")
if not GPU:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled on first use
    get_accelerator().is_fp16_supported = lambda: True


def make_config(recipe, stage, precision="fp32", offload=False, zero=(), **top):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": recipe.accumulation,
        "gradient_clipping": recipe.clip,
        "steps_per_print": 10**9,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100, "allgather_bucket_size": 100, **dict(zero)},
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 7, "hysteresis": 1},
        **top,
    }
    if offload:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    if stage == 3:
        # The smallest parameters stay gathered, and the optimizer's groups are cut into sub-groups.
        small = {"stage3_param_persistence_threshold": 10, "stage3_prefetch_bucket_size": 50, "sub_group_size": 60}
        config["zero_optimization"] = {**small, **config["zero_optimization"]}
    return config


class DeepSpeed(Job):
    def __init__(self, recipe, zero_init=False, **options):
        super().__init__(recipe)
        config = make_config(recipe, **options)
        deepspeed.init_distributed()
        with deepspeed.zero.Init(config_dict_or_path=config) if zero_init else contextlib.nullcontext():
            model = self.make_model()
        if zero_init:
            with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0), torch.no_grad():
                for mine, plain in zip(model.parameters(), self.make_model().parameters(), strict=True):
                    mine.copy_(plain)
        self.model, self.optimizer, _, _ = deepspeed.initialize(model=model, config=config, **self.arguments(model))
        self.data_rank, self.data_size = self.data_position()
        self._unfinished = False

    def arguments(self, model):
        """What else `deepspeed.initialize` gets."""
        return {"optimizer": self.make_optimizer(model)}

    def data_position(self):
        return self.model.data_parallel_group.rank(), self.model.data_parallel_group.size()

    def make_model(self):
        return make_model(self.recipe)

    def make_optimizer(self, model):
        return make_optimizer(model, self.recipe)

    def reference_optimizer(self, model):
        optimizer = super().reference_optimizer(model)
        if type(self.optimizer).__name__ == "FP16_UnfusedOptimizer":
            # It allocates Adam's state by stepping on zeros, which shifts the bias correction by one step.
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
            optimizer.zero_grad()
        return optimizer

    def save(self, folder):
        self.model.save_checkpoint(folder)

    def load(self, folder):
        self.model.load_checkpoint(folder)

    def attach(self, **options):
        return gradtap.attach(self.model, **options)

    def backward(self, batch, last):
        if self._unfinished:
            self.model.step()  # between micro-batches it only counts
        loss = self.loss(self.model, batch)
        self.model.backward(loss)
        self._unfinished = not last
        return loss

    def own_gradients(self):
        if getattr(self.optimizer, "round_robin_gradients", False):  # The engine's getter mixes the parameters up.
            return {}
        if deepspeed.__version__ == "0.15.4" and type(self.optimizer).__name__ == "BF16_Optimizer":
            # There the getter raises on a parameter that two ranks share, so the optimizer's own lists stand in.
            lists = zip(self.optimizer.bf16_groups, self.optimizer.fp32_groups_gradients, strict=True)
            found = {
                id(p): grad.view_as(p) for parameters, grads in lists for p, grad in zip(parameters, grads, strict=True)
            }
            return {name: found[id(p)] for name, p in self.model.module.named_parameters() if id(p) in found}
        scale = getattr(self.optimizer, "loss_scale", 1)
        if scaler := getattr(self.optimizer, "torch_autocast_gradscaler", None) or vars(self.model).get(
            "torch_autocast_z0_gradscaler"
        ):
            scale *= scaler.get_scale()
        found = {name: safe_get_full_grad(p) for name, p in self.model.module.named_parameters() if p.requires_grad}
        # Each rank calls its own experts by the same names.
        return {
            name: grad.float() / scale for name, grad in found.items() if grad is not None and ".experts." not in name
        }

    def step(self):
        self.model.step()


def setup(name, stage, precision="fp32", *, job=DeepSpeed, engine=None, tolerance=None, **options):
    """`options` that are no fields of `Setup` go to the job."""
    fields = {"depth": 0} | {field.name: options.pop(field.name) for field in fields_of(Setup) if field.name in options}
    job = partial(job, stage=stage, precision=precision, **options)
    return Setup(name, job, engine or f"DeepSpeed ZeRO-{stage}", tolerance or precision, **fields)


def autocast(stage, dtype, **options):
    config = {"enabled": True, "dtype": {"bf16": "bfloat16", "fp16": "float16"}[dtype]}
    return setup(f"zero{stage}-autocast-{dtype}", stage, tolerance=dtype, torch_autocast=config, **options)


FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
NO_LOSS_SCALE = {"gradient": "DeepSpeed ZeRO-0 in fp16: backward applies no loss scale, yet the step divides by it"}
SCALED_NORM = {"clipping": "DeepSpeed ZeRO-2 and 3 with torch_autocast in fp16: the clipped norm holds the loss scale"}

SETUPS = [
    setup("zero0", 0, depth=1),
    setup("zero0-bf16", 0, "bf16"),
    setup("zero0-fp16", 0, "fp16", faults=NO_LOSS_SCALE),
    setup("zero1", 1, depth=1),
    setup("zero1-bf16", 1, "bf16", zero={"overlap_comm": True}),
    setup("zero1-fp16", 1, "fp16"),
    setup("zero1-fp16-fp32-sums", 1, "fp16", **FP32_SUMS),
    setup("zero1-offload", 1, offload=True),
    setup("bf16-optimizer", 1, "bf16", depth=1, engine="DeepSpeed BF16_Optimizer", **FP32_SUMS),
    setup("zero2", 2, depth=2),
    setup("zero2-bf16", 2, "bf16", zero={"contiguous_gradients": False}),
    setup("zero2-bf16-fp32-sums", 2, "bf16", **FP32_SUMS),
    setup("zero2-fp16", 2, "fp16", zero={"overlap_comm": True}),
    setup("zero2-round-robin", 2, zero={"round_robin_gradients": True}),
    setup("zero2-offload", 2, offload=True),
    setup("zero2-offload-fp16", 2, "fp16", offload=True, zero={"round_robin_gradients": True}),
    setup("zero2-offload-fp16-fp32-sums", 2, "fp16", offload=True, depth=1, **FP32_SUMS),
    setup("zero3", 3, depth=2),
    setup("zero3-bf16", 3, "bf16"),
    setup("zero3-fp16", 3, "fp16"),
    setup("zero3-init", 3, zero_init=True),
    setup("zero3-offload", 3, offload=True, zero={"offload_param": {"device": "cpu"}}),
    setup("zero3-offload-fp16", 3, "fp16", offload=True),
    autocast(0, "fp16"),
    autocast(2, "bf16"),
    autocast(2, "fp16", faults=SCALED_NORM),
    autocast(3, "fp16", faults=SCALED_NORM),
]
