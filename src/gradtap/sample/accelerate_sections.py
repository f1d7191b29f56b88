"""The engines' sections of an Accelerate config: what DeepSpeed or FSDP would be given under `accelerate launch`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from gradtap.errors import BadValueError
from gradtap.sample.config import Config
from gradtap.sample.deepspeed_keys import ZERO
from gradtap.sample.plan import Plan

_NOT_APPLIED = "the check does not apply it"
# In the order of the numbers by which older files name them.
_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
_INSIDE_A_MACHINE = {"HYBRID_SHARD": "FULL_SHARD", "HYBRID_SHARD_ZERO2": "SHARD_GRAD_OP"}

_STAGE, _ACCUMULATION = f"{ZERO}.stage", "gradient_accumulation_steps"
# What Accelerate takes where neither its own file nor DeepSpeed's has a value. It leaves "auto" to the script.
_DEFAULTS = {
    _STAGE: 2,
    _ACCUMULATION: "auto",
    "gradient_clipping": "auto",
    f"{ZERO}.offload_optimizer.device": "none",
    f"{ZERO}.offload_param.device": "none",
}


class Section:
    """Remembers which of a section's keys were read, so that all others can be listed as left out."""

    def __init__(self, config: Config, name: str, prefix: str = "") -> None:
        self.config, self._name, self._prefix = config, name, prefix
        self._values = config.get(name) or {}
        if not isinstance(self._values, dict):
            raise config.wrong(name, "a section, with its keys indented below it")
        self._taken: set[str] = set()

    def take(self, name: str) -> str:
        """The dotted key of a setting, which the file may write with or without the section's prefix."""
        key = name if name in self._values and self._prefix + name not in self._values else self._prefix + name
        self._taken.add(key)
        return f"{self._name}.{key}"

    def rest(self) -> list[str]:
        """The dotted keys that were not taken, but for those that turn something off."""
        on = [key for key, value in self._values.items() if value and str(value).lower() != "none"]
        return [f"{self._name}.{key}" for key in on if key not in self._taken]


def word(config: Config, key: str, *choices: str) -> str | None:
    """One of `choices`, whatever its case. YAML reads a bare `no` as false, which is turned back."""
    if (value := config.get(key)) is None:
        return None
    text = "no" if value is False else str(value).strip().lower()
    if found := next((choice for choice in choices if choice.lower() == text), None):
        return found
    raise config.wrong(key, f"one of {', '.join(choices)}")


def set_fsdp(section: Section, parallelism: Section, plan: Plan) -> None:
    config = section.config
    plan.offload = bool(config.flag(key := section.take("offload_params")))
    if plan.offload and plan.trainer:
        plan.offload, plan.left_out[key] = False, "under --trainer, check offloads with DeepSpeed alone"
    key = section.take("auto_wrap_policy")
    policy = word(config, key, "TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP")
    plan.fsdp["wrap_layers"] = policy not in (None, "NO_WRAP")
    if policy == "SIZE_BASED_WRAP":
        plan.left_out[key] = "each layer was wrapped, whatever its size"
    if plan.engine == "fsdp1":
        _set_fsdp1(section, plan)
    else:
        plan.fsdp["reshard_after_forward"] = config.flag(section.take("reshard_after_forward")) is not False
        _set_replicas(parallelism, plan)
    plan.left_out |= dict.fromkeys(section.rest(), _NOT_APPLIED)


def _set_fsdp1(section: Section, plan: Plan) -> None:
    config = section.config
    # Accelerate's launcher always passes a sharding strategy, which wins over FSDP1's `reshard_after_forward`.
    if isinstance(config.get(key := section.take("sharding_strategy")), int):
        strategy = _STRATEGIES[(config.whole(key, 1, len(_STRATEGIES)) or 1) - 1]
    else:
        strategy = word(config, key, *_STRATEGIES) or "FULL_SHARD"
    if strategy in _INSIDE_A_MACHINE:
        strategy = _INSIDE_A_MACHINE[strategy]
        plan.left_out[key] = f"{strategy} ran over all ranks, without replicas across machines"
    if config.get(key := section.take("reshard_after_forward")) not in (None, strategy):
        plan.left_out[key] = f"under FSDP1, Accelerate goes by fsdp_sharding_strategy, and {strategy} ran"
    prefetch = word(config, section.take("backward_prefetch"), "BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH")
    plan.fsdp["sharding_strategy"], plan.fsdp["backward_prefetch"] = strategy, prefetch or "NO_PREFETCH"
    plan.fsdp["forward_prefetch"] = bool(config.flag(section.take("forward_prefetch")))
    if config.flag(key := section.take("use_orig_params")) is False:
        plan.left_out[key] = "FSDP1 ran with use_orig_params, which frozen and trained weights need to share a unit"


def _set_replicas(parallelism: Section, plan: Plan) -> None:
    config = parallelism.config
    replicas = config.whole(key := parallelism.take("dp_replicate_size"), 1) or 1
    if replicas > 1 and plan.trainer:
        plan.left_out[key] = "under --trainer, the weights are sharded over all ranks"
    elif replicas > 1 and (plan.ranks % replicas or plan.ranks == replicas):
        plan.left_out[key] = f"the weights were sharded over all ranks; --ranks {2 * replicas} runs {replicas} replicas"
    elif replicas > 1:
        plan.fsdp["replicas"] = replicas
    if config.whole(key := parallelism.take("dp_shard_size"), 1) not in (None, shards := _shards(plan)):
        plan.left_out[key] = f"the number of shards was {shards}; --ranks sets it"


def _shards(plan: Plan) -> int:
    return plan.ranks // int(plan.fsdp.get("replicas", 1))


def deepspeed_config(config: Config, plan: Plan, precision: str | None) -> Config:
    """`precision` is the 16-bit format that `mixed_precision` asks for."""
    section = Section(config, "deepspeed_config")
    inline = _inline_settings(section)
    if (path := _named_file(section, plan)) is None:
        totals = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto")
        deepspeed = Config(totals, config.source)
        for key in _DEFAULTS:
            deepspeed.put(key, "auto")
    else:
        deepspeed = _read_named_file(path, config, [name for name, _ in inline.values()], plan)
    for key, default in _DEFAULTS.items():
        name, value = inline.get(key, (None, default))
        if (own := deepspeed.get(key)) == "auto":
            deepspeed.put(key, value)
        elif name and own is None:
            plan.left_out[name] = f'Accelerate fills in only what is "auto" in {path}'
        elif name and own != value:
            raise _conflict(config, name, deepspeed, key)
    if deepspeed.get(_ACCUMULATION) is None:
        deepspeed.put(_ACCUMULATION, 1)
    if precision:
        _set_precision(config, deepspeed, precision)
    # Under ZeRO-3 the flag is on unless the file turns it off.
    if config.flag(key := section.take("zero3_init_flag")) is not False and deepspeed.get(_STAGE) == 3:
        plan.left_out[key] = "the model was built whole, and not under zero.Init"
    plan.left_out |= dict.fromkeys(section.rest(), _NOT_APPLIED)
    return deepspeed


def _inline_settings(section: Section) -> dict[str, tuple[str, Any]]:
    """By DeepSpeed's key: Accelerate's key, and the value."""
    config, found = section.config, dict[str, tuple[str, Any]]()
    found[_STAGE] = (key := section.take("zero_stage")), config.whole(key, 0, 3)
    found[_ACCUMULATION] = (key := section.take(_ACCUMULATION)), config.whole(key, 1)
    found["gradient_clipping"] = (key := section.take("gradient_clipping")), config.number(key)
    for part in ("offload_optimizer", "offload_param"):
        key = section.take(f"{part}_device")
        found[f"{ZERO}.{part}.device"] = key, word(config, key, "none", "cpu", "nvme")
    return {key: (name, value) for key, (name, value) in found.items() if value is not None}


def _named_file(section: Section, plan: Plan) -> Path | None:
    config = section.config
    if (name := config.get(key := section.take("deepspeed_config_file"))) in (None, "none"):
        return None
    if not isinstance(name, str) or not name.isprintable():
        raise config.wrong(key, "the path of a DeepSpeed config")
    if Path(name).is_file():
        return Path(name)
    if (beside := Path(config.source or "").parent / name).is_file():
        plan.changes.append(f"{key}: read from {beside} (Accelerate looks in the working directory, which has none)")
        return beside
    raise BadValueError(
        f"{config.source}: {key} names {name}, which is neither in the working directory nor beside this file. "
        "Run check from the directory that you launch from, or correct the path."
    )


def _read_named_file(path: Path, config: Config, inline: list[str], plan: Plan) -> Config:
    deepspeed = Config.read(path)
    if not isinstance(deepspeed.get(ZERO), dict):
        raise BadValueError(
            f"{path}, which {config.source} names, has no {ZERO} section. Accelerate needs one: add it."
        )
    if refused := inline + ["mixed_precision"] * (config.get("mixed_precision") is not None):
        plan.notes.append(
            f"`accelerate launch` refuses {', '.join(refused)} beside deepspeed_config_file. Set that in {path} alone."
        )
    return deepspeed


def _set_precision(config: Config, deepspeed: Config, precision: str) -> None:
    for each in ("fp16", "bf16"):
        if deepspeed.flag(key := f"{each}.enabled") not in (None, each == precision):
            raise _conflict(config, "mixed_precision", deepspeed, key)
        if deepspeed.get(each) is None and each == precision == "fp16":
            deepspeed.put("fp16.auto_cast", True)
        if deepspeed.get(key) == "auto" or each == precision:
            deepspeed.put(key, each == precision)


def _conflict(config: Config, name: str, deepspeed: Config, key: str) -> BadValueError:
    return BadValueError(f"{config.source}: {name} disagrees with {key} in {deepspeed.source}. Keep one of them.")
