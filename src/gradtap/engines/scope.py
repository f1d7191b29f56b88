"""What PyTorch's adapter cannot learn from the model and the optimizer."""

from __future__ import annotations

from typing import NamedTuple

import torch.distributed as dist


class Scope(NamedTuple):
    group: dist.ProcessGroup | None = None
    """The ranks that train the model together. Parameters that no wrapper manages are replicated over them."""
    takes_turns: frozenset[int] = frozenset()
    """The ids of the parameters that are left to other optimizers, which step on other backwards."""
