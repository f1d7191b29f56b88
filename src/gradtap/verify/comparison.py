"""From two sets of tensors to sentences about how they differ. `check` and `diff` both speak through this.

Each tensor is judged twice. Its *error* is relative to its norm or to a tenth of the largest norm, whichever is more,
and is held to the tolerance. That says little about a small tensor, so its *own error*, relative to its norm alone, is
held to a wider limit. The second test must spare a tensor whose terms cancel, such as the bias of attention's keys:
its true gradient is zero, and all that a run holds of it is rounding noise.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradtap.errors import BadValueError
from gradtap.findings.finding import Finding
from gradtap.text import listed, plural

# Relative error against fp32. The 16-bit ones are a few times what the formats' rounding gives in a small model.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 6e-2}

_DOUBT = 2.0

COUNTS = {"world_size": "world size", "accumulation": "accumulation count", "loss_scale": "loss scale"}
"""What a run is known to divide by, and its name in messages."""

_MOST_SQUARED = 1e300
_CHUNK = 1 << 22  # elements that are held in fp64 at a time

# The limit of the own error, in tolerances. A small tensor is often the remainder of larger terms, so it is noisier.
_OWN_LIMIT = 5
# The most that rounding leaves in a tensor whose terms cancel, as a share of the tolerance times the largest norm.
# A softmax or a normalization removes a shift, so it is biases whose terms cancel although they are large.
_BIAS_NOISE, _WEIGHT_NOISE = 1 / 30, 1 / 900
# With fewer values than this, a tensor may be small by chance, and noise may look like a multiple of other noise.
_FEW = 6
# Below this cosine a tensor points against its reference, which noise does not do in any precision.
_OPPOSITE = -0.99
# How many times its slack a tensor must be, to stand clear of it.
_CLEAR = 4


@dataclass(frozen=True)
class Pair:
    """All that is needed of a tensor and its reference, so that neither has to stay in memory."""

    name: str
    norm: float
    reference_norm: float
    distance: float
    dot: float
    nonfinite: tuple[int, int]
    """How many values of the tensor and of the reference. The other figures take them for zeros."""
    slack: float = 0.0
    """A distance that rounding explains, whatever the tolerance."""
    nonzero: int = 0
    """How many values of the reference are not zero."""

    @classmethod
    def of(cls, name: str, value: torch.Tensor | None, reference: torch.Tensor | None, slack: float = 0.0) -> Pair:
        """None counts as zeros: engines with flat buffers have zeros where one process has no gradient."""
        like = next((tensor for tensor in (value, reference) if tensor is not None), torch.zeros(0))
        sides = [like.new_zeros(1).expand(like.numel()) if side is None else side for side in (value, reference)]
        sums = torch.zeros(7, dtype=torch.float64)
        for a, b in zip(*(side.reshape(-1).split(_CHUNK) for side in sides), strict=True):
            bad_a, bad_b = ~a.isfinite(), ~b.isfinite()
            a, b = a.double().masked_fill(bad_a, 0), b.double().masked_fill(bad_b, 0)
            sums += torch.stack([a @ a, b @ b, (a - b) @ (a - b), a @ b, bad_a.sum(), bad_b.sum(), b.count_nonzero()])
        if not sums.max() < _MOST_SQUARED:
            raise BadValueError(f"{name!r} has a norm above 1e150, and cannot be compared. Its run has diverged.")
        aa, bb, dd, ab, bad, bad_reference, nonzero = sums.tolist()
        nonfinite = int(bad), int(bad_reference)
        return cls(name, math.sqrt(aa), math.sqrt(bb), math.sqrt(dd), ab, nonfinite, slack, int(nonzero))

    def distance_at(self, factor: float) -> float:
        if factor == 1:
            return self.distance
        return math.sqrt(max(self.norm**2 - 2 * factor * self.dot + (factor * self.reference_norm) ** 2, 0.0))


@dataclass(frozen=True)
class Words:
    """What the two sides are called."""

    value: str
    reference: str
    zeros: str
    """The heading for parameters that are all zeros on the first side alone."""


class Comparison:
    def __init__(self, pairs: Sequence[Pair], tolerance: float) -> None:
        self.pairs, self.tolerance = pairs, tolerance
        self.own_tolerance = _OWN_LIMIT * tolerance
        self._largest = max((pair.reference_norm for pair in pairs), default=0.0)
        # A tensor whose terms nearly cancel has the rounding error of its terms, which its own norm does not show.
        self._floor = self._largest / 10

    def error(self, pair: Pair, factor: float = 1.0) -> float:
        """The distance from `factor` times the reference, relative to that."""
        return _relative(pair, factor, max(pair.reference_norm, self._floor))

    def own_error(self, pair: Pair, factor: float = 1.0) -> float:
        """The same, on the tensor's own scale however small that is."""
        return _relative(pair, factor, pair.reference_norm)

    def is_wrong(self, pair: Pair, factor: float = 1.0) -> bool:
        """Whether the tensor is further from `factor` times the reference than rounding explains."""
        if self.error(pair, factor) > self.tolerance:
            return True
        if self.own_error(pair, factor) <= self.own_tolerance:
            return False
        if self._is_multiple(pair) or math.copysign(1, factor) * _cosine(pair) < _OPPOSITE:
            return True
        unit, distance = self.tolerance * self._largest, (pair.distance_at(factor) - pair.slack) / abs(factor)
        if distance > _BIAS_NOISE * unit:
            return True
        if pair.nonzero < _FEW or "bias" in pair.name.rpartition(".")[2]:
            return False
        # If one side is nearly zero, this may be a bias under another name, and the other side its noise.
        return min(pair.reference_norm, pair.norm / abs(factor), distance) > _WEIGHT_NOISE * unit

    def agrees_within(self, tolerance: float) -> bool:
        return not any(map(Comparison(self.pairs, tolerance).is_wrong, self.pairs))

    def may_be_rounding(self, findings: Sequence[Finding]) -> bool:
        """A deeper model's, in 16 bits: a difference without a pattern, and near the tolerance."""
        return {one.kind for one in findings} == {"differs"} and self.agrees_within(_DOUBT * self.tolerance)

    def too_small(self) -> list[str]:
        """The tensors that pass only because they cannot be told from rounding, so that nothing is known of them."""
        return [
            pair.name
            for pair in self.pairs
            if not self.is_wrong(pair)
            and (self.own_error(pair) > self.own_tolerance or 0 < pair.reference_norm <= _CLEAR * pair.slack)
        ]

    def _is_multiple(self, pair: Pair) -> bool:
        """Whether the tensor lies along its reference, as one with a wrong sign or factor does, and noise does not."""
        return 1 - _cosine(pair) ** 2 <= (2 * min(self.tolerance, TOLERANCES["bf16"])) ** 2

    def worst(self) -> float:
        return max(map(self.error, self.pairs), default=0.0)

    def ranked(self) -> list[Pair]:
        return sorted(self.pairs, key=lambda pair: (self.is_wrong(pair), self.error(pair)), reverse=True)

    def findings(self, words: Words, causes: Sequence[Mapping[str, float]]) -> list[Finding]:
        """`causes` are factors by what would explain them, in tiers: a later one is tried if no earlier one fits."""
        found = []
        for side, noun in enumerate((words.value, words.reference)):
            if broken := [pair for pair in self.pairs if pair.nonfinite[side]]:
                count = plural(sum(pair.nonfinite[side] for pair in broken), "non-finite value")
                found.append(_about("nonfinite", f"{noun} has {count}, in", broken))
        rest = [pair for pair in self.pairs if not any(pair.nonfinite)]

        # Exact zeros are no rounding error, so they count far below the tolerance too.
        noise = self._floor * self.tolerance / 100
        zeros = [pair for pair in rest if not pair.norm and pair.reference_norm > noise + _CLEAR * pair.slack]
        extra = [pair for pair in rest if not pair.reference_norm and self.is_wrong(pair)]
        if zeros:
            found.append(_about("zero", f"{words.zeros}:", zeros))
        if extra:
            found.append(_about("zero", f"{words.reference} is all zeros, and {words.value} is not, for", extra))
        rest = [pair for pair in rest if pair.norm and pair.reference_norm]

        if wrong := [pair for pair in rest if self.is_wrong(pair)]:
            found.append(self._factor(rest, wrong, words, causes) or self._differs(wrong, words))
        return found

    def _factor(
        self, everything: Sequence[Pair], wrong: Sequence[Pair], words: Words, causes: Sequence[Mapping[str, float]]
    ) -> Finding | None:
        for pairs in (everything, wrong):
            factor = sum(pair.dot for pair in pairs) / sum(pair.reference_norm**2 for pair in pairs)
            if not factor or any(self.is_wrong(pair, factor) for pair in pairs):
                continue
            # Any factor brings a small tensor within the tolerance, so one is named only if it fits on its own scale.
            if all(self.error(pair) > self.tolerance or self._is_multiple(pair) or pair.nonzero == 1 for pair in wrong):
                factor, cause = name_factor(factor, causes, self.tolerance)
                text = f"{words.value} is {times(factor)} {words.reference}"
                text += "" if pairs is everything else f", for {listed([pair.name for pair in pairs])} alone"
                return Finding("factor", f"{text}: {cause}" if cause else text, [pair.name for pair in pairs], factor)
        return None

    def _differs(self, wrong: Sequence[Pair], words: Words) -> Finding:
        def failed(pair: Pair) -> float:
            return self.error(pair) if self.error(pair) > self.tolerance else self.own_error(pair)

        wrong = sorted(wrong, key=failed, reverse=True)
        text = f"{words.value} differs from {words.reference} by up to {failed(wrong[0]):.2g} of its norm, in"
        return _about("differs", text, wrong)


def causes_from(counts: Mapping[str, float]) -> list[dict[str, float]]:
    """Tiers of causes: a count that was applied once too often or too seldom, then two of them."""
    known = {name: value for name, value in counts.items() if math.isfinite(value) and value > 0 and value != 1}
    products = {f"{a} times {b}": known[a] * known[b] for a, b in itertools.combinations(known, 2)}
    return [tier for some in (known, products) for tier in (some, {name: 1 / value for name, value in some.items()})]


def causes_between(a: Mapping[str, Any], b: Mapping[str, Any], labels: tuple[str, str]) -> list[dict[str, float]]:
    """The tiers for a factor between two runs, of which `a` is the reference. Each has the keys of `COUNTS`."""
    counts, ratios = {}, {}
    for key, noun in COUNTS.items():
        of_a, of_b = a[key] or 1, b[key] or 1
        if of_a == of_b:
            counts[f"the {noun}"] = of_a
        else:
            counts |= {f"the {noun} of {labels[0]}": of_a, f"the {noun} of {labels[1]}": of_b}
            ratios[f"the ratio of the {noun}s"] = of_b / of_a
    single = causes_from(counts)
    return [*single[:2], *causes_from(ratios), *single[2:]]


def name_factor(factor: float, causes: Sequence[Mapping[str, float]], tolerance: float) -> tuple[float, str]:
    """The measured factor, or the exact one that it stands for, and all the causes of the first tier that fits."""
    closeness = max(tolerance / 2, 1e-3)
    for tier in causes:
        if fits := {cause: value for cause, value in tier.items() if math.isclose(factor, value, rel_tol=closeness)}:
            return next(iter(fits.values())), " or ".join(fits)
    for whole in (round(factor), 1 / (round(1 / factor) or 1)) if factor else ():
        if whole != 1 and math.isclose(factor, whole, rel_tol=closeness / 4):
            return float(whole), ""
    return factor, ""


def times(factor: float) -> str:
    """`1/128 of`, `6 times`, `0.667 times`."""
    if 0 < factor < 1 and math.isclose(1 / factor, round(1 / factor), rel_tol=1e-9):
        return f"1/{round(1 / factor)} of"
    digits = 7 if abs(factor - 1) < 1e-3 else 4
    return f"{factor:.0f} times" if factor == round(factor) else f"{factor:.{digits}g} times"


def _cosine(pair: Pair) -> float:
    """0 where the tensors have no direction, or too few values for theirs to mean anything."""
    if pair.nonzero < _FEW or not (pair.norm and pair.reference_norm):
        return 0.0
    return pair.dot / pair.norm / pair.reference_norm


def _relative(pair: Pair, factor: float, norm: float) -> float:
    if any(pair.nonfinite):
        return math.inf
    distance, size = max(pair.distance_at(factor) - pair.slack, 0.0), abs(factor) * norm
    return distance / size if size else math.inf if distance else 0.0


def _about(kind: str, text: str, pairs: Sequence[Pair]) -> Finding:
    names = [pair.name for pair in pairs]
    return Finding(kind, f"{text} {listed(names)}", names)
