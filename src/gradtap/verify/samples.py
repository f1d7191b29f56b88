"""Telling whether two runs saw the same samples, however they split, ordered and padded them.

A digest counts the values of a model's first input by their hash, so the digests of batches add up.
"""

from __future__ import annotations

from typing import Any

import torch

from gradtap.internals import leaves_of
from gradtap.kernels.positions import random_words

_BINS = 512

# Padding changes the count of one value. The rest may differ by this share of what unrelated samples would give.
_SLACK = 0.1


def nothing() -> torch.Tensor:
    return torch.zeros(2, _BINS, dtype=torch.float64, device="cpu")


@torch.no_grad()
def digest(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Engines cast inputs to 16 bits, so one row has floats as bf16 rounds them, and one as fp16 then bf16 do."""
    leaves = leaves_of([kwargs.get("input_ids"), args, [kwargs[name] for name in sorted(kwargs, key=_is_minor)]])
    values = next((leaf for leaf in leaves if type(leaf) is torch.Tensor and leaf.dim() and not leaf.is_meta), None)
    if values is None or values.layout is not torch.strided or values.is_complex():
        return None
    forms = [values, values]
    if values.is_floating_point():
        forms = [form.bfloat16().contiguous().view(torch.int16) for form in (values, values.half())]
    bins = [random_words(form.reshape(-1).to(torch.int64, copy=True), 0).remainder_(_BINS) for form in forms]
    return torch.stack([torch.bincount(some, minlength=_BINS) for some in bins]).double().cpu()


def are_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    differences, order = (first - second).abs().sort(dim=1)
    by_chance = (first + second).gather(1, order).sqrt()
    return bool((differences[:, :-1].sum(1) <= _SLACK * by_chance[:, :-1].sum(1)).any())


def are_other(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """False if either is not known."""
    return first is not None and second is not None and not are_same(first, second)


def _is_minor(name: str) -> tuple[bool, str]:
    return "mask" in name or "position" in name, name
