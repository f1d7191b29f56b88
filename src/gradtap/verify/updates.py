"""Whether two runs' optimizers make the same steps of the same weights and gradients, and why not."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from gradtap.findings.finding import Finding
from gradtap.internals import leaves_of
from gradtap.text import listed
from gradtap.verify.comparison import Pair
from gradtap.verify.recorded import Stepped

# Optimizers that treat each element by itself. Others, such as Muon, may amplify the gradient's rounding at will.
_BY_ELEMENT = re.compile(r"adam|sgd|rmsprop|adagrad|adadelta|lion", re.IGNORECASE)

_SLOW_TO_SHOW = {"weight_decay", "betas", "eps", "momentum", "alpha"}

_AGREES = 0.1
"""An element counts while its two gradients have been this near. Adam makes a whole step of one that is only noise."""
_TOLERANCE, _TOLERANCE_OF_NORMS, _TOLERANCE_OF_OTHERS = 2e-2, 0.1, 0.3
_OUTLIERS = 0.05
"""The share of the elements that may differ at will, as where a momentum near zero changes its sign."""
_FEWEST = 4

_SKETCH_ROUNDING = 2e-7
"""A sketch adds some values up in fp32."""


def is_proportional(step: Stepped) -> bool:
    """Whether the update is a multiple of the gradient: under plain SGD, or Adam with no moments and a vast `eps`."""

    def holds(group: dict[str, Any]) -> bool:
        is_plain_sgd = step.optimizer == "SGD" and group.get("momentum") == 0
        is_flat_adam = group.get("betas") == [0, 0] and group.get("eps", 0) >= 1
        return (is_plain_sgd or is_flat_adam) and not group.get("weight_decay")

    return any(step.settings) and all(map(holds, filter(None, step.settings)))


def update_pairs(a: Stepped, b: Stepped) -> list[Pair]:
    """For updates that are as exact as their gradients, but for the rounding of the weights. Every element counts."""
    places, pairs = {name: at for at, name in enumerate(b.names)}, []
    for own, name in enumerate(a.names):
        other, size = places[name], float(a.weight_sketches[own].norm())
        slack = ((a.precisions[own] + b.precisions[other]) / 2 + _SKETCH_ROUNDING) * size
        # On a GPU, two sketches of the same weights differ in their last bits.
        updates = (one * (one.norm() > 1e-12 * size) for one in (a.update_sketches[own], b.update_sketches[other]))
        pairs.append(Pair.of(name, next(updates), next(updates), slack))
    return pairs


class Updates:
    """For all other optimizers. It is shown the steps in order, since an update depends on the gradients before it."""

    def __init__(self) -> None:
        self._agreeing: dict[str, torch.Tensor] = {}

    def compare(self, a: Stepped, b: Stepped, noisy: Sequence[str]) -> tuple[float | None, list[str], list[Finding]]:
        """The largest error, the parameters in which rounding would hide any, and what was found.

        The gradients of `noisy` may be only rounding, so their error is told only if it is too much.
        """
        places = {name: at for at, name in enumerate(b.names)}
        each = {name: self._error(name, a, own, b, places[name]) for own, name in enumerate(a.names)}
        known = {name: found for name, found in each.items() if found}
        worst = max((error for name, (error, is_wrong) in known.items() if is_wrong or name not in noisy), default=None)
        small = [name for name in each if name not in known]
        if not (names := sorted((name for name in known if known[name][1]), key=lambda name: -known[name][0])):
            return worst, small, []
        factor = float(a.update[a.names.index(names[0])].norm() / b.update[places[names[0]]].norm())
        size = f", and is {factor:.3g} times as long" * (math.isfinite(factor) and abs(factor - 1) > _TOLERANCE)
        message = (
            f"the update differs from that of the other command by up to {known[names[0]][0]:.2g} of its norm{size}, "
            f"in {listed(names)}"
        )
        return worst, small, [Finding("differs", message, names, factor if size else None)]

    def _error(self, name: str, a: Stepped, own: int, b: Stepped, other: int) -> tuple[float, bool] | None:
        """The relative error, and whether that is too much. None if rounding would hide any."""
        apart = ((a.gradient[own] - b.gradient[other]) / b.gradient[other]).abs().nan_to_num(0, math.inf)
        counts = self._agreeing[name] = (apart <= _AGREES) & self._agreeing.get(name, True)
        counts = counts & ((a.update[own] != 0) | (b.update[other] != 0) | (b.gradient[other] != 0))
        ours, theirs = a.update[own][counts], b.update[other][counts]
        size = max(float(ours.norm()), float(theirs.norm()))
        slack = max(a.precisions[own], b.precisions[other]) * float(b.weights[other][counts].norm())
        if not size or size <= 2 * slack or len(ours) < min(_FEWEST, int(b.gradient[other].count_nonzero())):
            return None
        kept = (ours - theirs).abs().sort().values[: len(ours) - int(_OUTLIERS * len(ours))]
        error, noise = max(float(kept.norm()) - slack, 0.0) / size, float(apart[counts].quantile(0.75))
        if _are_by_element(a, b):
            return error, error > _TOLERANCE + 3 * noise
        longer = (abs(float(ours.norm() - theirs.norm())) - slack) / size
        return error, longer > _TOLERANCE_OF_NORMS + 3 * noise or (noise < 1e-4 and error > _TOLERANCE_OF_OTHERS)


def cause_of(a: Stepped, b: Stepped, name: str, *, has_scale_grown: bool) -> str:
    """What is likely to make a parameter's updates differ."""
    if settings := _of_settings(a.settings[a.names.index(name)], b.settings[b.names.index(name)]):
        return settings
    if has_scale_grown:
        return (
            "The loss scale has grown in this step or an earlier one, so the engine may unscale by the new scale, "
            "which halves that gradient. Fix the scale, or try another release of the engine."
        )
    if not _are_by_element(a, b) and (a.is_sharded or b.is_sharded):
        return (
            f"{a.optimizer} looks at whole tensors, and is likely given a shard or a flat partition, so it takes "
            "its norms over that. Use the engine's own version of it, or do not shard the optimizer."
        )
    if a.optimizer != b.optimizer:
        return f"One steps with {a.optimizer} and the other with {b.optimizer}. Look at how each decays weights."
    return "Look at the clipping inside the step, and at an optimizer that is stepped more often or loses its state."


def other_settings(a: Stepped, b: Stepped) -> tuple[list[str], str]:
    """The parameters whose groups differ in what a few steps may hardly show, and the first such setting in words."""
    theirs, found = dict(zip(b.names, b.settings, strict=True)), {}
    for name, own in zip(a.names, a.settings, strict=True):
        rates = own.get("lr", 0), theirs[name].get("lr", 0)
        keys = _SLOW_TO_SHOW if math.isclose(*rates, rel_tol=_TOLERANCE) else {*_SLOW_TO_SHOW, "lr"}
        if text := _of_settings({key: own[key] for key in own.keys() & keys}, theirs[name]):
            found[name] = text
    return list(found), next(iter(found.values()), "")


def _are_by_element(a: Stepped, b: Stepped) -> bool:
    return all(_BY_ELEMENT.search(one.optimizer) for one in (a, b))


def differing(own: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """The settings of two parameter groups that both have and that differ, the learning rate first."""
    keys = sorted(own.keys() & other.keys(), key=lambda key: (key != "lr", key))
    pairs = {key: zip(leaves_of(own[key]), leaves_of(other[key]), strict=False) for key in keys}
    return [key for key in keys if not all(math.isclose(a, b, rel_tol=1e-5) for a, b in pairs[key])]


def _of_settings(own: dict[str, Any], other: dict[str, Any]) -> str:
    if not (keys := differing(own, other)):
        return ""
    if keys[0] == "lr":
        return (
            f"They have another learning rate: {own['lr']:.4g} here, and {other['lr']:.4g} there. Look for a schedule "
            "that is stepped for each rank or micro-batch, or for a rate that the engine's config replaces."
        )
    return (
        f"Their group has another {keys[0]}: {own[keys[0]]} here, and {other[keys[0]]} there. A setting is lost "
        "where an engine builds the optimizer anew, or where flattening hides the shapes that choose the group."
    )
