"""`update`: two commands have the same weights and gradients, and their optimizers make other steps of them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gradtap.findings.finding import Finding
from gradtap.internals import leaves_of
from gradtap.text import listed

# Optimizers that treat each element by itself. Others, such as Muon, may amplify the gradient's rounding at will.
_BY_ELEMENT = re.compile(r"adam|sgd|rmsprop|adagrad|adadelta|lion", re.IGNORECASE)

_AGREES = 0.1
"""An element counts while its two gradients have been this near. Adam makes a whole step of one that is only noise."""
_TOLERANCE, _TOLERANCE_OF_NORMS, _TOLERANCE_OF_OTHERS = 2e-2, 0.1, 0.3
_OUTLIERS = 0.05
"""The share of the elements that may differ at will, as where a momentum near zero changes its sign."""
_FEWEST = 4


@dataclass
class Stepped:
    """One step of one command, by some elements of each parameter."""

    names: list[str]
    gradient: torch.Tensor
    weights: torch.Tensor
    update: torch.Tensor
    precisions: list[float]
    """Of the master weights, which an update is the difference of."""
    settings: list[dict[str, Any]]
    optimizer: str
    loss_scales: list[float]
    """Before the step and after it."""
    is_sharded: bool

    def write(self, directory: Path, number: int) -> Path:
        torch.save(vars(self), path := directory / f"update-{number}.pt")
        return path

    @classmethod
    def read(cls, directory: Path, number: int) -> Stepped | None:
        path = directory / f"update-{number}.pt"
        return cls(**torch.load(path, weights_only=True)) if path.exists() else None


@dataclass
class Updates:
    """Is shown the steps in order, since an update depends on the gradients before it."""

    errors: dict[int, float] = field(default_factory=dict)
    compared: set[str] = field(default_factory=set)
    unseen: dict[str, None] = field(default_factory=dict)
    _agreeing: dict[str, torch.Tensor] = field(default_factory=dict)
    _has_scale_grown: bool = False

    def compare(self, a: Stepped, b: Stepped, step: int) -> Finding | None:
        self._has_scale_grown |= any(after > before for before, after in (a.loss_scales, b.loss_scales))
        by_element = all(_BY_ELEMENT.search(one.optimizer) for one in (a, b))
        wrong, places = {}, {name: at for at, name in enumerate(b.names)}
        for own, name in enumerate(a.names):
            if (found := self._error(name, a, own, b, places[name], by_element)) is None:
                self.unseen[name] = None
                continue
            self.compared.add(name)
            self.errors[step] = max(self.errors.get(step, 0.0), found[0])
            if found[1]:
                wrong[name] = found[0], own, places[name]
        if not wrong:
            return None
        names = sorted(wrong, key=lambda name: -wrong[name][0])
        error, own, other = wrong[names[0]]
        factor = float(a.update[own].norm() / b.update[other].norm())
        size = f", and is {factor:.3g} times as long" * (math.isfinite(factor) and abs(factor - 1) > _TOLERANCE)
        cause = _of_settings(a.settings[own], b.settings[other]) or self._cause(a, b, by_element)
        message = (
            f"the weights and the gradients are the same, but the update differs from that of the other command by up "
            f"to {error:.2g} of its norm{size}, in {listed(names)}. {cause}"
        )
        return Finding("update", message, names, factor if size else None, step)

    def _error(
        self, name: str, a: Stepped, own: int, b: Stepped, other: int, by_element: bool
    ) -> tuple[float, bool] | None:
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
        if by_element:
            return error, error > _TOLERANCE + 3 * noise
        longer = (abs(float(ours.norm() - theirs.norm())) - slack) / size
        return error, longer > _TOLERANCE_OF_NORMS + 3 * noise or (noise < 1e-4 and error > _TOLERANCE_OF_OTHERS)

    def _cause(self, a: Stepped, b: Stepped, by_element: bool) -> str:
        if self._has_scale_grown:
            return (
                "The loss scale has grown in this step or an earlier one, so the engine may unscale by the new scale, "
                "which halves that gradient. Fix the scale, or try another release of the engine."
            )
        if not by_element and (a.is_sharded or b.is_sharded):
            return (
                f"{a.optimizer} looks at whole tensors, and is likely given a shard or a flat partition, so it takes "
                "its norms over that. Use the engine's own version of it, or do not shard the optimizer."
            )
        if a.optimizer != b.optimizer:
            return f"One steps with {a.optimizer} and the other with {b.optimizer}. Look at how each decays weights."
        return (
            "Look at the clipping inside the step, and at an optimizer that is stepped more often or loses its state."
        )

    def left_out(self) -> Sequence[str]:
        return [name for name in self.unseen if name not in self.compared]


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
