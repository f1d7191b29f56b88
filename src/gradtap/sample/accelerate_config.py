"""Reads the file that `accelerate config` writes, as `accelerate launch` would.

Only the engine and its settings are taken from it. The addresses, host files and commands in it are never used: the
check starts its own ranks.
"""

from __future__ import annotations

import difflib
from typing import Any

from gradtap.errors import BadValueError
from gradtap.sample.accelerate_sections import Section, deepspeed_config, set_fsdp, word
from gradtap.sample.config import Config
from gradtap.sample.deepspeed_keys import cannot_judge
from gradtap.sample.plan import REPLACED, Plan

_OTHER_DEVICES = ("MULTI_NPU", "MULTI_MLU", "MULTI_SDAA", "MULTI_MUSA", "MULTI_XPU", "MULTI_HPU", "MULTI_NEURON")
_REPLICATED = ("NO", "MULTI_CPU", "MULTI_GPU", *_OTHER_DEVICES)
_WITHOUT_LAUNCHER = ("MEGATRON_LM", "XLA", "TPU")

_SECTIONS = {"deepspeed_config": "DEEPSPEED", "fsdp_config": "FSDP", "megatron_lm_config": "MEGATRON_LM"}
_EXTRAS = ("fp8_config", "ipex_config", "downcast_bf16", "debug")
_LAUNCH = (
    *("machine_rank", "gpu_ids", "main_process_ip", "main_process_port", "rdzv_backend", "same_network"),
    *("main_training_function", "enable_cpu_affinity", "mpirun_config", "command_file", "commands"),
    *("tpu_name", "tpu_zone", "tpu_use_cluster", "tpu_use_sudo", "tpu_vm", "tpu_env"),
)
_KNOWN = (
    *("compute_environment", "distributed_type", "mixed_precision", "fp16", "use_cpu", "num_processes", "num_machines"),
    *("parallelism_config", "dynamo_config", "dynamo_backend", *_SECTIONS, *_EXTRAS, *_LAUNCH),
)


def is_accelerate(values: dict[str, Any]) -> bool:
    return "distributed_type" in values or "compute_environment" in values


class AccelerateConfig:
    def __init__(self, config: Config) -> None:
        self._config = config
        if word(config, "compute_environment", "LOCAL_MACHINE", "AMAZON_SAGEMAKER") == "AMAZON_SAGEMAKER":
            raise BadValueError(f"{config.source} launches on SageMaker, which check cannot. Use --engine instead.")
        for key in config.values:
            if key not in _KNOWN:
                close = difflib.get_close_matches(key, _KNOWN, 1, 0.8)
                mend = f"Did you mean {close[0]}?" if close else "Indent it under its section, or remove it."
                raise BadValueError(f"{config.source}: {key!r} is no top-level key of an Accelerate config. {mend}")
        self._type = word(config, "distributed_type", "DEEPSPEED", "FSDP", *_REPLICATED, *_WITHOUT_LAUNCHER)
        if self._type is None:
            raise BadValueError(f"{config.source} names no engine. Add distributed_type: DEEPSPEED, FSDP or MULTI_GPU.")
        if self._type in _WITHOUT_LAUNCHER:
            raise BadValueError(
                f"{config.source}: check cannot judge distributed_type {self._type}, for which it has no launcher. "
                "Save gradients in the real run and in one process, and compare them with gradtap diff."
            )
        self._parallelism = Section(config, "parallelism_config", "parallelism_config_")
        for name in ("tp_size", "cp_size", "sp_size"):
            if (config.whole(key := self._parallelism.take(name), 1) or 1) > 1:
                raise cannot_judge(config, key, "it runs data parallelism alone")
        self._fsdp = Section(config, "fsdp_config", "fsdp_")

    @property
    def engine(self) -> str:
        """`zero0` stands for DeepSpeed at any stage."""
        if self._type == "FSDP":
            return f"fsdp{self._config.whole(self._fsdp.take('version'), 1, 2) or 1}"
        return "zero0" if self._type == "DEEPSPEED" else "ddp"

    def placement(self) -> tuple[int | None, str | None]:
        """The ranks and the device, where the kind of job fixes them. `num_processes` was chosen for other hardware."""
        on_cpu = self._type == "MULTI_CPU" or (self._type == "NO" and self._config.flag("use_cpu"))
        return 1 if self._type == "NO" else None, "cpu" if on_cpu else None

    def apply(self, plan: Plan, wanted_precision: str | None) -> Config | None:
        """Fill in `plan`. Under DeepSpeed, returns the config that Accelerate would hand to it."""
        config, deepspeed = self._config, None
        precision = self._precision(plan, wanted_precision)
        if self._type == "DEEPSPEED":
            deepspeed = deepspeed_config(config, plan, precision)
        elif precision:
            plan.precision = precision
        if self._type == "FSDP":
            set_fsdp(self._fsdp, self._parallelism, plan)
        if self._type == "NO":
            plan.changes.append("distributed_type: NO runs as DDP (check has no loop without an engine)")
        self._list_unused(plan)
        return deepspeed

    def _precision(self, plan: Plan, wanted: str | None) -> str | None:
        """The 16-bit format that the file asks for, unless the flag overrides it."""
        config = self._config
        given = word(config, "mixed_precision", "no", "fp16", "bf16", "fp8")
        if given is None and config.flag("fp16"):  # as the first releases wrote it
            given = "fp16"
        if wanted and given and wanted != given.replace("no", "fp32"):
            plan.changes.append(f"mixed_precision: {given} -> {wanted} (--precision)")
            plan.left_out["mixed_precision"] = REPLACED
            return None
        if given == "fp8":
            reason = "it has no reference or tolerance for fp8"
            raise cannot_judge(config, "mixed_precision", reason, "Pass --precision bf16, or remove")
        return None if given == "no" else given

    def _list_unused(self, plan: Plan) -> None:
        config, left_out = self._config, plan.left_out
        if (processes := config.whole("num_processes", -1)) not in (None, -1, plan.ranks):
            left_out["num_processes"] = f"the file has {processes}, and {plan.ranks} ran; --ranks sets it"
        if (config.whole("num_machines", 1) or 1) > 1:
            left_out["num_machines"] = "the check starts its own ranks"
        left_out |= {key: "the check starts its own ranks" for key in _LAUNCH if config.values.get(key)}
        if self._type in _OTHER_DEVICES:
            left_out[f"distributed_type {self._type}"] = f"DDP ran on {plan.device}"
        for key, kind in _SECTIONS.items():
            if kind != self._type and config.values.get(key):
                left_out[key] = f"Accelerate ignores it unless distributed_type is {kind}"
        dynamo = Section(config, "dynamo_config", "dynamo_")
        for key in ("dynamo_backend", dynamo.take("backend")):
            if _is_set(config.get(key)):
                left_out[key] = "the check compiles nothing"
        unused = [*_EXTRAS, *(key for key in self._parallelism.rest() if config.get(key) != 1)]
        left_out |= {key: "the check does not apply it" for key in unused if _is_set(config.get(key))}
        if not plan.trainer:
            left_out["Accelerate's own code"] = "the engine was set up without it; --trainer transformers uses it"


def _is_set(value: object) -> bool:
    return bool(value) and str(value).lower() != "no"
