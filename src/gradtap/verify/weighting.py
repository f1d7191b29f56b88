"""Saying in words how many times each rank's and micro-batch's gradient counts."""

from __future__ import annotations

import itertools

import torch

from gradtap.text import listed
from gradtap.verify.comparison import name_factor, times


def in_words(weights: torch.Tensor, closeness: float) -> str | None:
    """`weights[micro, rank]` says how many times that micro-batch counts. All ones would be right."""
    micros, ranks = weights.shape
    margin = closeness * float(weights.abs().max())
    if (weights - weights.mean()).abs().max() <= margin:
        return None
    if (weights - weights.mean(1, keepdim=True)).abs().max() <= margin:
        return _counting(weights.mean(1).tolist(), ("micro-batch", "micro-batches"), 1, closeness)
    if (weights - weights.mean(0, keepdim=True)).abs().max() <= margin:
        return _counting(weights.mean(0).tolist(), ("rank", "ranks"), 0, closeness)
    cells = [
        f"micro-batch {micro + 1} of rank {rank} counts {_rounded(float(weights[micro, rank]), margin):.3g} times"
        for micro, rank in itertools.product(range(micros), range(ranks))
        if abs(weights[micro, rank] - 1) > margin
    ]
    return listed(cells)


def _counting(weights: list[float], nouns: tuple[str, str], first: int, closeness: float) -> str:
    margin = closeness * max(map(abs, weights))
    counting = {index: weight for index, weight in enumerate(weights, first) if abs(weight) > margin}
    lost = [index for index in range(first, first + len(weights)) if index not in counting]
    factor = sum(counting.values()) / len(counting)
    if any(abs(weight - factor) > margin for weight in counting.values()):
        each = listed([f"{_rounded(weight, margin):.3g}" for weight in weights], 16)
        return f"the {nouns[1]} count {each} times, and not once each"

    def some(indices: list[int], verbs: tuple[str, str]) -> str:
        many = len(indices) > 1
        numbers = f"{indices[0]} to {indices[-1]}" if indices[2:] and indices[-1] - indices[0] < len(indices) else ""
        return f"{nouns[many]} {numbers or listed(list(map(str, indices)))} of {len(weights)} {verbs[many]}"

    few = len(counting) <= len(lost)
    text = f"only {some(list(counting), ('counts', 'count'))}" if few else some(lost, ("is lost", "are lost"))
    if abs(factor - 1) > closeness:
        text += f", {'at' if few else 'and the others count at'} {times(name_factor(factor, (), closeness)[0])} the "
        text += "right weight"
    return text


def _rounded(weight: float, margin: float) -> float:
    return round(weight) if abs(weight - round(weight)) <= margin / 2 else weight
