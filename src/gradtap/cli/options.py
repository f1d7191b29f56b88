"""The flags that `check` and `compare` share, and the plan that they make."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
from pathlib import Path

import torch

from gradtap.cli import values
from gradtap.errors import BadValueError, UnsupportedError
from gradtap.sample.accelerate_config import AccelerateConfig, is_accelerate
from gradtap.sample.config import Config
from gradtap.sample.deepspeed_keys import is_deepspeed
from gradtap.sample.fit import fit
from gradtap.sample.launch import joined_ranks
from gradtap.sample.plan import ACCUMULATION, BATCH_SIZE, CLIP, ENGINES, Plan
from gradtap.text import listed, plural
from gradtap.verify.comparison import TOLERANCES


def add_arguments(parser: argparse.ArgumentParser, default_precision: str) -> None:
    add = parser.add_argument
    add(
        "--model",
        metavar="MODULE:FACTORY",
        help="your model, not the built-in one; see docs/checking-a-config.md",
    )
    add("--ranks", type=values.positive_int, help="default: one for each GPU, or 2 on a CPU, or torchrun's")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU for each rank")
    add("--precision", choices=TOLERANCES, help=f"default: {default_precision}")
    add("--accumulation", type=values.positive_int, help=f"micro-batches a step (default: {ACCUMULATION})")
    add("--batch-size", type=values.positive_int, help=f"samples in a micro-batch (default: {BATCH_SIZE})")
    add("--clip", type=values.non_negative, help=f"the norm to clip at, 0 for none (default: {CLIP:g})")
    add("--offload", action="store_true", help="keep the optimizer's state on the host")
    add("--tolerance", type=values.positive, help="the relative error to allow (default: by precision)")
    add("--timeout", type=values.positive, default=300.0, help="seconds without progress that make a hang (300)")
    add("--logs", type=Path, metavar="DIR", help="keep the ranks' output there")
    add("--json", action="store_true", help="print the result as JSON")


def engine(text: str) -> str:
    """Takes `ZeRO-2` and `deepspeed-zero2` for `zero2`."""
    known = {name.replace("-", ""): name for name in ENGINES} | {"colossalaigemini": "gemini"}
    if (key := re.sub(r"[-_ ]", "", text.lower()).removeprefix("deepspeed")) not in known:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(ENGINES)}")
    return known[key]


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def make_plan(
    arguments: argparse.Namespace, name: str | None, *, config: Path | None = None, trainer: str | None = None
) -> Plan:
    """For the engine `name`, or else for the DeepSpeed or Accelerate config in the file `config`."""
    deepspeed, accelerate = _read(config) if config else (None, None)
    name = accelerate.engine if accelerate else name or "zero0"  # under DeepSpeed, `fit` finds the stage
    kind = ENGINES[name]
    for package in (kind.package, *("transformers", "accelerate") * bool(trainer)):
        if not is_installed(package):
            raise UnsupportedError(f"{package} is not installed. Run: pip install {package}")
    if arguments.model is not None and not re.fullmatch(r".+:[\w.]+", arguments.model):
        raise BadValueError(f"--model takes package.module:factory or file.py:factory, not {arguments.model!r}.")
    plan = Plan(name, 0, precision=kind.precisions[0], model=arguments.model, trainer=trainer, steps=arguments.steps)
    ranks, device = accelerate.placement() if accelerate and not joined_ranks() else (None, None)
    _place(plan, arguments.ranks or ranks, arguments.device or device)

    if accelerate:
        deepspeed = accelerate.apply(plan, arguments.precision)
    if kind.package == "deepspeed":
        fit(deepspeed or Config.of_stage(int(plan.engine[-1])), plan, arguments)
    else:
        plan.precision, plan.offload = arguments.precision or plan.precision, arguments.offload or plan.offload
        plan.accumulation = arguments.accumulation or ACCUMULATION
        plan.batch_size = arguments.batch_size or BATCH_SIZE
        plan.clip = CLIP if arguments.clip is None else arguments.clip
        plan.tolerance = TOLERANCES[plan.precision]
    plan.tolerance = arguments.tolerance or plan.tolerance
    _require_possible(plan, arguments.offload)
    if plan.device == "cpu" and plan.engine.startswith("fsdp") and trainer:
        plan.changes.append("Accelerate is told that the ranks have GPUs (on a CPU it would run DDP in place of FSDP)")
    if plan.device == "cpu" and plan.engine == "fsdp1":
        plan.changes.append("FSDP1 is given the CPU as its device_id")
    if plan.device == "cpu" and plan.engine.startswith("fsdp") and plan.offload:
        plan.changes.append("offloaded tensors are not pinned, and no stream is waited for (both need a GPU)")
    if (plan.device, plan.engine, plan.offload) == ("cpu", "fsdp1", True):
        plan.changes.append("zero_grad(set_to_none=False) (offloading from a CPU, FSDP1 would add to the old gradient)")
    return plan


def _read(path: Path) -> tuple[Config | None, AccelerateConfig | None]:
    """The file as DeepSpeed's config or as Accelerate's, whichever it is."""
    config = Config.read(path)
    if is_accelerate(config.values):
        return None, AccelerateConfig(config)
    if is_deepspeed(config.values):
        return config, None
    raise BadValueError(
        f"{path} is no DeepSpeed config and no Accelerate config: it has {listed(list(config.values), 3)}, and neither "
        "zero_optimization nor distributed_type. Pass the file that goes to DeepSpeed or to `accelerate launch`."
    )


def _place(plan: Plan, ranks: int | None, device: str | None) -> None:
    gpus, joined = torch.cuda.device_count() if torch.cuda.is_available() else 0, joined_ranks()
    if joined and ranks not in (None, joined):
        raise BadValueError(f"--ranks is {ranks}, but the launcher started {joined}. Leave --ranks out.")
    plan.ranks = joined or ranks or (gpus if gpus and device != "cpu" else 2)
    here = int(os.environ.get("LOCAL_WORLD_SIZE") or 1) if joined else plan.ranks
    shortage = f"this machine has {plural(gpus, 'GPU')} for {plural(here, 'rank')}"
    if device == "cuda" and gpus < here:
        raise BadValueError(f"{shortage}. Use fewer ranks, or --device cpu.")
    plan.device = device or ("cuda" if gpus >= here else "cpu")
    if device is None and 0 < gpus < here:
        plan.changes.append(f"the ranks run on the CPU ({shortage})")
    if here == plan.ranks:
        plan.left_out["several machines"] = "all ranks ran on one; put the command under torchrun"


def _require_possible(plan: Plan, offload: bool) -> None:
    kind = ENGINES[plan.engine]
    if plan.precision not in kind.precisions:
        raise UnsupportedError(f"{plan.engine} runs in {' or '.join(kind.precisions)} here, not in {plan.precision}.")
    if offload and not kind.offloads:
        raise UnsupportedError(f"{plan.engine} cannot offload. Leave --offload out, or take a sharded engine.")
    if plan.trainer and kind.package == "colossalai":
        raise UnsupportedError(f"Trainer does not run on {plan.engine}. Leave --trainer out.")
    if plan.trainer and kind.package == "torch" and offload:
        raise UnsupportedError("under --trainer, check offloads with DeepSpeed alone. Leave --offload out.")
    if plan.trainer and (kind.package, plan.precision, plan.device) == ("torch", "fp16", "cpu"):
        raise UnsupportedError("on a CPU, Trainer runs fp16 without a loss scale. Use a GPU, or --precision bf16.")
