"""What is known of one recorded step, whether it was just measured or read from a log."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradtap.findings.finding import Finding
from gradtap.ops.contributions import NoiseScale


class Largest(NamedTuple):
    """The first contribution that is not finite, or else the largest."""

    rank: int
    micro_batch: int
    norm: float
    usual: float
    """The median norm of the other finite contributions, or NaN if there are none."""


class Activation(NamedTuple):
    """A module's output in one step, over all ranks and micro-batches."""

    rms: float
    max: float
    """The largest magnitude."""
    grad_rms: float
    """Of the output's gradient, without the loss scale. NaN also where backward did not reach it."""


class Origin(NamedTuple):
    """Where a NaN or a spike began. What is not known is None, or empty."""

    module: str = ""
    direction: str = ""
    """The log's `pass`: "forward" or "backward"."""
    rank: int | None = None
    micro_batch: int | None = None
    sample: int | None = None
    weight: str = ""
    """The first parameter that was not finite before the step."""
    state: str = ""
    """The key of the optimizer's state that was not finite for that parameter, if there is one."""
    inputs: str = ""
    """The file that holds the micro-batch, from the log's directory."""

    @property
    def places(self) -> list[str]:
        """`rank 5`, `micro-batch 2` and `sample 0`, as far as they are known."""
        numbers = {"rank": self.rank, "micro-batch": self.micro_batch, "sample": self.sample}
        return [f"{noun} {number}" for noun, number in numbers.items() if number is not None]


@dataclass(slots=True)
class Record:
    step: int
    norm: float
    names: tuple[str, ...]
    """The rows: parameters, or groups of them if `grouped`."""
    norms: Sequence[float]
    """The norm of each row."""
    grouped: bool = False
    loss_scale: float = 1.0
    nonfinite: tuple[str, ...] = ()
    """The parameters with a NaN or an infinity, in backward order. This and the next two never hold groups."""
    zero: tuple[str, ...] = ()
    """The parameters whose gradient is all zeros."""
    absent: tuple[str, ...] = ()
    """The parameters that the engine has no gradient for."""
    clip: float = 1.0
    """The factor by which the script then scaled the gradient. NaN if the figures include a change of another kind."""
    gap: int = 0
    """How many steps before this one were to be recorded, and could not be measured."""
    gap_after: int = 0
    """The same, from this step to the end of its job."""
    error: str = ""
    """The class of the exception that has ended the job after this step."""
    discarded: Mapping[int, int] = field(default_factory=dict)
    """By the step that was due, how many gradients were not finite, and had no step."""
    skipped: str = ""
    """Why the step was skipped, if `guard` or `skip_step` did that."""
    noise: NoiseScale | None = None
    largest: Largest | None = None
    findings: tuple[Finding, ...] = ()
    experts: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """For each parameter that holds several experts, the norm of each. One that is all zeros is `NAME[3]` in `zero`."""
    updates: Sequence[float] = ()
    """For each row, the norm of the step's update over that of the weights. NaN where it is not known."""
    surprises: Sequence[float] = ()
    """For each row, the gradient's norm over the norm that Adam's second moment expected. NaN likewise."""
    loss: float | None = None
    lr: Sequence[float] = ()
    """By parameter group."""
    figures: Mapping[str, float] = field(default_factory=dict)
    """What the script has passed to the handle's `log`."""
    activations: Mapping[str, Activation] = field(default_factory=dict)
    origin: Origin | None = None
    rescaled: float = 1.0
    """What the script multiplies the gradient by ahead of any clipping, if it has done so at every step."""
    resumed_at: int = 0
    """The optimizer's count of applied steps, if the job has numbered its steps on from that."""
    ahead: int = 0
    """How far the step was ahead of the optimizer's count at attaching, as it is after a change of optimizer."""
    uncounted: int = field(default=0, compare=False)
    """In a log that was read: how many of the steps up to this one the optimizer's count leaves out."""
    attempt: int = 0
    """In a log that was read: how often the run had gone back when it took this step."""

    @property
    def is_applied(self) -> bool:
        """A loss scale's overflow skips the step too."""
        return not self.skipped and (math.isfinite(self.norm) or self.loss_scale == 1)
