"""How much of an update is lost when the engine stores the new weights.

An update is seen as a difference of stored weights, so it carries their rounding. Some engines keep their master
weights in 16 bits. There, a weight of 1 does not move at all unless its update exceeds 1/512.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from gradtap.verify.reference import Tensors

_COARSEST_FIRST = (torch.bfloat16, torch.float16)


def slacks(before: Tensors, after: Tensors, precision: str) -> dict[str, float]:
    """By name, the largest distance that rounding can put between the stored update and the exact one.

    The weights arrive in fp32, so the stored format is read from their values. A tensor that moved and still fits in
    16 bits is stored so. One that did not move proves nothing, since initial ones and zeros fit in any format: it is
    taken to be stored as all those are that moved.
    """
    pairs = {name: (old, new) for name, old in before.items() if old is not None and (new := after[name]) is not None}
    moved = {name: new for name, (old, new) in pairs.items() if precision != "fp32" and not new.equal(old)}
    formats = {name: _format(new) for name, new in moved.items()}
    common = _finest(formats.values())
    return {
        name: torch.finfo(formats.get(name, common)).eps / 2 * float(torch.linalg.vector_norm(old, dtype=torch.float64))
        for name, (old, _) in pairs.items()
    }


def _format(weights: torch.Tensor) -> torch.dtype:
    return next((kind for kind in _COARSEST_FIRST if weights.to(kind).to(weights.dtype).equal(weights)), torch.float32)


def _finest(formats: Iterable[torch.dtype]) -> torch.dtype:
    return min(formats, key=lambda kind: torch.finfo(kind).eps, default=torch.float32)
