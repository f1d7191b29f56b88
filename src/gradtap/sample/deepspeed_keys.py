"""What check knows of DeepSpeed's settings: which mark a file as DeepSpeed's, and which it cannot judge.

A finding blames the engine. So a setting under which a sound engine does not follow one process, or which works only
with something that the check replaces, is refused before any rank starts. A setting that has no effect on the test job
may stay, and is listed as left out.
"""

from __future__ import annotations

import difflib
import json
import math
from collections.abc import Callable
from typing import Any

from gradtap.engines.deepspeed import settings
from gradtap.errors import UnsupportedError
from gradtap.sample.config import Config
from gradtap.sample.plan import Plan

ZERO = "zero_optimization"

# No other tool's config has these at its top level.
_OWN = (ZERO, "train_micro_batch_size_per_gpu", "torch_autocast", "communication_data_type", "steps_per_print")
_PRECISIONS = ("fp16", "bf16", "bfloat16")
_COMMON = (
    *_OWN,
    *_PRECISIONS,
    *("train_batch_size", "gradient_accumulation_steps", "gradient_clipping", "optimizer", "scheduler", "data_types"),
)
_CONVERTING = {section.key for section in settings.SECTIONS if section.attribute} - {*_PRECISIONS}
OUTPUTS = tuple(settings.OUTPUTS.split())
_UNKNOWN = "not a setting that check knows, and passed on as it is"
_WITHOUT_EFFECT = {
    "the model must be built for it": settings.MODEL.split(),
    "the check brings its own batches": settings.BATCHES.split(),
    "the check saves, swaps and generates nothing": settings.STORAGE.split(),
    "the check compiles nothing": ["compile"],
}


def _present(config: Config, key: str) -> bool:
    return config.get(key) is not None


def _on(config: Config, key: str) -> bool:
    return bool(config.flag(key))


def _above_one(config: Config, key: str) -> bool:
    return (config.whole(key, 0) or 1) > 1


def _positive(config: Config, key: str) -> bool:
    return (config.whole(key, -1) or 0) > 0


def _sums(config: Config, key: str) -> bool:
    return str(config.get(key)).lower() == "sum"


_DATA_PARALLEL = "it runs data parallelism alone"
_OTHER_MODEL = "it changes what the model computes, so one process is no reference"
_BEYOND_JUDGEMENT: dict[str, tuple[Callable[[Config, str], bool], str]] = {
    "tensor_parallel.autotp_size": (_above_one, _DATA_PARALLEL),
    "sequence_parallel_size": (_above_one, _DATA_PARALLEL),
    f"{ZERO}.zenflow": (_present, "ZenFlow delays the update of most weights by design"),
    f"{ZERO}.reflow": (_present, "Reflow's optimizer steps during backward"),
    f"{ZERO}.offload_optimizer.super_offload": (_on, "SuperOffload's optimizer steps during backward"),
    f"{ZERO}.mics_shard_size": (_positive, "gradtap cannot read the gradient under MiCS"),
    "compile.deepcompile": (_on, "gradtap cannot read the gradient under DeepCompile"),
    "amp.enabled": (_on, "gradtap cannot read the gradient under Apex amp"),
    "gradient_allreduce_op": (
        _sums,
        "the reference averages over the ranks, and a sum needs a loss that allows for it",
    ),
    "quantization.subchannel.enabled": (_on, _OTHER_MODEL),
    "quantize_training.enabled": (_on, _OTHER_MODEL),
    "progressive_layer_drop.enabled": (_on, _OTHER_MODEL),
    "compression_training": (_present, _OTHER_MODEL),
}


def is_deepspeed(values: dict[str, Any]) -> bool:
    """Training recipes share keys such as `gradient_accumulation_steps`, so one of those is not proof enough."""
    sections = [section for key in _PRECISIONS if isinstance(section := values.get(key), dict)]
    optimizer = values.get("optimizer")
    if any(key in values for key in _OWN) or any("enabled" in section for section in sections):
        return True
    if isinstance(optimizer, dict) and {"type", "params"} <= optimizer.keys():
        return True
    return any(key in values for key in _COMMON) and all(map(_meant, _unknown(values)))


def list_unused(config: Config, plan: Plan) -> None:
    """Record the settings that stay in the config, and that the test job does not exercise."""
    for reason, keys in _WITHOUT_EFFECT.items():
        plan.left_out |= {key: reason for key in keys if config.values.get(key)}
    for key in _unknown(config.values):
        plan.left_out[key] = _UNKNOWN
        if meant := _meant(key):
            plan.notes.append(f"DeepSpeed ignores the key {key!r}. Did you mean {meant!r}?")
    # In the sections that it parses, DeepSpeed itself refuses an unknown key.
    for section in (one for one in settings.SECTIONS if not one.attribute):
        written = config.values.get(section.key)
        for key in section.settings.unclassified(written) if isinstance(written, dict) else ():
            plan.left_out |= {} if settings.is_comment(key) else {f"{section.key}.{key}": _UNKNOWN}


def list_misread(config: Config) -> None:
    """DeepSpeed reads a quoted value, or one of Python's words, as text. Only some of its sections convert that."""
    meant = dict(config.leaves())
    for key, text in config.as_written.leaves() if config.as_written else ():
        if not isinstance(text, str) or isinstance(value := meant.get(key, text), str) or value == math.inf:
            continue
        if (section := key.partition(".")[0]) not in _CONVERTING:
            config.replaced.append(key)
            taken = "true" if value is False else "text"
            who = "an older DeepSpeed" if section in _PRECISIONS else "DeepSpeed"
            config.changes.append(f"{key}: {text!r} -> {json.dumps(value)} (from a file, {who} reads that as {taken})")
        elif not isinstance(value, bool) and "e" in text.lower():
            config.replaced.append(key)
            config.changes.append(f"{key}: {text!r} -> {json.dumps(value)} (DeepSpeed takes that for no whole number)")


def require_judgeable(config: Config) -> None:
    if isinstance(config.get(ZERO), bool):  # the old form, which has no settings inside
        config = Config({key: value for key, value in config.values.items() if key != ZERO}, config.source)
    for key, (is_used, reason) in _BEYOND_JUDGEMENT.items():
        if is_used(config, key):
            raise cannot_judge(config, key, reason)


def require_runnable(config: Config, plan: Plan) -> None:
    """For a config that has been fitted to the plan, and so has the optimizer and the settings that will run."""
    if config.flag(key := f"{ZERO}.zero_quantized_gradients") and plan.engine == "zero3":
        raise cannot_judge(config, key, "it rounds the gradient to 4 bits by design")
    needing = next(iter(_needing_cpu_adam(config, plan)), None)
    if needing and (config.get("optimizer") is None or config.flag("optimizer.params.torch_adam")):
        reason = "it works only with DeepSpeed's own CPU Adam, and torch's would run here"
        mend = "Run on GPUs, with an Adam optimizer in the config and without torch_adam, or remove"
        raise cannot_judge(config, needing, reason, mend)


def cannot_judge(config: Config, key: str, reason: str, mend: str = "Remove") -> UnsupportedError:
    return UnsupportedError(f"{config.source}: check cannot judge {key}: {reason}. {mend} {key} to check the rest.")


def _needing_cpu_adam(config: Config, plan: Plan) -> list[str]:
    keys = []
    offloads = config.get(f"{ZERO}.offload_optimizer.device") == "cpu" or config.flag(f"{ZERO}.cpu_offload")
    if plan.precision == "fp16" and config.flag(key := "fp16.fp16_master_weights_and_grads"):
        keys.append(key)
    for section in ("bf16", "bfloat16") if plan.precision == "bf16" else ():
        on_device = config.flag(f"{section}.bf16_optimizer_states") and not offloads
        if config.flag(key := f"{section}.bf16_master_weights_and_grads") and not on_device:
            keys.append(key)
    if offloads and plan.engine == "zero3" and config.number(key := f"{ZERO}.offload_optimizer.ratio") not in (None, 1):
        keys.append(key)
    return keys


def _unknown(values: dict[str, Any]) -> list[str]:
    strange = {*settings.TOP.unclassified(values), *settings.RETIRED.split()}
    return [key for key in values if key in strange and not settings.is_comment(key)]


def _meant(key: str) -> str | None:
    return next(iter(difflib.get_close_matches(key, _COMMON, 1, 0.87)), None)
