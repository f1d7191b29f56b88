"""Telling whether two runs saw the same samples, however they split, ordered and padded them.

A digest counts the values of a model's inputs by their hash, so the digests of batches add up.
"""

from __future__ import annotations

from typing import Any

import torch

from gradtap.internals import leaves_of
from gradtap.kernels.positions import random_words

_INPUTS, _BINS = 4, 512

# Padding changes the count of one value. The rest may differ by this share of what unrelated samples would give.
_SLACK = 0.1


def nothing() -> torch.Tensor:
    return torch.zeros(_INPUTS, 2, _BINS, dtype=torch.float64, device="cpu")


@torch.no_grad()
def digest(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Of the first input, and of the next few that have a row for each of its samples and are no masks or positions."""
    named = [kwargs[name] for name in sorted(kwargs) if name != "input_ids" and not _is_minor(name)]
    major = _tensors_in([kwargs.get("input_ids"), args, named])
    first = next(iter(major or _tensors_in([kwargs[name] for name in sorted(kwargs)])), None)
    if first is None or not _is_countable(first):
        return None
    further = [one for one in major[1:] if _is_countable(one) and len(one) == len(first) and not one.requires_grad]
    counts = nothing()
    for row, values in zip(counts, [first, *further], strict=False):
        row += _counts(values)
    return counts


def are_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """By the first input."""
    return _are_close(first[0], second[0])


def are_other(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """False if either is not known."""
    return first is not None and second is not None and not are_same(first, second)


def have_other_inputs(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    """Beside the same samples, such as noise or a time step. An input that only one of the runs passes is left out."""
    pairs = () if first is None or second is None else zip(first[1:], second[1:], strict=True)
    return any(own.any() and theirs.any() and not _are_close(own, theirs) for own, theirs in pairs)


def _are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    differences, order = (first - second).abs().sort(dim=1)
    by_chance = (first + second).gather(1, order).sqrt()
    return bool((differences[:, :-1].sum(1) <= _SLACK * by_chance[:, :-1].sum(1)).any())


def _counts(values: torch.Tensor) -> torch.Tensor:
    """Engines cast inputs to 16 bits, so one row has floats as bf16 rounds them, and one as fp16 then bf16 do."""
    forms = [values, values]
    if values.is_floating_point():
        forms = [form.bfloat16().contiguous().view(torch.int16) for form in (values, values.half())]
    bins = [random_words(form.reshape(-1).to(torch.int64, copy=True), 0).remainder_(_BINS) for form in forms]
    return torch.stack([torch.bincount(some, minlength=_BINS) for some in bins]).cpu()


def _tensors_in(values: list[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(values) if type(leaf) is torch.Tensor and leaf.dim() and not leaf.is_meta]


def _is_countable(values: torch.Tensor) -> bool:
    return values.layout is torch.strided and not (values.is_complex() or values.is_nested)


def _is_minor(name: str) -> bool:
    return "mask" in name or "position" in name
