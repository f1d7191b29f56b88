"""Faults of the engine that no conformance test runs into."""

from functools import partial

import pytest

from tests.harness.job import Setup
from tests.harness.ranks import on_ranks
from tests.harness.run import Run
from tests.setups.colossalai import Zero


@pytest.mark.xfail(reason="ColossalAI in fp16 unscales by a loss scale that has just grown", raises=AssertionError)
@on_ranks()
def test_a_step_on_which_the_loss_scale_grows():
    job = partial(Zero, stage=2, precision="fp16", growth_interval=1)
    Run(Setup("growing", job, "ColossalAI ZeRO-2", "fp16"), accumulation=1).step()
