"""Seeded draws of an engine, a world size, a model and a sequence of calls, against one process."""

import dataclasses
import os
import random
import warnings

import pytest
import torch.distributed as dist

import gradtap
from gradtap.ops import gather
from tests.conformance import habits
from tests.conformance.test_edits import EDITS, checked
from tests.conformance.test_reads import check_figures
from tests.harness.model import Recipe, make_model
from tests.harness.ranks import run_on_ranks
from tests.harness.run import Run
from tests.setups import SETUPS

# Having 3 ranks, or none, marks the set-ups that need no particular mesh.
IN_ANY_PRECISION = [
    setup
    for setup in SETUPS
    if setup.ranks in (0, 3)
    and set(setup.faults) <= {"evaluation"}  # which no draw makes
    and not (setup.pipeline or setup.recipe or {"net", "between", "accumulation"} & setup.lacks)
]
CANDIDATES = [setup for setup in IN_ANY_PRECISION if setup.precision == "fp32" and setup.ranks]
LAUNCHES = [
    pytest.param(launch, marks=[pytest.mark.long] * (launch >= 2))
    for launch in range(int(os.environ.get("GRADTAP_TEST_LAUNCHES", "8")))
]
SEEDS = [pytest.param(seed, marks=[pytest.mark.long] * (seed >= min(len(CANDIDATES), 12))) for seed in range(100)]


def draw_recipe(draw, setup, seed):
    names = [name for name, _ in make_model(Recipe(unused=False)).named_parameters()]
    return {
        "seed": seed,
        "sizes": (draw.randint(3, 17), draw.randint(4, 9), draw.randint(1, 19)),
        "groups": draw.randint(1, 2),
        "frozen": () if "frozen" in setup.lacks else tuple(draw.sample(names[2:], draw.randint(0, 8))),
        "unused": draw.random() < 0.5,
        "accumulation": draw.randint(1, 4),
        "clip": 0.0 if "clipping" in setup.lacks else draw.choice([0.0, 0.05]),
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_random_training(seed):
    draw = random.Random(seed)
    setup = dataclasses.replace(draw.choice(CANDIDATES), ranks=draw.randint(1, 4))
    recipe = draw_recipe(draw, setup, seed)
    print(setup, setup.ranks, recipe)

    def body():
        gather.BUCKET_BYTES, gather.MAX_BROADCASTS["cpu"] = draw.choice([64, 700, 10**6]), draw.choice([0, 2, 8])
        run = Run(setup, **recipe)
        calls = [checked(edit, run) for edit in EDITS] + [run.check_gradients, lambda: check_figures(run)]

        def some_calls():
            for call in draw.sample(calls, draw.randint(0, 2)):
                call()

        for _ in range(4):
            skipped = draw.random() < 0.2
            run.step(some_calls, run.grads.skip_step if skipped else some_calls, skipped=skipped)

    run_on_ranks(body, setup.ranks)


@pytest.mark.parametrize("launch", LAUNCHES)
def test_random_habits(launch, tmp_path):
    """Starting ranks costs more than a draw, so a launch makes several."""
    ranks = [2, 3, 1, 2, 4, 1, 2, 2][launch % 8]

    def body():
        warnings.filterwarnings("error", "watch could not|each rank steps on its own")
        for seed in range(100 * launch, 100 * launch + (4 if launch < 2 else 25)):
            check_habits(seed, tmp_path / str(seed))

    run_on_ranks(body, ranks, limit=600)


def check_habits(seed, directory):
    """Half of the draws edit. The others only look, and must train bit for bit as they do without gradtap."""
    draw = random.Random(f"habits {seed}")
    alone = dist.get_world_size() == 1
    setup = draw.choice([one for one in IN_ANY_PRECISION if (one.ranks or alone) and "rebuild" not in one.lacks])
    recipe = draw_recipe(draw, setup, seed)
    recipe["accumulation"] = draw.randint(1, 3)
    only_looks = draw.random() < 0.5
    print(seed, setup, recipe, "looks" if only_looks else "edits")

    def train(attached):
        script, user = random.Random(f"script {seed}"), random.Random(f"user {seed}")
        run = Run(setup, attach=False, **recipe)
        if script.random() < 0.5 and habits.can_split(run.job):
            habits.split_optimizer(run.job, script)
        if attached:
            run.attach(keep=user.random() < 0.5)
            run.follow_weights()
            gradtap.watch(run.grads, directory, every=user.randint(1, 2))
        calls = [run.check_gradients, lambda: check_figures(run), lambda: habits.interrupt_calls(run)]
        calls += [] if only_looks else [checked(edit, run) for edit in EDITS]

        def some_calls():
            for call in user.sample(calls, user.randint(0, 2)) if attached else ():
                call()

        for _ in range(script.randint(2, 3)):
            for habit in script.sample(habits.BETWEEN_STEPS, script.randint(0, 2)):
                print(habit.__name__)
                habit(run, script)
            skipped = not only_looks and user.random() < 0.2
            run.step(some_calls, run.grads.skip_step if skipped else some_calls, skipped=skipped)
        weights = {name.removesuffix("_orig"): weight.tolist() for name, weight in run.attach().weights.items()}
        run.grads.detach()
        return run.losses, weights

    outcome = train(attached=True)
    assert not only_looks or outcome == train(attached=False)


test_random_training.__test__ = bool(CANDIDATES)
test_random_habits.__test__ = any("rebuild" not in setup.lacks for setup in IN_ANY_PRECISION)
