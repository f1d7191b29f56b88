"""`check --resumed`: finding where a resumed run joins the one that was saved, and the first thing that differs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gradtap.findings.finding import Finding
from gradtap.text import listed, name_ranks, plural, printable
from gradtap.verify import samples
from gradtap.verify.comparison import TOLERANCES
from gradtap.verify.updates import differing

WEIGHTS = "weights"
FORECAST_STEPS = 10_000
_GRADIENT, _BATCH, _RANDOM = "the gradient", "the batch", "the random state"

_SAME = 1e-6
"""Other ranks add a sketch up in another order."""
_ROUNDED, _UNRELATED = 1e-2, 0.2


@dataclass
class State:
    """As one step of one command begins."""

    step: int
    names: list[str]
    groups: list[str]
    sketches: dict[str, torch.Tensor]
    """Of the master weights, and of each key of the optimizer's state. Each has a row for each parameter."""
    gradient: torch.Tensor
    samples: torch.Tensor | None
    by_rank: list[dict[str, Any]]
    schedules: list[tuple[str, int, torch.Tensor]]
    """For each scheduler, its class, its count and the rates to come."""

    def write(self, directory: Path, number: int) -> Path:
        torch.save(vars(self), path := directory / f"state-{number}.pt")
        return path

    def highest(self, key: str) -> Any:
        return max((facts[key] or 0 for facts in self.by_rank), default=0)


def read_states(directory: Path) -> list[State]:
    states: list[State] = []
    while (path := directory / f"state-{len(states)}.pt").exists():
        states.append(State(**torch.load(path, weights_only=True)))
    return states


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


class _Difference(NamedTuple):
    what: str
    measured: str
    mend: str
    names: Sequence[str] = ()
    ranks: Sequence[int] = ()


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
    if len(saved[0].by_rank) != len(resumed[0].by_rank):
        result.left_out["the random state, and each rank's batch"] = "the commands have other numbers of ranks"
    for number, (old, new) in enumerate(zip(saved[at:], resumed, strict=False)):
        result.steps += 1
        found = list(_differences(old, new, is_join=not number, is_start=not at))
        if number and all(one.what == _GRADIENT for one in found):  # Another update gives another gradient.
            found[:0] = _of_update((saved[at + number - 1], old), (resumed[number - 1], new))
        if not number and at:
            found[_count_causes(found) : _count_causes(found)] = _of_averages(saved[at - 1 : at + 2], new)
        if not found and result.steps == min(len(saved) - at, len(resumed)):  # A script may set its count at a step.
            found += _of_schedules(old, new, result.left_out)
        if found:
            result.findings.append(_finding(found, old.step, number))
            result.is_effect = not _count_causes(found)
            break
    if result.steps == 1 and not result.findings:
        result.left_out["the first update after the resume"] = "the first command saved too late for a second step"
    return result


def _count_causes(found: Sequence[_Difference]) -> int:
    return sum(one.what not in (_GRADIENT, _BATCH, _RANDOM) for one in found)


def _join(saved: Sequence[State], resumed: State) -> int | None:
    """The step with the most parameters that are the same. Where weights were rounded or lost, the rest has a say."""
    distances = torch.stack([_distances(old.sketches[WEIGHTS], resumed.sketches[WEIGHTS]) for old in saved])
    counts, has_come_far = [old.highest("optimizer_steps") for old in saved], resumed.highest("optimizer_steps")

    def fit(at: int) -> tuple[float, ...]:
        same, is_counted = int((distances[at] <= _SAME).sum()), counts[at] == has_come_far > 0
        is_fed_alike = saved[at].by_rank[0]["batch"] == resumed.by_rank[0]["batch"]
        # Parameters that were not loaded are those of the start, and so are no evidence against a later step.
        is_loaded = bool(((distances[at] <= _SAME) & (distances[0] > _SAME)).any())
        return is_loaded, same, is_counted, is_fed_alike, -float(distances[at].median())

    best = max(range(len(saved)), key=fit)
    if distances[best].min() <= _SAME or distances[best].median() < _UNRELATED:
        return best
    return counts.index(has_come_far) if has_come_far and has_come_far in counts else None


def _has_come_further(resumed: State, saved: Sequence[State]) -> bool:
    if any((_distances(old.sketches[WEIGHTS], resumed.sketches[WEIGHTS]) <= _SAME).all() for old in saved):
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


def _finding(found: Sequence[_Difference], step: int, later: int) -> Finding:
    (what, measured, mend, names, ranks), others = found[0], [one.what for one in found[1:]]
    when = f"{plural(later, 'step')} after the resume" if later else "as it resumes"
    where = f", on {name_ranks(ranks)}" * bool(ranks) + f", in {listed(names)}" * bool(names)
    message = f"the resumed run is not the one that was saved. {when.capitalize()}, {what} {measured}{where}. {mend}"
    message += f" Also other: {listed(others)}." * bool(others)
    return Finding("resume", message, names, step=step, rank=ranks[0] if ranks else None)


def _differences(old: State, new: State, *, is_join: bool, is_start: bool) -> Iterator[_Difference]:
    """Causes come before their effects. After the join, weights and state may differ by the order of additions."""
    if is_start:  # It has not come back to the start, so nothing else can be held against that.
        yield _Difference("the weights", "are those of the start", "The rest was loaded. Load the model's too.")
        return
    found = [*(_of_tensors(old, new) if is_join else ()), *_of_numbers(old, new), *_of_ranks(old, new, is_join)]
    error = float((old.gradient - new.gradient).norm() / old.gradient.norm())
    if not _is_comparable(old, new) or not math.isfinite(error):
        yield from found
        return
    tolerance = TOLERANCES.get(old.by_rank[0]["precision"], TOLERANCES["fp16"])
    if error <= min(tolerance, _ROUNDED) and old.by_rank[0]["batch"] != new.by_rank[0]["batch"]:
        del found[_count_causes(found) :]  # A forward has added nothing, as an evaluation before the save does.
    yield from found
    if is_join and len(old.by_rank) == len(new.by_rank):
        tolerance = max(tolerance, 10 * TOLERANCES["fp32"])
    else:
        tolerance = min(tolerance * (10 if is_join else 300), 0.3)
    if not found and error > tolerance:
        mend = "Look at the labels, at train() and eval(), and at unsaved state, such as a weight of the loss."
        yield _Difference(_GRADIENT, f"differs by {error:.2g} of its norm", mend)


def _is_comparable(old: State, new: State) -> bool:
    """Other numbers of ranks draw other dropout masks."""
    return len(old.by_rank) == len(new.by_rank) or not old.highest("draws")


def _of_update(old: tuple[State, State], new: tuple[State, State]) -> Iterator[_Difference]:
    """Each is a run before and after one step. This shows what an optimizer keeps outside its state."""
    theirs, ours = (after.sketches[WEIGHTS] - before.sketches[WEIGHTS] for before, after in (old, new))
    size, rounding = float(max(theirs.norm(), ours.norm())), max(old[0].highest("epsilon"), _SAME)
    is_fed_alike = (old[0].gradient - new[0].gradient).norm() <= _ROUNDED * old[0].gradient.norm()
    if not is_fed_alike or size <= 10 * rounding * old[0].sketches[WEIGHTS].norm():
        return
    if (error := float((theirs - ours).norm()) / size) > _UNRELATED:
        apart = (_distances(theirs, ours) > _UNRELATED).tolist()
        names = [name for name, differs in zip(old[0].names, apart, strict=True) if differs]
        mend = "The gradient was the same, so the optimizer goes by something that its state_dict does not hold."
        yield _Difference("the last update", f"differs by {error:.2g} of its norm", mend, names)


def _of_tensors(old: State, new: State) -> Iterator[_Difference]:
    for key in sorted(old.sketches, key=lambda key: key != WEIGHTS):
        theirs = new.sketches.get(key, torch.zeros_like(old.sketches[key]))
        distances = _distances(old.sketches[key], theirs)
        if not (wrong := distances > _SAME).any():
            continue
        names = [name for name, differs in zip(old.names, wrong.tolist(), strict=True) if differs]
        worst, ranks = float(distances.max()), _ranks(old, new, lambda facts: facts["shares"].get(key, 0.0))  # noqa: B023
        if key != WEIGHTS:
            is_lost = not theirs[wrong].any()
            mend = "Load the optimizer's state" + (
                ", and after it was built for the last time." if is_lost else _BY_RANK
            )
            measured = "is missing" if is_lost else f"differs by up to {worst:.2g} of its norm"
            yield _Difference(f"the optimizer's {printable(key)}", measured, mend, names, ranks)
        elif worst < _ROUNDED and not (distances <= _SAME).any():
            mend = (
                "They seem to have gone through 16 bits. Save and load the masters, or the optimizer that holds them."
            )
            yield _Difference("the master weights", f"differ by up to {worst:.2g} of their norm", mend, names, ranks)
        else:
            mend = "Look for keys that a load with strict=False passes over, and for an initialisation after the load."
            yield _Difference("the weights", f"differ by up to {worst:.2g} of their norm", mend, names, ranks)
    for key in old.by_rank[0]["rest"]:
        if ranks := _ranks(old, new, lambda facts: facts["rest"].get(key, 0.0)):  # noqa: B023
            yield _Difference(f"the optimizer's {printable(key)}", "differs", f"Load its state{_BY_RANK}", (), ranks)


_BY_RANK = " whole. Where it is sharded, each rank has to save and load its own, or use a distributed checkpoint."


def _of_numbers(old: State, new: State) -> Iterator[_Difference]:
    for key, what in ("optimizer_steps", "the optimizer's step count"), ("engine_steps", "the engine's step count"):
        if (before := old.highest(key)) != (after := new.highest(key)):
            yield _Difference(what, f"is {after}, and was {before}", "Schedules and Adam's bias correction go by it.")
    # With other numbers of ranks, the first stands for all.
    pairs = list(zip(old.by_rank, new.by_rank, strict=False))[: None if len(old.by_rank) == len(new.by_rank) else 1]
    changes = [
        (rank, group, key, settings[key], after["settings"][group][key])
        for rank, (before, after) in enumerate(pairs)
        for group, settings in before["settings"].items()
        for key in differing(settings, after["settings"].get(group, {}))[:1]
    ]
    if changes:
        _, _, key, was, now = changes[0]
        groups, ranks = {change[1] for change in changes}, sorted({change[0] for change in changes})
        names = [name for name, group in zip(old.names, old.groups, strict=True) if group in groups]
        what = "the learning rate" if key == "lr" else f"the optimizer's {printable(key)}"
        mend = "Save the scheduler after its step, and load it and the optimizer once both are built."
        measured = f"is {now:.6g}, and was {was:.6g}" if key == "lr" else f"is {now}, and was {was}"
        yield _Difference(what, measured, mend, names, ranks if len(pairs) > 1 else ())
    if (before := old.highest("loss_scale")) != (after := new.highest("loss_scale")):
        yield _Difference("the loss scale", f"is {after:g}, and was {before:g}", "Save and load the scaler's state.")


def _of_schedules(old: State, new: State, left_out: dict[str, str]) -> Iterator[_Difference]:
    """A count need not be restored where the rates to come are the same without it."""
    for kind, count, rates in old.schedules:
        others = [(_first_apart(rates, theirs), at) for other, at, theirs in new.schedules if other == kind]
        if count <= 0 or not others:
            continue
        steps, now = max(others)
        if steps < math.inf:
            measured = f"sets other rates in {plural(int(steps) + 1, 'step')}: its count is {now}, and was {count}"
            yield _Difference(f"the scheduler {printable(kind)}", measured, "Save and load its state_dict.")
        elif now != count and len(rates) == FORECAST_STEPS:
            left_out[f"the schedule after {FORECAST_STEPS:,} more steps"] = f"its count is {now}, and was {count}"


def _first_apart(a: torch.Tensor, b: torch.Tensor) -> float:
    apart = ((a[: len(b)] - b[: len(a)]).abs() > _SAME * a.nan_to_num(0, 0, 0).max()).nonzero()
    return float(apart[0]) if len(apart) else math.inf


def _of_averages(around: Sequence[State], new: State) -> Iterator[_Difference]:
    """`around` are the saved run's steps before, at and after the join. What counts has changed in each of them."""
    lost: dict[str, int] = {}
    for rank in range(len(new.by_rank) if len(new.by_rank) == len(around[0].by_rank) else 1):
        before, saved, *after = (state.by_rank[rank]["untrained"] for state in around)
        for key, digests in saved.items():
            moving = set(digests).difference(*(other.get(key, ()) for other in (before, *after)))
            if not moving <= set(new.by_rank[rank]["untrained"].get(key, moving)):
                lost.setdefault(key.rpartition(" [")[0], rank)
    if lost:
        mend = "They change at each step, as a moving average or a teacher does. Save and load them too."
        yield _Difference("weights that no optimizer trains", f"differ: {listed(list(lost), 3)}", mend)


def _of_ranks(old: State, new: State, is_join: bool) -> Iterator[_Difference]:
    is_alike = len(old.by_rank) == len(new.by_rank)
    pairs = list(zip(old.by_rank, new.by_rank, strict=False))[: None if is_alike else 1]
    buffers = {
        name: rank
        for rank, (before, after) in enumerate(pairs if is_join else ())
        for name, digest in before["buffers"].items()
        if not _is_close(digest, after["buffers"].get(name, digest))
    }
    if buffers:
        mend = "Save the whole state_dict, and register a buffer that training changes with persistent=True."
        yield _Difference("a buffer", f"differs: {listed(list(buffers))}", mend)
    if is_alike and old.highest("draws") and (ranks := _where(pairs, "random")):
        mend = "Dropout repeats earlier masks, or draws others. Save torch.get_rng_state() on each rank, and the GPU's."
        yield _Difference(_RANDOM, "differs", mend, (), ranks if len(pairs) > 1 else ())
    is_other = old.samples is not None and new.samples is not None and not samples.are_same(old.samples, new.samples)
    if is_other or (is_alike and is_join and _where(pairs, "batch") and old.samples is None):
        mend = "Samples are repeated or left out. Save the loader's position and the state that has shuffled its epoch."
        yield _Difference(_BATCH, "is another", mend, (), _where(pairs, "batch") if is_alike and pairs[1:] else ())


def _where(pairs: Sequence[tuple[dict[str, Any], dict[str, Any]]], key: str) -> list[int]:
    return [rank for rank, (before, after) in enumerate(pairs) if before[key] != after[key]]


def _ranks(old: State, new: State, digest: Callable[[dict[str, Any]], float]) -> list[int]:
    """Those whose own share differs, if they have the same shares."""
    if len(old.by_rank) != len(new.by_rank):
        return []
    pairs = enumerate(zip(old.by_rank, new.by_rank, strict=True))
    return [rank for rank, (before, after) in pairs if not _is_close(digest(before), digest(after))]


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_SAME)


def _distances(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    sizes = torch.maximum(old.norm(dim=1), new.norm(dim=1))
    return torch.nan_to_num((old - new).norm(dim=1) / sizes, 0)
