"""Faults of the engine that no conformance test runs into."""

from functools import partial

from tests.harness.faults import engine_fault
from tests.harness.job import Setup
from tests.harness.ranks import on_ranks
from tests.harness.run import Run
from tests.setups.colossalai import Zero


@engine_fault(reason="ColossalAI in fp16 unscales by a loss scale that has just grown")
@on_ranks()
def test_a_step_on_which_the_loss_scale_grows():
    job = partial(Zero, stage=2, precision="fp16", growth_interval=1)
    Run(Setup("growing", job, "ColossalAI ZeRO-2", "fp16"), accumulation=1).step()
