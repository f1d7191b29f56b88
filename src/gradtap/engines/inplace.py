"""Noticing layers that add their weight's gradient in place, as torchtitan's do.

Such a layer adds into `.grad`, sets `.grad` to None, and hands autograd the same buffer. So what autograd offers is
the sum so far, and not this backward's part of it.
"""

from __future__ import annotations

import enum
import weakref
from typing import NamedTuple

import torch

from gradtap.internals import Core, DTensor, Tensor

_has_storage = Core.has_storage(Core.module())


class Kind(enum.Enum):
    """What autograd offers."""

    FIRST = enum.auto()
    """This backward's gradient, with nothing to add it to."""
    FURTHER = enum.auto()
    """This backward's gradient, which autograd will add to `.grad`."""
    SUM = enum.auto()
    """The last `.grad`, with one more gradient added."""
    CHANGED_SUM = enum.auto()
    """The last `.grad`, written to more than once since."""


class Offered(NamedTuple):
    kind: Kind = Kind.FURTHER
    leaf: int = 0
    """Tells apart the tensors that autograd accumulates into. A tied parameter may have several."""


class _Buffer(NamedTuple):
    storage: weakref.ref[torch.UntypedStorage]
    version: int


class Buffers:
    """Where each parameter's gradient was last seen. It keeps no memory alive, and an address alone could be reused."""

    def __init__(self) -> None:
        self._seen: dict[int, _Buffer] = {}

    def note(self, parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if (plain := plain_buffer(gradient)) is not None:
            self._seen[id(parameter)] = _Buffer(weakref.ref(plain.untyped_storage()), Tensor.version(plain))

    def classify(self, parameter: torch.Tensor, gradient: torch.Tensor | None) -> Kind:
        if parameter.grad is not None:
            return Kind.FURTHER
        if (seen := self._seen.get(id(parameter))) is None:
            return Kind.FIRST
        if (plain := plain_buffer(gradient)) is None or seen.storage() is not plain.untyped_storage():
            return Kind.FIRST
        return Kind.SUM if Tensor.version(plain) == seen.version + 1 else Kind.CHANGED_SUM

    def clear(self) -> None:
        self._seen.clear()


def plain_buffer(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """None for what has no buffer of its own, or no count of writes."""
    plain = DTensor.local(gradient) if DTensor.spec(gradient) else gradient
    if torch.compiler.is_compiling() or type(plain) is not torch.Tensor or plain.is_inference():
        return None
    return plain if _has_storage(plain) else None
