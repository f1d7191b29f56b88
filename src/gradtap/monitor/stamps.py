"""What a script has done to `.grad`, as far as the tensors' identities and counts of writes show. No value is read."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradtap.engines.pytorch.leftovers import write_count
from gradtap.internals import Tensor

_ABSENT = id(None)


class Stamps(NamedTuple):
    """Of each gradient. They keep no memory alive."""

    identities: Sequence[int] = ()
    writes: Sequence[int] = ()

    @classmethod
    def of(cls, gradients: Sequence[Any]) -> Stamps:
        identities = list(map(id, gradients))
        with contextlib.suppress(AttributeError, RuntimeError):  # One is None, or from inference mode.
            return cls(identities, list(map(Tensor.version, gradients)))
        return cls(identities, [0 if gradient is None else write_count(gradient) for gradient in gradients])


class Handling(NamedTuple):
    """What a sample may miss."""

    added: bool = False
    """A parameter has a gradient that backward did not bring."""
    replaced: bool = False
    uneven: bool = False
    """Some gradients were written more often than others."""


def handling(before: Stamps, after: Stamps, gradients: Sequence[Any]) -> Handling:
    """`after` has just been taken of `gradients`."""
    if before == after or len(before.writes) != len(gradients):
        return Handling()
    writes = list(map(operator.sub, after.writes, before.writes))
    if before.identities == after.identities and len(set(writes)) == 1:  # That is how clipping leaves them.
        return Handling()
    rows = [row for row in zip(before.identities, gradients, writes, strict=True) if row[1] is not None]
    replaced = any(old not in (_ABSENT, id(gradient)) for old, gradient, _ in rows)
    # A view of a wrapper's buffer shares its count with the others.
    counts = {count for old, gradient, count in rows if old != _ABSENT and not Tensor.is_view(gradient)()}
    return Handling(any(old == _ABSENT for old, _, _ in rows), replaced, not replaced and len(counts) > 1)
