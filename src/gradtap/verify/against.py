"""`check --against`: comparing the recorded steps of two commands, and explaining how their gradients differ."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from gradtap.findings.finding import Finding, in_the_training, prefixed
from gradtap.record.terms import fitted
from gradtap.text import listed
from gradtap.verify import samples
from gradtap.verify.checker import Causes, Checker, Compared, gradient_pairs, on_every_step, other_shapes, weights_apart
from gradtap.verify.comparison import TOLERANCES, Comparison, Words, causes_between
from gradtap.verify.recorded import Recorded, read_steps
from gradtap.verify.updates import cause_of, differing, other_settings

Feeding = Literal["", "indices", "tensors"]

FURTHER_INPUTS = "how the model's further inputs are made"

_MOST_DRIFT = 2e-3

_ROUNDINGS = 4
"""How many times the measured rounding two gradients may differ by."""
_MOST_TOLERANCE = 0.4

_OTHER_SAMPLES = (
    "they see other samples at step {}, so their gradients say nothing about each other. Give both a global batch of "
    "the same size, and best the same one."
)

_OTHER_INPUTS = (
    "at step {} their models get the same first input, but another one differs, as noise or a time step would. Derive "
    "it from the sample or the step, so that both have the same."
)

_MAY_BE_ROUNDING = (
    "at step {} they differ by {:.2g}, in no pattern, which may be this model's rounding in 16 bits. That could not be "
    "measured: give the script 7 steps more than --steps, or pass --tolerance."
)

_LOOK_AT_INPUTS = (
    "Beyond its first input, the model is given other values too. Unless that is padding, look there first."
)

_OF_ONE_STEP = (
    "The steps before it agree, so look first at what sets this one apart, as fewer micro-batches at an epoch's end do."
)

_FLAWED = "Adam and clipping hide most of a constant factor, but the threshold for clipping no longer means the same."
_ADVICE = {
    "factor": f"{_FLAWED} Look for a division by the accumulation count or the number of ranks that is missing or is "
    "done twice, and for a collective in the loss whose backward drops the other ranks' part.",
    "differs": "The result depends on how the job is split. Look at what these layers or the loss exchange between "
    "ranks or micro-batches: an all_gather from torch.distributed carries no gradient.",
    "zero": "Those parameters learn in only one of the commands. Look for a detach(), or a collective in the loss.",
}


@dataclass
class Against:
    """The outcome of a comparison."""

    errors: dict[int, float] = field(default_factory=dict)
    """By step, the largest relative error of any parameter."""
    update_errors: dict[int, float] = field(default_factory=dict)
    tolerance: float = 0.0
    rounding: float | None = None
    """The relative error that rounding makes in this model, if it could be measured."""
    fed: Feeding = ""
    """What the other command was given of this one's batches."""
    wants_samples: bool = False
    wants_noise: bool = False
    """Whether they differ in these, which feeding may mend."""
    by_sketches: bool = False
    findings: list[Finding] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    obstacle: str = ""
    """Why the commands cannot be compared."""

    @property
    def was_fed(self) -> bool:
        return bool(self.fed)


def joined(by_model: Mapping[str, Against]) -> Against:
    """One outcome for all the models of a script."""
    whole = Against()
    for name, one in by_model.items():
        label = in_the_training(name, len(by_model))
        whole.errors |= {step: max(error, whole.errors.get(step, 0.0)) for step, error in one.errors.items()}
        whole.tolerance, whole.by_sketches = max(whole.tolerance, one.tolerance), whole.by_sketches or one.by_sketches
        whole.update_errors |= {
            step: max(x, whole.update_errors.get(step, 0.0)) for step, x in one.update_errors.items()
        }
        whole.rounding = whole.rounding if one.rounding is None else max(one.rounding, whole.rounding or 0.0)
        whole.fed = one.fed
        whole.wants_samples |= one.wants_samples
        whole.wants_noise |= one.wants_noise
        whole.findings += prefixed(one.findings, label)
        whole.left_out |= one.left_out
        whole.obstacle = whole.obstacle or (one.obstacle and label + one.obstacle)
    return whole


def compare(own: Path, other: Path, tolerance: float | None, fed: Feeding) -> Against:
    """Step by step, until there is a finding or the weights have drifted apart."""
    runs, result = (read_steps(own), read_steps(other)), Against(fed=fed)
    steps = list(itertools.takewhile(lambda pair: not (pair[0].probe or pair[1].probe), zip(*runs, strict=False)))
    if not steps:
        return Against(obstacle="one of the commands took no step whose gradient could be recorded.")
    usual, measured = max(TOLERANCES[step.precision] for step in steps[0]), list(map(_rounding, runs))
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
    checker, small_updates, is_random = _Commands(result.tolerance), [], _draw_apart(steps)
    is_guessed = not tolerance and result.rounding is None and usual > TOLERANCES["fp32"]
    for number, (a, b) in enumerate(steps if not result.obstacle else ()):
        drift = max(_distance(a, b) - _distance(*steps[0]), 0.0) if a.shapes == b.shapes else 1.0
        if drift > _MOST_DRIFT:
            result.left_out[f"the comparison from step {a.origin.step} on"] = "the weights have drifted apart by then"
            break
        if a.is_finite and b.is_finite:
            _add_gradient(result, a, b, step := checker.compare(a, b, drift), is_random=is_random)
            if result.findings and is_guessed and step.may_be_rounding:
                result.findings, result.obstacle = [], _MAY_BE_ROUNDING.format(a.origin.step, step.gradient)
            if not (result.findings or result.obstacle) and _add_update(result, steps, number, step):
                small_updates.append(step.small_updates)
        if result.findings or result.obstacle:
            break
    hidden = "too small to be told from the rounding of the weights or the gradient"
    names = [name for name in on_every_step(small_updates) if name not in result.left_out]
    result.left_out |= {f"the update of {name}": hidden for name in names}
    if not (result.errors or result.obstacle):
        result.obstacle = (
            "there is no step at which both have the same weights and a finite gradient. If the second command "
            "overflows, swap the two, or start from a lower loss scale."
        )
    return result


class _Commands(Checker):
    gradient_words = Words(
        "the gradient", "that of the other command", "there is no gradient, unlike in the other command, for"
    )
    update_words = Words("the update", "that of the other command", "only the other command moves these")

    def causes(self, a: Recorded, b: Recorded) -> Causes:
        own, other = ({**vars(step.origin), "world_size": step.data_size} for step in (a, b))
        return causes_between(other, own, ("the other command", "this one"))

    def weighting(self, a: Recorded, b: Recorded, tolerance: float) -> list[Finding]:
        sides = (a, b, "this command", "the other"), (b, a, "the other command", "this one")
        for split, whole, owner, other in sides:
            if split.terms is None or split.terms.shape[:2].numel() < 2:
                continue
            if (fit := fitted(split.terms, whole.checksum, tolerance / 2)) is None:
                continue
            if (own := fitted(split.terms, split.checksum, tolerance / 2)) is None or own[0].std() > 2 * tolerance:
                continue  # Its own gradient is not the plain sum, which is for the audit to explain.
            weights = fit[0] / own[0].mean()
            if (weights.abs() < 2 * tolerance).any() and samples.are_other(a.samples, b.samples):
                continue  # One has a micro-batch more, as where a loader has padded an epoch's last batch.
            if weights.std() > tolerance / 2 * weights.abs().mean():
                each = "; ".join(
                    f"rank {rank}: {listed([f'{weight:.3g}' for weight in row], 8)}"
                    for rank, row in enumerate(weights.T.tolist()[:4])
                )
                message = (
                    f"the gradients are made of the same micro-batches, with other weights. Where {owner} counts each "
                    f"once, {other} counts them unequally ({each}). That is what a mean of per-micro-batch means does: "
                    "a token in a short batch counts for more. Sum the losses, and divide by the tokens of the whole "
                    "step."
                )
                return [Finding("weighting", message)]
        return []


def _rounding(steps: Sequence[Recorded]) -> float | None:
    """None unless the step repeats. A weight of the loss may follow a schedule, or be drawn by Python."""
    probes = [step for step in steps if step.probe and step.is_finite]
    if [step.probe for step in probes] != [1, 2, 3]:
        return None
    repeated = _apart(*probes[:2])
    is_repeated = repeated is not None and repeated <= TOLERANCES[probes[0].precision] / _ROUNDINGS
    return _apart(*probes[1:]) if is_repeated else None


def _apart(first: Recorded, second: Recorded) -> float | None:
    """How far apart the gradients of two probes lie. A count of tokens may be another in the second."""
    if first.misses_labels or first.shapes != second.shapes or _distance(first, second):
        return None
    if first.samples is None or second.samples is None or not samples.are_same(first.samples, second.samples):
        return None
    pairs = gradient_pairs(first, second)
    factor = sum(pair.dot for pair in pairs) / max(sum(pair.reference_norm**2 for pair in pairs), 1e-300)
    comparison = Comparison(pairs, 0.0)
    return max(comparison.error(pair, factor) for pair in pairs) if factor > 0 else None


def _draw_apart(steps: Sequence[tuple[Recorded, Recorded]]) -> bool:
    """Whether the commands draw from some library's default generator as they train, and other numbers."""
    runs = list(zip(*steps, strict=True))
    drawn = {name for run in runs for one in run for name, _ in run[0].generators.items() - one.generators.items()}
    return any(a.generators.get(name) != b.generators.get(name) for a, b in steps for name in drawn)


def _add_gradient(result: Against, a: Recorded, b: Recorded, step: Compared, *, is_random: bool) -> None:
    if a.is_scaled or b.is_scaled:
        result.left_out["a factor that clipping by hand may hide"] = (
            "the script shrinks the gradient after backward, and not to a round norm, so that counts as part of it"
        )
    if b.weights_at:
        result.left_out["how the loss is weighted"] = f"the other command was given this one's weights {b.weights_at}"
    if step.findings:
        _doubt_the_data(result, a, b, step.findings, is_random=is_random)
    if result.obstacle:
        return
    has_agreed, result.errors[a.origin.step] = bool(result.errors), step.gradient
    small = "too small beside the largest tensor to be told from rounding"
    result.left_out |= dict.fromkeys(step.small_gradients, small)
    for finding in step.findings:
        advice = _ADVICE.get(finding.kind, "")
        if finding.kind == "factor" and has_agreed:
            advice = _OF_ONE_STEP
        elif finding.kind == "differs" and (a.mixes_samples or b.mixes_samples):
            advice = "The model has batch normalisation, whose statistics depend on how the batch is split."
        elif finding.kind == "differs" and samples.have_other_inputs(a.samples, b.samples):
            advice = f"{_LOOK_AT_INPUTS} {advice}"
        message = f"{finding.message}. {advice}" if advice else finding.message
        result.findings.append(dataclasses.replace(finding, message=message, step=a.origin.step))


def _doubt_the_data(result: Against, a: Recorded, b: Recorded, findings: Sequence[Finding], *, is_random: bool) -> None:
    """Sets an obstacle if the gradients may differ only because the data does."""
    other_samples = _OTHER_SAMPLES.format(a.origin.step)
    if result.fed == "tensors" and (doubt := _doubt_of_feeding(a, b, findings[0])):
        result.obstacle = f"{other_samples} {doubt}"
    elif all(finding.kind in ("factor", "weighting") for finding in findings):
        pass  # That one fits proves by itself that the samples are the same.
    elif not torch.allclose(a.draws, b.draws):
        result.wants_noise = True
        result.obstacle = (
            f"they draw other random numbers at step {a.origin.step}, {a.draws_at or b.draws_at}, which could not "
            "be fed. Turn that noise off for the comparison, or draw it outside the model and pass it in."
        )
    elif result.fed == "indices" or samples.are_other(a.samples, b.samples):  # Indices do not fix an augmentation.
        result.obstacle, result.wants_samples = other_samples, True
    elif is_random and samples.have_other_inputs(a.samples, b.samples):  # Otherwise that input may be the fault.
        result.obstacle, result.wants_noise = _OTHER_INPUTS.format(a.origin.step), True
        result.left_out[FURTHER_INPUTS] = "they differ, and may be random"
    elif a.samples is None or b.samples is None:
        result.left_out["whether both commands see the same samples"] = "the model is not called with tensors"
    elif not result.fed:
        result.left_out["whether both commands have the same labels"] = "only the model's inputs are compared"


def _doubt_of_feeding(a: Recorded, b: Recorded, finding: Finding) -> str:
    """Tensors are fed as they are used, and so after the script has derived whatever it does from its own batch."""
    if b.has_counts or a.misses_labels or b.misses_labels:
        return "The other could not be given this one's labels or counts."
    if b.weights_at:
        return f"This one's weights of the loss {b.weights_at} may not fit the other's batches."
    if finding.factor and not any(float(one).is_integer() for one in (finding.factor, round(1 / finding.factor, 9))):
        return f"When fed, {finding.message}, as a count from the other's own batch would make it."
    return ""


def _add_update(result: Against, all_steps: Sequence[tuple[Recorded, Recorded]], number: int, step: Compared) -> bool:
    """Returns whether it counts."""
    steps, (a, b) = all_steps[: number + 1], all_steps[number]
    if not (a.stepped and b.stepped):
        return False
    has_skipped = not all(one.is_finite for one, _ in steps)
    has_other_rate = differing(a.stepped.settings[0], b.stepped.settings[0])[:1] == ["lr"]
    if has_skipped and has_other_rate and any(map(_has_schedule, zip(*all_steps, strict=True))):
        result.left_out["the update"] = "an overflow has held up one command's schedule, and not the other's"
        return False
    has_moved = bool(a.stepped.update.any() or b.stepped.update.any() or a.stepped.settings[0].get("lr"))
    if step.update is not None and has_moved and len(step.small_updates) < len(a.stepped.names):
        result.update_errors[a.origin.step] = step.update
    scales = (one.stepped.loss_scales for pair in steps for one in pair if one.stepped)
    has_grown = any(after > before for before, after in scales)
    for finding in step.update_findings[:1]:
        cause = cause_of(a.stepped, b.stepped, finding.parameters[0], has_scale_grown=has_grown)
        message = f"the weights and the gradients are the same, but {finding.message}. {cause}"
        result.findings.append(dataclasses.replace(finding, kind="update", message=message, step=a.origin.step))
    names, cause = other_settings(a.stepped, b.stepped)
    if names and not step.update_findings:
        message = f"the updates of {listed(names)} are still close to the other command's, and will part. {cause}"
        result.findings.append(Finding("update", message, names, step=a.origin.step))
    return has_moved


def _has_schedule(run: Sequence[Recorded]) -> bool:
    steps = [step.stepped for step in run if step.stepped]
    return any(step.has_scheduler for step in steps) or len({step.settings[0].get("lr") for step in steps}) > 1


def _other_model(a: Recorded, b: Recorded) -> str:
    names = other_shapes(a, b)
    if names and len(a.shapes) == len(b.shapes) and all(map(_is_inside, a.shapes, b.shapes)):
        return f"the first calls a parameter {names[0]}, as it has a module around the model. Swap the two commands."
    return f"they train other models: {listed(names)} is missing from one, or has another shape." if names else ""


def _is_inside(whole: str, name: str) -> bool:
    return whole.endswith(f".{name}")


def _other_weights(a: Recorded, b: Recorded) -> str:
    """An engine may have rounded the weights to 16 bits."""
    tolerance = 1e-5 if a.precision == b.precision == "fp32" else 1e-2
    wrong = weights_apart(a, b) > tolerance * a.weights.norm(dim=1)
    if not (names := list(itertools.compress(a.shapes, wrong.tolist()))):
        return ""
    return (
        f"they start from other weights, in {listed(names)}, so their gradients say nothing about each other. Seed "
        "both alike before the model is built, or load the same checkpoint."
    )


def _distance(a: Recorded, b: Recorded) -> float:
    return float(weights_apart(a, b).norm() / a.weights.norm().clamp(min=1e-30))
