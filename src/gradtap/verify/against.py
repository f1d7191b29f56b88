"""`check --against`: comparing the recorded steps of two commands, and explaining how their gradients differ."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from gradtap.findings.finding import Finding
from gradtap.ops.save import load
from gradtap.record.terms import fitted
from gradtap.sources.base import Origin
from gradtap.text import listed
from gradtap.verify import samples
from gradtap.verify.comparison import TOLERANCES, Comparison, Pair, Words, causes_between
from gradtap.verify.files import step_path
from gradtap.verify.updates import Stepped, Updates, differing

SKETCH_SIZE = 2048
"""Counters for each parameter, where the gradients are too large to keep. They give a distance to within 5%."""

# How many times the relative drift of the weights may show in the gradient.
_SENSITIVITY = 50
_MOST_DRIFT = 2e-3

_ROUNDINGS = 4
"""How many times the measured rounding two gradients may differ by."""
_MOST_TOLERANCE = 0.4

_OTHER_SAMPLES = (
    "they see other samples at step {}, so their gradients say nothing about each other. Give both a global batch of "
    "the same size, and best the same one."
)

_WORDS = Words("the gradient", "that of the other command", "there is no gradient, unlike in the other command, for")
_FLAWED = "Adam and clipping hide most of a constant factor, but the threshold for clipping no longer means the same."
_ADVICE = {
    "factor": f"{_FLAWED} Look for a division by the accumulation count or the number of ranks that is missing or is "
    "done twice, and for a collective in the loss whose backward drops the other ranks' part.",
    "differs": "The result depends on how the job is split. Look at what these layers or the loss exchange between "
    "ranks or micro-batches: an all_gather from torch.distributed carries no gradient.",
    "zero": "Those parameters learn in only one of the commands. Look for a detach(), or a collective in the loss.",
}


@dataclass
class Recorded:
    """One step of one command."""

    origin: Origin
    data_size: int
    precision: str
    shapes: dict[str, tuple[int, ...]]
    weights: torch.Tensor
    """A sketch of each parameter."""
    checksum: torch.Tensor
    """One sketch of the whole gradient, of the kind that `terms` are."""
    sketches: torch.Tensor | None
    """A sketch of each gradient, in place of a file with its values."""
    terms: torch.Tensor | None
    samples: torch.Tensor | None
    is_scaled: bool
    mixes_samples: bool
    """Whether the model normalises over the batch."""
    probe: int
    """1 or 2 for the steps that measure the rounding, and else 0."""
    has_counts: bool
    misses_labels: bool
    """See `Feeder` for these two."""

    @property
    def is_finite(self) -> bool:
        return bool(self.checksum.isfinite().all())

    def write(self, directory: Path, number: int) -> None:
        directory.mkdir(exist_ok=True)
        torch.save({**vars(self), "origin": vars(self.origin)}, directory / f"{number}.pt")


def read_steps(directory: Path) -> list[Recorded]:
    steps: list[Recorded] = []
    while (path := directory / f"{len(steps)}.pt").exists():
        values = torch.load(path, weights_only=True)
        steps.append(Recorded(**values | {"origin": Origin(**values["origin"])}))
    return steps


@dataclass
class Against:
    """The outcome of a comparison."""

    errors: dict[int, float] = field(default_factory=dict)
    """By step, the largest relative error of any parameter."""
    update_errors: dict[int, float] = field(default_factory=dict)
    tolerance: float = 0.0
    rounding: float | None = None
    """The relative error that rounding makes in this model, if it could be measured."""
    was_fed: bool = False
    """Whether the other command was given this one's batches."""
    wants_feeding: bool = False
    by_sketches: bool = False
    findings: list[Finding] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    obstacle: str = ""
    """Why the commands cannot be compared."""


def joined(by_model: Mapping[str, Against]) -> Against:
    """One outcome for all the models of a script."""
    whole = Against()
    for name, one in by_model.items():
        label = f"in the training of {name or 'the first model'}, " * (len(by_model) > 1)
        whole.errors |= {step: max(error, whole.errors.get(step, 0.0)) for step, error in one.errors.items()}
        whole.tolerance, whole.by_sketches = max(whole.tolerance, one.tolerance), whole.by_sketches or one.by_sketches
        whole.update_errors |= {
            step: max(x, whole.update_errors.get(step, 0.0)) for step, x in one.update_errors.items()
        }
        whole.rounding = whole.rounding if one.rounding is None else max(one.rounding, whole.rounding or 0.0)
        whole.was_fed, whole.wants_feeding = one.was_fed, whole.wants_feeding or one.wants_feeding
        whole.findings += [dataclasses.replace(found, message=label + found.message) for found in one.findings]
        whole.left_out |= one.left_out
        whole.obstacle = whole.obstacle or (one.obstacle and label + one.obstacle)
    return whole


def compare(own: Path, other: Path, tolerance: float | None, *, was_fed: bool) -> Against:
    """Step by step, until there is a finding or the weights have drifted apart."""
    pairs, result, updates = zip(read_steps(own), read_steps(other), strict=False), Against(was_fed=was_fed), Updates()
    steps = list(itertools.takewhile(lambda pair: not (pair[0].probe or pair[1].probe), pairs))
    if not steps:
        return Against(obstacle="one of the commands took no step whose gradient could be recorded.")
    usual, measured = max(TOLERANCES[step.precision] for step in steps[0]), [_rounding(own), _rounding(other)]
    result.rounding = None if None in measured else max(filter(None, measured), default=0.0)
    least = max(usual / _ROUNDINGS, TOLERANCES["fp32"])
    result.tolerance = tolerance or (usual if result.rounding is None else max(_ROUNDINGS * result.rounding, least))
    result.by_sketches = steps[0][0].sketches is not None
    result.obstacle = _other_model(*steps[0]) or _other_weights(*steps[0])
    if result.tolerance > _MOST_TOLERANCE and not tolerance:
        result.obstacle = (
            f"rounding alone changes this model's gradient by {result.rounding:.2g} of its norm, which would hide a "
            "fault. Compare the two in a wider format."
        )
    for number, (a, b) in enumerate(steps if not result.obstacle else ()):
        drift = max(_weights_apart(a, b) - _weights_apart(*steps[0]), 0.0) if a.shapes == b.shapes else 1.0
        if drift > _MOST_DRIFT:
            result.left_out[f"the comparison from step {a.origin.step} on"] = "the weights have drifted apart by then"
            break
        if not (a.is_finite and b.is_finite):
            continue
        paths = step_path(own, number), step_path(other, number)
        _compare_step(result, a, b, Comparison(_pairs(a, b, *paths), result.tolerance + _SENSITIVITY * drift))
        if result.findings or result.obstacle:
            break
        if (ours := Stepped.read(own, number)) and (theirs := Stepped.read(other, number)):
            has_skipped = not all(one.is_finite for one, _ in steps[:number])
            if has_skipped and differing(ours.settings[0], theirs.settings[0])[:1] == ["lr"]:
                result.left_out["the update"] = "an overflow has held up one command's schedule, and not the other's"
            elif finding := updates.compare(ours, theirs, a.origin.step):
                result.findings.append(finding)
                break
    result.update_errors, hidden = (
        updates.errors,
        "too small to be told from the rounding of the weights or the gradient",
    )
    result.left_out |= {f"the update of {name}": hidden for name in updates.left_out() if name not in result.left_out}
    if not (result.errors or result.obstacle):
        result.obstacle = (
            "there is no step at which both have the same weights and a finite gradient. If the second command "
            "overflows, swap the two, or start from a lower loss scale."
        )
    return result


def _rounding(directory: Path) -> float | None:
    """How far apart the gradients of the two probes lie. A count of tokens may be another in the second."""
    probes = [(at, step) for at, step in enumerate(read_steps(directory)) if step.probe and step.is_finite]
    if [step.probe for _, step in probes] != [1, 2]:
        return None
    (first_at, first), (second_at, second) = probes
    if first.misses_labels or first.shapes != second.shapes or _weights_apart(first, second):
        return None
    if first.samples is None or second.samples is None or not samples.are_same(first.samples, second.samples):
        return None
    pairs = _pairs(first, second, step_path(directory, first_at), step_path(directory, second_at))
    factor = sum(pair.dot for pair in pairs) / max(sum(pair.reference_norm**2 for pair in pairs), 1e-300)
    comparison = Comparison(pairs, 0.0)
    return max(comparison.error(pair, factor) for pair in pairs) if factor > 0 else None


def _compare_step(result: Against, a: Recorded, b: Recorded, comparison: Comparison) -> None:
    findings = comparison.findings(_WORDS, causes_between(_counts(b), _counts(a), ("the other command", "this one")))
    if a.is_scaled or b.is_scaled:
        result.left_out["a factor that clipping by hand may hide"] = (
            "the script shrinks the gradient after backward, and not to a round norm, so that counts as part of it"
        )
    if findings and result.was_fed and (b.has_counts or a.misses_labels or b.misses_labels):
        result.obstacle = (
            f"{_OTHER_SAMPLES.format(a.origin.step)} The other could not be given this one's labels or counts."
        )
        return
    # A factor or a weighting that fits proves by itself that the samples are the same.
    if any(finding.kind != "factor" for finding in findings):
        if weighting := _weighting(a, b, comparison.tolerance):
            findings = [weighting]
        elif a.samples is None or b.samples is None:
            result.left_out["whether both commands see the same samples"] = "the model is not called with tensors"
        elif not samples.are_same(a.samples, b.samples):
            result.obstacle, result.wants_feeding = _OTHER_SAMPLES.format(a.origin.step), not result.was_fed
            return
        elif not result.was_fed:
            result.left_out["whether both commands have the same labels"] = "only the model's first input is compared"
    result.errors[a.origin.step] = comparison.worst()
    small = "too small beside the largest tensor to be told from rounding"
    result.left_out |= dict.fromkeys(comparison.too_small(), small)
    for finding in findings:
        advice = _ADVICE.get(finding.kind, "")
        if finding.kind == "differs" and (a.mixes_samples or b.mixes_samples):
            advice = "The model has batch normalisation, whose statistics depend on how the batch is split."
        message = f"{finding.message}. {advice}" if advice else finding.message
        result.findings.append(dataclasses.replace(finding, message=message, step=a.origin.step))


def _counts(step: Recorded) -> dict[str, float]:
    return {**vars(step.origin), "world_size": step.data_size}


def _pairs(a: Recorded, b: Recorded, path_a: Path, path_b: Path) -> list[Pair]:
    if a.sketches is None or b.sketches is None:
        own, other = load(path_a), load(path_b)
        return [Pair.of(name, own[name], other[name]) for name in a.shapes]
    theirs = dict(zip(b.shapes, b.sketches, strict=True))
    return [Pair.of(name, sketch, theirs[name]) for name, sketch in zip(a.shapes, a.sketches, strict=True)]


def _weighting(a: Recorded, b: Recorded, tolerance: float) -> Finding | None:
    """Whether one command's gradient is made of the other's contributions, with other weights."""
    for split, whole, owner, other in ((a, b, "this command", "the other"), (b, a, "the other command", "this one")):
        if split.terms is None or (fit := fitted(split.terms, whole.checksum, tolerance / 2)) is None:
            continue
        if (own := fitted(split.terms, split.checksum, tolerance / 2)) is None or own[0].std() > 2 * tolerance:
            continue  # Its own gradient is not the plain sum, which is for the audit to explain.
        if (weights := fit[0] / own[0].mean()).std() > tolerance / 2 * weights.abs().mean():
            each = "; ".join(
                f"rank {rank}: {listed([f'{weight:.3g}' for weight in row], 8)}"
                for rank, row in enumerate(weights.T.tolist()[:4])
            )
            message = (
                f"the gradients are made of the same micro-batches, with other weights. Where {owner} counts each "
                f"once, {other} counts them unequally ({each}). That is what a mean of per-micro-batch means does: a "
                "token in a short batch counts for more. Sum the losses, and divide by the tokens of the whole step."
            )
            return Finding("weighting", message)
    return None


def _other_model(a: Recorded, b: Recorded) -> str:
    names = [name for name in {**a.shapes, **b.shapes} if a.shapes.get(name) != b.shapes.get(name)]
    return f"they train other models: {listed(names)} is missing from one, or has another shape." if names else ""


def _other_weights(a: Recorded, b: Recorded) -> str:
    """An engine may have rounded the weights to 16 bits."""
    tolerance = 1e-5 if a.precision == b.precision == "fp32" else 1e-2
    wrong = (a.weights - _aligned(a, b)).norm(dim=1) > tolerance * a.weights.norm(dim=1)
    if not (names := [name for name, differs in zip(a.shapes, wrong.tolist(), strict=True) if differs]):
        return ""
    return (
        f"they start from other weights, in {listed(names)}, so their gradients say nothing about each other. Seed "
        "both alike before the model is built, or load the same checkpoint."
    )


def _aligned(a: Recorded, b: Recorded) -> torch.Tensor:
    places = {name: at for at, name in enumerate(b.shapes)}
    return b.weights[[places[name] for name in a.shapes]]


def _weights_apart(a: Recorded, b: Recorded) -> float:
    return float((a.weights - _aligned(a, b)).norm() / a.weights.norm().clamp(min=1e-30))
