"""`check --resumed`: finding where a resumed run joins the one that was saved, and the first thing that differs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from gradtap.findings.finding import Finding, in_the_training, prefixed
from gradtap.text import listed, name_ranks, plural
from gradtap.verify.differences import Difference, at_step, count_causes, hides_update, of_averages, of_schedules
from gradtap.verify.states import SAME, UNRELATED, WEIGHTS, State, distances, read_states

_UNLOADED = Difference("the weights", "are those of the start", "The rest was loaded. Load the model's too.")


@dataclass
class Resume:
    """The outcome of a comparison."""

    joins_at: int | None = None
    """The first command's step that the second begins with."""
    steps: int = 0
    """How many were compared."""
    findings: list[Finding] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    obstacle: str = ""
    is_effect: bool = False
    """Whether what was found may follow from a fault in the resume of another model."""


def joined(by_model: Mapping[str, Resume]) -> Resume:
    """For all the models of a script, the outcome that is nearest to the cause."""

    def weight(one: Resume) -> tuple[bool, ...]:
        return bool(one.findings) and not one.is_effect, bool(one.obstacle), bool(one.findings)

    name, worst = max(by_model.items(), key=lambda item: weight(item[1]))
    label = in_the_training(name, len(by_model))
    return replace(
        worst,
        findings=prefixed(worst.findings, label),
        left_out={what: why for one in by_model.values() for what, why in one.left_out.items()},
        obstacle=worst.obstacle and label + worst.obstacle,
    )


def compare(first: Path, second: Path, written: Sequence[str]) -> Resume:
    """`written` are the files that the first command has made or changed."""
    saved, resumed = read_states(first), read_states(second)
    if not saved or not resumed:
        return Resume(obstacle="one of the commands took no step whose state could be recorded.")
    if saved[0].names != resumed[0].names:
        odd = sorted(set(saved[0].names).symmetric_difference(resumed[0].names)) or resumed[0].names
        message = f"the resumed run trains other parameters than the saved one: {listed(odd)}. Freeze the same ones."
        return Resume(findings=[Finding("resume", message, odd)])
    if _has_come_further(resumed[0], saved):
        return Resume(
            obstacle="the second command has loaded a checkpoint from a later step than the first has reached, which "
            "an earlier run must have left. Give both commands an empty folder."
        )
    if (at := _join(saved, resumed[0])) is None or (not at and _is_fresh(resumed[0], saved[0])):
        return Resume(obstacle=_no_join(at is None, written) if written else no_checkpoint(len(saved)))
    result = Resume(joins_at=saved[at].step)
    if saved[0].ranks != resumed[0].ranks:
        result.left_out["the random state, and each rank's batch"] = "the commands have other numbers of ranks"
    most = min(len(saved) - at, len(resumed))
    for result.steps in range(1, 1 + most):
        old, new = saved[at : at + result.steps], resumed[: result.steps]
        found = at_step(old, new) if at else [_UNLOADED]
        if at and (found or result.steps > 1):  # A copy for evaluation may be filled only after a step.
            found[count_causes(found) : count_causes(found)] = of_averages(saved[: at + result.steps], new[-1])
        if not found and result.steps == most:  # A script may set a scheduler's count as it steps it.
            found += of_schedules(old[-1], new[-1], result.left_out)
        if found:
            result.findings, result.is_effect = [_finding(found, old[-1].step, len(new) - 1)], not count_causes(found)
            break
    hidden = [hides_update(saved[at + step :][:2], resumed[step:][:2]) for step in range(result.steps - 1)]
    if not result.findings and not hidden:
        result.left_out["the update, and moving averages"] = "the first command saved too late for a second step"
    elif not result.findings and all(hidden):
        result.left_out["the update"] = hidden[0]
    return result


def _join(saved: Sequence[State], resumed: State) -> int | None:
    """The step with the most parameters that are the same. Where weights were rounded or lost, the rest has a say."""
    apart = torch.stack([distances(old.sketches[WEIGHTS], resumed.sketches[WEIGHTS]) for old in saved])
    counts, has_come_far = [old.highest("optimizer_steps") for old in saved], resumed.highest("optimizer_steps")

    def fit(at: int) -> tuple[float, ...]:
        same, is_counted = int((apart[at] <= SAME).sum()), counts[at] == has_come_far > 0
        is_fed_alike = saved[at].by_rank[0]["batch"] == resumed.by_rank[0]["batch"]
        # Parameters that were not loaded are those of the start, and so are no evidence against a later step.
        is_loaded = bool(((apart[at] <= SAME) & (apart[0] > SAME)).any())
        # Rounding to 16 bits may take some of them back to the start as well.
        return (
            is_loaded,
            same * (is_loaded or same == len(apart[at])),
            is_counted,
            same,
            is_fed_alike,
            -float(apart[at].median()),
        )

    best = max(range(len(saved)), key=fit)
    if apart[best].min() <= SAME or apart[best].median() < UNRELATED:
        return best
    return counts.index(has_come_far) if has_come_far and has_come_far in counts else None


def _has_come_further(resumed: State, saved: Sequence[State]) -> bool:
    if any((distances(old.sketches[WEIGHTS], resumed.sketches[WEIGHTS]) <= SAME).all() for old in saved):
        return False
    return any(resumed.highest(key) > saved[-1].highest(key) > 0 for key in ("optimizer_steps", "engine_steps"))


def _is_fresh(resumed: State, start: State) -> bool:
    return all(resumed.highest(key) == start.highest(key) for key in ("optimizer_steps", "engine_steps"))


def no_checkpoint(steps: int) -> str:
    return (
        f"the first command wrote no checkpoint in its {plural(steps, 'step')}. Have it save sooner, or raise --steps "
        "to at least two more than it takes to save."
    )


def _no_join(is_unknown: bool, written: Sequence[str]) -> str:
    start = "weights that the first never had" if is_unknown else "the weights that the first began with"
    return (
        f"the second command loaded nothing{', or an older checkpoint' * is_unknown}: it starts from {start}. The "
        f"first wrote {listed(written)}. If none of that is a checkpoint, raise --steps; else check the path."
    )


def _finding(found: Sequence[Difference], step: int, later: int) -> Finding:
    (what, measured, mend, names, ranks), others = found[0], [one.what for one in found[1:]]
    when = f"{plural(later, 'step')} after the resume" if later else "as it resumes"
    where = f", on {name_ranks(ranks)}" * bool(ranks) + f", in {listed(names)}" * bool(names)
    message = f"the resumed run is not the one that was saved. {when.capitalize()}, {what} {measured}{where}. {mend}"
    message += f" Also other: {listed(others)}." * bool(others)
    return Finding("resume", message, names, step=step, rank=ranks[0] if ranks else None)
