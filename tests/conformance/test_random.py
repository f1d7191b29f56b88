"""Seeded draws of an engine, a world size, a model and a sequence of calls, against one process."""

import dataclasses
import random

import pytest

from gradtap.ops import gather
from tests.conformance.test_edits import EDITS, checked
from tests.conformance.test_reads import check_figures
from tests.harness.model import Recipe, make_model
from tests.harness.ranks import run_on_ranks
from tests.harness.run import Run
from tests.setups import SETUPS

# In fp32, so that the comparison is tight; on 3 ranks, which marks the set-ups that need no particular mesh.
CANDIDATES = [
    setup
    for setup in SETUPS
    if setup.precision == "fp32"
    and setup.ranks == 3
    and set(setup.faults) <= {"evaluation"}  # which no draw makes
    and not (setup.pipeline or setup.recipe or {"net", "between", "accumulation"} & setup.lacks)
]
SEEDS = [pytest.param(seed, marks=[pytest.mark.long] * (seed >= min(len(CANDIDATES), 12))) for seed in range(100)]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_training(seed):
    draw = random.Random(seed)
    setup = dataclasses.replace(draw.choice(CANDIDATES), ranks=draw.randint(1, 4))
    names = [name for name, _ in make_model(Recipe(unused=False)).named_parameters()]
    recipe = {
        "seed": seed,
        "sizes": (draw.randint(3, 17), draw.randint(4, 9), draw.randint(1, 19)),
        "groups": draw.randint(1, 2),
        "frozen": () if "frozen" in setup.lacks else tuple(draw.sample(names[2:], draw.randint(0, 8))),
        "unused": draw.random() < 0.5,
        "accumulation": draw.randint(1, 4),
        "clip": 0.0 if "clipping" in setup.lacks else draw.choice([0.0, 0.05]),
    }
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


test_random_training.__test__ = bool(CANDIDATES)
