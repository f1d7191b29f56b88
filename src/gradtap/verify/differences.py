"""What differs between a saved run and its resumed one, with causes before their effects."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gradtap.text import listed, plural, printable
from gradtap.verify import samples
from gradtap.verify.comparison import TOLERANCES
from gradtap.verify.states import SAME, UNRELATED, WEIGHTS, Schedule, State, distances
from gradtap.verify.updates import differing

_GRADIENT, _BATCH, _RANDOM = "the gradient", "the batch", "the random state"
_ROUNDED, _SAME_LOSS = 1e-2, 2e-3


class Difference(NamedTuple):
    what: str
    measured: str
    mend: str
    names: Sequence[str] = ()
    ranks: Sequence[int] = ()


def at_step(old: Sequence[State], new: Sequence[State]) -> list[Difference]:
    """Given both runs from the join up to that step. After the join, weights may differ by the order of additions."""
    found = _differences(old[-1], new[-1], is_join=len(new) == 1)
    if len(new) > 1 and all(one.what == _GRADIENT for one in found):  # Another update gives another gradient.
        found[:0] = _of_update(old[-2:], new[-2:])
    return found


def count_causes(found: Sequence[Difference]) -> int:
    """The others may follow from any of these, also in another model."""
    return sum(one.what not in (_GRADIENT, _BATCH, _RANDOM) for one in found)


def _differences(old: State, new: State, *, is_join: bool) -> list[Difference]:
    error = float((old.gradient - new.gradient).norm() / old.gradient.norm())
    tolerance = TOLERANCES.get(old.by_rank[0]["precision"], TOLERANCES["fp16"])
    agrees = error <= min(tolerance, _ROUNDED)
    found = list(_of_numbers(old, new))
    if is_join:
        found = [*_of_tensors(old, new), *found, *_of_buffers(old, new, agrees)]
    found += _of_ranks(old, new, is_join)
    has_other_masks = old.ranks != new.ranks and old.highest("draws")  # Other numbers of ranks draw other dropout.
    if has_other_masks or not math.isfinite(error):
        return found
    if agrees and old.by_rank[0]["batch"] != new.by_rank[0]["batch"]:
        del found[count_causes(found) :]  # A forward has added nothing, as an evaluation before the save does.
    if is_join and old.ranks == new.ranks:
        tolerance = max(min(tolerance, _ROUNDED) if _has_other_loss(old, new) else tolerance, 10 * TOLERANCES["fp32"])
    else:
        tolerance = min(tolerance * (10 if is_join else 300), 0.3)
    if not found and error > tolerance:
        mend = "Look at the labels, at train() and eval(), and at unsaved state, such as a weight of the loss."
        return [Difference(_GRADIENT, f"differs by {error:.2g} of its norm", mend)]
    return found


def _has_other_loss(old: State, new: State) -> bool:
    """On the same batches. Rounding that differs from run to run moves a loss far less than it moves the gradient."""
    before, after = (sum(facts["loss"] for facts in state.by_rank) for state in (old, new))
    return not _where(_paired(old, new), "batch") and not math.isclose(before, after, rel_tol=_SAME_LOSS)


def _of_update(old: Sequence[State], new: Sequence[State]) -> Iterator[Difference]:
    """Each is a run before and after one step. This shows what an optimizer keeps outside its state."""
    theirs, ours = (after.sketches[WEIGHTS] - before.sketches[WEIGHTS] for before, after in (old, new))
    if not hides_update(old, new) and (error := float(distances(theirs.view(1, -1), ours.view(1, -1)))) > UNRELATED:
        names = list(itertools.compress(old[0].names, (distances(theirs, ours) > UNRELATED).tolist()))
        mend = "The gradient was the same, so the optimizer goes by something that its state_dict does not hold."
        yield Difference("the last update", f"differs by {error:.2g} of its norm", mend, names)


def hides_update(old: Sequence[State], new: Sequence[State]) -> str:
    """Why that step's updates cannot be compared. From the very same values, even 16-bit weights are rounded alike."""
    apart = float(distances(old[0].gradient.view(1, -1), new[0].gradient.view(1, -1)))
    if not (apart <= _ROUNDED and old[0].gradient.isfinite().all()):
        return "the two commands' gradients are not alike enough"
    weights = old[0].sketches[WEIGHTS]
    is_same = apart <= SAME and bool((distances(weights, new[0].sketches[WEIGHTS]) <= SAME).all())
    size = max((after.sketches[WEIGHTS] - before.sketches[WEIGHTS]).norm() for before, after in (old, new))
    rounding = SAME if is_same else max(old[0].highest("epsilon"), SAME)
    return "it is too small to be told from the rounding of the weights" * bool(size <= 10 * rounding * weights.norm())


def _of_tensors(old: State, new: State) -> Iterator[Difference]:
    for key in sorted(old.sketches, key=lambda key: key != WEIGHTS):
        theirs = new.sketches.get(key, torch.zeros_like(old.sketches[key]))
        apart = distances(old.sketches[key], theirs)
        if not (wrong := apart > SAME).any():
            continue
        names = list(itertools.compress(old.names, wrong.tolist()))
        worst, ranks = float(apart.max()), _ranks(old, new, "shares", key)
        if key != WEIGHTS:
            is_lost = not theirs[wrong].any()
            mend = "Load the optimizer's state" + (
                ", and after it was built for the last time." if is_lost else _BY_RANK
            )
            measured = "is missing" if is_lost else f"differs by up to {worst:.2g} of its norm"
            yield Difference(f"the optimizer's {printable(key)}", measured, mend, names, ranks)
        elif worst < _ROUNDED and not (apart <= SAME).any():
            mend = (
                "They seem to have gone through 16 bits. Save and load the masters, or the optimizer that holds them."
            )
            yield Difference("the master weights", f"differ by up to {worst:.2g} of their norm", mend, names, ranks)
        else:
            mend = "Look for keys that a load with strict=False passes over, and for an initialisation after the load."
            yield Difference("the weights", f"differ by up to {worst:.2g} of their norm", mend, names, ranks)
    for key in old.by_rank[0]["rest"]:
        if ranks := _ranks(old, new, "rest", key):
            yield Difference(f"the optimizer's {printable(key)}", "differs", f"Load its state{_BY_RANK}", (), ranks)


_BY_RANK = " whole. Where it is sharded, each rank has to save and load its own, or use a distributed checkpoint."


def _of_numbers(old: State, new: State) -> Iterator[Difference]:
    for key, what in ("optimizer_steps", "the optimizer's step count"), ("engine_steps", "the engine's step count"):
        if (before := old.highest(key)) != (after := new.highest(key)):
            yield Difference(what, f"is {after}, and was {before}", "Schedules and Adam's bias correction go by it.")
    pairs = _paired(old, new)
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
        yield Difference(what, measured, mend, names, ranks if len(pairs) > 1 else ())
    if (before := old.highest("loss_scale")) != (after := new.highest("loss_scale")):
        yield Difference("the loss scale", f"is {after:g}, and was {before:g}", "Save and load the scaler's state.")
    # A save just before the scaler's update is one behind.
    elif (before := old.highest("steady_steps")) > (after := new.highest("steady_steps")) + 1:
        measured = f"is {after}, and was {before}"
        yield Difference("the scaler's count of steps at this loss scale", measured, "Save and load its state.")


def of_schedules(old: State, new: State, left_out: dict[str, str]) -> Iterator[Difference]:
    """A count need not be restored where the rates to come are the same without it."""
    for saved in (one for one in old.schedules if one["count"] > 0 or one["counters"]):
        what, mend = f"the scheduler {printable(saved['kind'])}", "Save and load its state_dict."
        if not (others := [one for one in new.schedules if one["kind"] == saved["kind"]]):
            left_out[what] = "the resumed run has none of that class"
            continue
        if saved["counters"]:
            if lost := min(({*saved["counters"]} - {*one["counters"]} for one in others), key=len):
                names = listed(sorted(name for name, _ in lost))
                left_out[what] = f"its own step is not run ahead, and it is not as saved in {names}. {mend[:-1]}"
            continue
        steps, resumed = max(((_steps_alike(saved, one), one) for one in others), key=lambda pair: pair[0])
        counts = f"its count is {resumed['count']}, and was {saved['count']}"
        if saved["plateau"] and not steps:
            now, before = (
                f"{best:.4g} from {plural(int(since), 'step')} ago"
                for best, since in (resumed["plateau"], saved["plateau"])
            )
            yield Difference(what, f"has a best value of {now}, and had {before}", mend)
        elif steps < math.inf:
            yield Difference(what, f"sets other rates in {plural(int(steps) + 1, 'step')}: {counts}", mend)
        elif resumed["count"] != saved["count"] and not saved["plateau"]:
            left_out[f"the schedule after {min(len(saved['rates']), len(resumed['rates'])):,} more steps"] = counts


def _steps_alike(a: Schedule, b: Schedule) -> float:
    if not all(math.isclose(*pair, rel_tol=_ROUNDED) for pair in zip(a["plateau"], b["plateau"], strict=True)):
        return 0
    slack, pairs = SAME * max(a["rates"], default=0.0), zip(a["rates"], b["rates"], strict=False)
    return next((at for at, (ours, theirs) in enumerate(pairs) if abs(ours - theirs) > slack), math.inf)


def of_averages(old: Sequence[State], new: State) -> Iterator[Difference]:
    """`old` ends with the same step. Weights count that have changed in its last two, and are judged by that change."""
    lost: dict[int, list[str]] = {}
    for rank in range(len(_paired(old[-1], new))):
        *earlier, saved = (state.by_rank[rank]["untrained"] for state in old[-3:])
        moves, errors = {}, {}
        for key, theirs in new.by_rank[rank]["untrained"].items():
            # A copy of the first rank's need not be loaded, since it shows in the gradient if it is used.
            copies = old[-1].by_rank[0]["untrained"].get(key, {}).values() if rank else ()
            for module, digest in saved.get(key, {}).items():
                before = [_digest_of(module, step.get(key, {}), len(saved[key]), digest) for step in earlier]
                if len({*before, digest}) > len(before) and digest not in copies:
                    moves[key, module] = abs(digest - before[-1])
                    errors[key, module] = min(abs(digest - other) for other in theirs.values())
        if math.hypot(*errors.values()) > UNRELATED * math.hypot(*moves.values()):
            lost[rank] = [key.rpartition(" [")[0] for key, module in errors if errors[key, module]]
    if lost:
        names, ranks = listed(next(iter(lost.values())), 3), list(lost) if new.ranks > 1 else ()
        mend = "They change at each step, as a moving average or a teacher does. Save and load them, with their counts."
        yield Difference("weights that no optimizer trains", f"differ: {names}", mend, (), ranks)


def _digest_of(module: str, digests: dict[str, float], count: int, default: float) -> float:
    """A script may build its average anew in each step, and then only the one of its kind can be recognised."""
    return next(iter(digests.values())) if len(digests) == count == 1 else digests.get(module, default)


def _of_buffers(old: State, new: State, agrees: bool) -> Iterator[Difference]:
    """One that is not meant to be saved may be a cache or a counter, and counts only if the gradient differs."""
    buffers = {
        name: None
        for before, after in _paired(old, new)
        for name, digest in before["buffers"].items()
        if not _is_close(digest, after["buffers"].get(name, digest)) and not (agrees and name in before["unsaved"])
    }
    if buffers:
        mend = "Save the whole state_dict, and register a buffer that training changes with persistent=True."
        yield Difference("a buffer", f"differs: {listed(list(buffers))}", mend)


def _paired(old: State, new: State) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """With other numbers of ranks, the first stands for all."""
    return list(zip(old.by_rank, new.by_rank, strict=False))[: old.ranks if old.ranks == new.ranks else 1]


def _of_ranks(old: State, new: State, is_join: bool) -> Iterator[Difference]:
    is_alike, pairs = old.ranks == new.ranks, _paired(old, new)
    if is_alike and old.highest("draws") and (ranks := _where(pairs, "random")):
        mend = "Dropout repeats earlier masks, or draws others. Save torch.get_rng_state() on each rank, and the GPU's."
        yield Difference(_RANDOM, "differs", mend, (), ranks if len(pairs) > 1 else ())
    is_other = samples.are_other(old.samples, new.samples)
    if is_other or (is_alike and is_join and _where(pairs, "batch") and old.samples is None):
        mend = "Samples are repeated or left out. Save the loader's position and the state that has shuffled its epoch."
        yield Difference(_BATCH, "is another", mend, (), _where(pairs, "batch") if is_alike and pairs[1:] else ())


def _where(pairs: Sequence[tuple[dict[str, Any], dict[str, Any]]], key: str) -> list[int]:
    return [rank for rank, (before, after) in enumerate(pairs) if before[key] != after[key]]


def _ranks(old: State, new: State, table: str, key: str) -> list[int]:
    """Those whose own share differs, if they have the same shares."""
    if old.ranks != new.ranks:
        return []
    digests = ((before[table].get(key, 0.0), after[table].get(key, 0.0)) for before, after in _paired(old, new))
    return [rank for rank, pair in enumerate(digests) if not _is_close(*pair)]


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=SAME)
