"""`gradtap check --` attaches to a job that knows nothing of it, and finds nothing wrong."""

import pytest

from tests.cli.forked import checked, kinds
from tests.harness.model import Recipe
from tests.setups import SETUPS

SOUND = [setup for setup in SETUPS if not setup.faults and setup.ranks]

# Of each engine, the first set-up with a pipeline and the first without. The others take --long.
FIRST = {(setup.engine.split()[0], setup.pipeline): setup for setup in reversed(SOUND)}.values()


@pytest.mark.parametrize(
    "setup", [pytest.param(setup, id=setup.name, marks=[pytest.mark.long] * (setup not in FIRST)) for setup in SOUND]
)
def test_a_sound_job_gets_no_finding(setup):
    def train():
        job = setup.job(recipe := Recipe(**{"clip": 0.05, **setup.recipe}))
        for step in range(5):
            batches = [job.batch((step, micro, job.data_rank)) for micro in range(recipe.accumulation)]
            if setup.pipeline:
                job.window(batches)
            for at, batch in enumerate(batches if not setup.pipeline else (), start=1):
                job.backward(batch, at == len(batches))
            if not setup.opaque:
                job.step()

    result = checked(train, setup.ranks)
    assert kinds(result) == [], result.findings
    assert (result.trial.ran, result.trial.steps) == (setup.engine, 3)
    assert all("by design" in why for why in result.trial.left_out.values()), result.trial.left_out
