"""Torch's `Join`, under which a rank that has run out of input leaves steps out."""

from __future__ import annotations

from typing import Any

from gradtap.engines.base import Engine
from gradtap.internals import Ddp


def may_leave_steps_out(engine: Engine[Any]) -> bool:
    """True on all ranks from the first `Join` on. Their counts of steps may then differ for good."""
    return bool(getattr(Ddp.join_config(engine.model), "enable", False))
