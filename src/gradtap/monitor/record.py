"""What is known of one recorded step, whether it was just measured or read from a log."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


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
