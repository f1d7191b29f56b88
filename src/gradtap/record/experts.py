"""Telling a tensor that holds several experts, one in each slice of its first dimension, from other tensors."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import nn

from gradtap.internals import Convolution
from gradtap.layout.catalog import Entry

_MOST = 4096
_NAMED = re.compile("expert|moe", re.IGNORECASE)


def fused_experts(entries: Sequence[Entry], *, by_name: bool) -> list[Entry]:
    """A stack of matrices, unless it is a convolution's kernel.

    Where ranks hold different layers, they have only the name to go by, and must still all choose alike.
    """

    def is_kernel(entry: Entry) -> bool:
        if by_name:
            return entry.name.endswith("weight")
        return any(isinstance(site.module, Convolution.base(nn.modules.conv)) for site in entry.held.sites)

    stacks = (entry for entry in entries if len(entry.shape) == 3 and 1 < entry.shape[0] <= _MOST)
    return [
        entry
        for entry in stacks
        if (_NAMED.search(entry.name) and (by_name or not is_kernel(entry)))
        or (min(entry.shape) > 1 and not is_kernel(entry))
    ]
