"""Small values between a job's ranks, as JSON. torch's object collectives need NumPy, which gradtap does not."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from gradtap.comm.ranks import Ranks
from gradtap.kernels.blocks import HOST


def from_each_rank(value: object) -> list[Any]:
    """All ranks must call it. Tuples come back as lists."""
    return Ranks(dist.group.WORLD, HOST).from_each(value)
