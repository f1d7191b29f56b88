"""What a test job is to run. It travels to the ranks as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradtap.text import plural
from gradtap.verify.comparison import TOLERANCES


class Kind(NamedTuple):
    package: str
    driver: str
    """A module of `drivers`, and the class in it."""
    precisions: tuple[str, ...] = ("fp32", "bf16", "fp16")
    """The first is the default."""
    offloads: bool = True


ENGINES = {
    "ddp": Kind("torch", "pytorch:Ddp", offloads=False),
    "fsdp1": Kind("torch", "pytorch:Fsdp1"),
    "fsdp2": Kind("torch", "pytorch:Fsdp2"),
    **{f"zero{stage}": Kind("deepspeed", "deepspeed:DeepSpeed", offloads=stage > 0) for stage in range(4)},
    "colossalai-ddp": Kind("colossalai", "colossalai:Ddp", ("fp32",), offloads=False),
    "colossalai-zero1": Kind("colossalai", "colossalai:LowLevelZero"),
    "colossalai-zero2": Kind("colossalai", "colossalai:LowLevelZero"),
    "gemini": Kind("colossalai", "colossalai:Gemini", ("fp16", "bf16")),
}

ACCUMULATION = 3  # a first, a middle and a last micro-batch, and not to be mistaken for 2, 4 or 8 ranks
BATCH_SIZE = 2
CLIP = 1.0

REPLACED = "changed to run here"  # why a setting is left out, if `changes` has the details


@dataclass
class Plan:
    engine: str
    ranks: int
    device: str = "cpu"
    precision: str = "fp32"
    accumulation: int = ACCUMULATION
    batch_size: int = BATCH_SIZE
    clip: float | None = CLIP
    """0 for no clipping; None where DeepSpeed's own default stands, which differs between its releases."""
    fixed_scale: float = 0.0
    """The loss scale, if it is static."""
    offload: bool = False
    model: str | None = None
    trainer: str | None = None
    steps: int = 3
    tolerance: float = TOLERANCES["fp32"]
    measure: int = 0
    """How many steps to time, before the check."""
    config: dict[str, Any] | None = None
    """DeepSpeed's, as it will run, but for the settings of the optimizer."""
    fsdp: dict[str, Any] = field(default_factory=dict)
    """Where FSDP differs from full sharding of each layer: `sharding_strategy`, `backward_prefetch` and
    `forward_prefetch` for FSDP1, `reshard_after_forward` and `replicas` for FSDP2, and `wrap_layers` for both."""
    changes: list[str] = field(default_factory=list)
    """All that differs from what the user asked for."""
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """The settings and set-ups that the job will not exercise, each with the reason."""

    def describe(self) -> str:
        parts = [
            f"{plural(self.ranks, 'rank')} on {self.device}",
            self.precision,
            f"{plural(self.accumulation, 'micro-batch')} of {self.batch_size}",
            *["offload"] * self.offload,
            self.model or "the built-in model",
            *[f"through {self.trainer}"] * bool(self.trainer),
        ]
        return ", ".join(parts)
