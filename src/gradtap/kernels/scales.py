"""Loss scales that engines keep on the device, where reading one makes the host wait for all work there."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch

from gradtap import waiting
from gradtap.kernels.blocks import moved, numbers_on


@dataclass(frozen=True, eq=False)
class UnreadScale:
    """`factor` times a copy of a scale. It stands in for a float, and `float()` reads it. It equals only itself."""

    copy: torch.Tensor
    factor: float = 1.0

    def __float__(self) -> float:
        return self._value

    @functools.cached_property
    def _value(self) -> float:
        return float(self.copy) * self.factor

    def __mul__(self, factor: float) -> UnreadScale:
        return self if factor == 1 else UnreadScale(self.copy, self.factor * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> UnreadScale:
        return self * (1 / divisor)


def scale_in(tensor: torch.Tensor) -> float:
    """The number that a tensor holds, or an `UnreadScale` in its place while waiting is forbidden."""
    return cast(float, UnreadScale(tensor.detach().clone().view(()))) if waiting.is_forbidden() else float(tensor)


def any_unread(scales: Sequence[float]) -> bool:
    return UnreadScale in set(map(type, scales))


def scales_on(device: torch.device, scales: Sequence[float]) -> torch.Tensor:
    """In fp64. The host does not wait for them."""
    if not any_unread(scales):
        return numbers_on(device, scales)
    places: dict[torch.Tensor, int] = {}  # As a rule all have one copy. Place 0 is for plain numbers.
    rows = [
        (one.factor, places.setdefault(one.copy, len(places) + 1)) if isinstance(one, UnreadScale) else (one, 0)
        for one in scales
    ]
    factors, chosen = zip(*rows, strict=True)
    copies = torch.stack([numbers_on(device, [1.0])[0], *(moved(copy, device).double() for copy in places)])
    return copies[numbers_on(device, chosen, torch.int64)] * numbers_on(device, factors)
