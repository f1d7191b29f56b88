"""Makes a DeepSpeed config fit this machine and this test job, and notes each change with its reason."""

from __future__ import annotations

import argparse
import math

from gradtap.errors import BadValueError
from gradtap.sample.config import Config
from gradtap.sample.deepspeed_keys import OUTPUTS, ZERO, list_misread, list_unused, require_judgeable, require_runnable
from gradtap.sample.plan import ACCUMULATION, BATCH_SIZE, CLIP, REPLACED, Plan
from gradtap.text import plural
from gradtap.verify.comparison import TOLERANCES

_TOTAL, _MICRO, _ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_DTYPES = {"fp16": "fp16", "float16": "fp16", "half": "fp16", "bf16": "bf16", "bfp16": "bf16", "bfloat16": "bf16"}

# In elements. At their usual sizes the built-in model would fill no bucket, and ZeRO-3 would shard none of it.
_SMALL = {"reduce_bucket_size": 500, "allgather_bucket_size": 500}
_SMALL_STAGE_3 = {"stage3_prefetch_bucket_size": 500, "stage3_param_persistence_threshold": 50}
_MOST_DERIVED_MICRO_BATCHES = 8


def fit(config: Config, plan: Plan, flags: argparse.Namespace) -> None:
    """Change `config`, and fill in `plan` from it."""
    list_misread(config)
    require_judgeable(config)
    list_unused(config, plan)
    _fit_batches(config, plan, flags)
    _fit_precision(config, plan, flags.precision)
    _fit_zero(config, plan, flags.offload)
    _fit_step(config, plan, flags.clip)
    _fit_extras(config, plan)
    if config.number("steps_per_print") == math.inf:
        config.set("steps_per_print", 10**9, "JSON has no infinity", same=True)
    for key, value in config.leaves():
        if value == "auto":
            config.set(key, None, "DeepSpeed's default stands")

    require_runnable(config, plan)

    plan.config = config.values
    if config.source:
        plan.changes += config.changes
        plan.left_out |= dict.fromkeys(config.replaced, REPLACED)
    if plan.device == "cpu":
        plan.changes.append("DeepSpeed runs on its CPU accelerator, without its compiled optimizers and all-reduce")
        plan.left_out["DeepSpeed's compiled optimizers"] = "torch's Adam ran"
    if plan.device == "cpu" and plan.precision == "fp16":
        plan.changes.append("DeepSpeed is told that this CPU has fp16, which torch emulates where it has not")


def _by_flag(flag: str, given: object) -> str:
    """The reason for a change: the flag that was given, or else the hint that there is one."""
    return f"{flag} sets it" if given is None else flag


def _fit_batches(config: Config, plan: Plan, flags: argparse.Namespace) -> None:
    total, micro, accumulation = (config.whole(key, 1) for key in (_TOTAL, _MICRO, _ACCUMULATION))
    if accumulation is None and config.source and config.get(_ACCUMULATION) != "auto":
        # As DeepSpeed derives it, but a total that was meant for many more ranks must not become hundreds of rounds.
        accumulation = min(max(total // (micro * plan.ranks), 1), _MOST_DERIVED_MICRO_BATCHES) if total and micro else 1
    plan.accumulation = flags.accumulation or accumulation or ACCUMULATION
    derived = total and max(total // (plan.accumulation * plan.ranks), 1)
    plan.batch_size = flags.batch_size or micro or derived or BATCH_SIZE
    config.set(_MICRO, plan.batch_size, _by_flag("--batch-size", flags.batch_size))
    if config.get(_ACCUMULATION) is not None or plan.accumulation > 1:
        config.set(_ACCUMULATION, plan.accumulation, _by_flag("--accumulation", flags.accumulation))
    if config.get(_TOTAL) is not None:
        fitting = plan.batch_size * plan.accumulation * plan.ranks
        config.set(_TOTAL, fitting, f"{plan.batch_size} x {plan.accumulation} x {plural(plan.ranks, 'rank')}")


def _fit_precision(config: Config, plan: Plan, wanted: str | None) -> None:
    keys = {"fp16": "fp16.enabled", "bf16": "bf16.enabled"}
    if config.get("bf16") is None and config.get("bfloat16") is not None:
        keys["bf16"] = "bfloat16.enabled"
    enabled = [precision for precision, key in keys.items() if config.flag(key)]
    if len(enabled) > 1 and not wanted:
        raise BadValueError(f"{config.source}: {' and '.join(keys.values())} are both true. Keep one.")
    config.whole("fp16.initial_scale_power", 0, 127)
    fixed_scale = config.number("fp16.loss_scale")
    plan.precision = wanted or (enabled[0] if enabled else "fp32")
    plan.fixed_scale = (fixed_scale or 0.0) * (plan.precision == "fp16")
    for precision, key in keys.items():
        if config.get(key) is not None or precision == plan.precision:
            config.set(key, precision == plan.precision, _by_flag("--precision", wanted))
    if config.flag("torch_autocast.enabled") and wanted:
        config.set("torch_autocast.enabled", False, "--precision")
    if config.flag("torch_autocast.enabled"):
        default = "bf16" if plan.device == "cpu" else "fp16"
        plan.precision = _dtype(config, "torch_autocast.dtype") or default
    others = [_dtype(config, key) for key in ("communication_data_type", "data_types.grad_accum_dtype")]
    plan.tolerance = max(TOLERANCES[precision] for precision in (plan.precision, *others) if precision)


def _dtype(config: Config, key: str) -> str | None:
    """The 16-bit format that the key names, if any."""
    return _DTYPES.get(str(config.get(key)).lower().removeprefix("torch."))


def _fit_zero(config: Config, plan: Plan, offload: bool) -> None:
    if isinstance(old_form := config.get(ZERO), bool):
        config.set(ZERO, {"stage": int(old_form)}, "the same in today's form", same=True)
    if config.get(f"{ZERO}.stage") == "auto":
        raise config.wrong(f"{ZERO}.stage", "0, 1, 2 or 3")
    stage = config.whole(f"{ZERO}.stage", 0, 3) or 0
    plan.engine = f"zero{stage}"
    if offload and config.get(f"{ZERO}.offload_optimizer.device") in (None, "none", "auto"):
        config.set(f"{ZERO}.offload_optimizer.device", "cpu", "--offload")
    plan.offload = bool(stage and config.flag(f"{ZERO}.cpu_offload"))
    for section in (f"{ZERO}.offload_optimizer", f"{ZERO}.offload_param"):
        device = config.choice(f"{section}.device", "none", "cpu", "nvme")
        plan.offload |= stage > 0 and device in ("cpu", "nvme")
        if device == "nvme":
            config.set(f"{section}.device", "cpu", "a check must not write among a running job's swap files")
        if config.flag(f"{section}.pin_memory") and plan.device == "cpu":
            config.set(f"{section}.pin_memory", False, "pinning needs a GPU")
    for name in ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"):
        if config.flag(f"{ZERO}.{name}") and plan.device == "cpu":
            config.set(f"{ZERO}.{name}", False, "its kernels need a GPU")
    if config.whole(key := f"{ZERO}.stage3_module_granularity_threshold", 0) and plan.device == "cpu":
        config.set(key, 0, "modules that are fetched whole need a GPU's streams")
    if plan.ranks % (config.whole(f"{ZERO}.zero_hpz_partition_size", 0) or 1):
        config.set(f"{ZERO}.zero_hpz_partition_size", plan.ranks, "it must divide the number of ranks")
    for name, small in {**_SMALL, **(_SMALL_STAGE_3 if stage == 3 else {})}.items():
        size = config.whole(f"{ZERO}.{name}", 0)
        has_alias = name.startswith("stage3_") and config.get(f"{ZERO}.{name.removeprefix('stage3_')}") is not None
        if stage and not plan.model and not has_alias and (size is None or size > small):
            config.set(f"{ZERO}.{name}", small, "in proportion to the built-in model")


def _fit_extras(config: Config, plan: Plan) -> None:
    """Turn off what has no part in the gradient, and would write files or fail for want of the real job around it."""
    for section in OUTPUTS:
        if config.flag(f"{section}.enabled"):
            config.set(f"{section}.enabled", False, "a check writes nothing")
    for key in ("checkpoint.writer", "datastates_ckpt"):
        config.set(key, None, "a check writes nothing")
    if config.flag("data_efficiency.enabled"):
        config.set("data_efficiency", None, "a check brings its own batches")
    if config.flag("deterministic_mode") and plan.device == "cpu":
        config.set("deterministic_mode", False, "it needs a GPU")


def _fit_step(config: Config, plan: Plan, clip: float | None) -> None:
    plan.clip = config.number("gradient_clipping")
    if clip is not None or config.get("gradient_clipping") == "auto" or not config.source:
        plan.clip = CLIP if clip is None else clip
        config.set("gradient_clipping", plan.clip, _by_flag("--clip", clip))
    if plan.clip == math.inf:
        plan.clip = 0.0
        config.set("gradient_clipping", 0.0, "the same, as JSON has no infinity", same=True)

    for name in ("lr", "eps", "weight_decay"):
        config.number(f"optimizer.params.{name}")
    kind = config.get("optimizer.type")
    if kind is not None and not isinstance(kind, str):
        raise config.wrong("optimizer.type", 'a name, such as "AdamW"')
    why = "Adam is set to make the update proportional to the gradient, so that a wrong factor shows"
    if kind is None:
        config.values.pop("optimizer", None)
        config.changes.append(f"optimizer: torch's AdamW ({why})")
    else:
        if kind.lower() not in ("adam", "adamw"):
            config.set("optimizer.type", "AdamW", f"{kind} itself is not checked")
        torch_adam = config.flag("optimizer.params.torch_adam")
        config.replaced += ["optimizer.params"] * bool(config.get("optimizer.params"))
        config.values["optimizer"]["params"] = {"torch_adam": True} if torch_adam else {}
        config.changes.append(f"optimizer.params: lr, betas, eps and weight_decay replaced ({why})")
        if plan.device == "cpu":
            config.set("optimizer.params.torch_adam", True, "DeepSpeed's own Adam needs a compiler")
    if plan.offload and kind is None:
        config.set("zero_force_ds_cpu_optimizer", False, "the optimizer is torch's")
    config.set("scheduler", None, "the learning rate must be known, and not start at 0")
