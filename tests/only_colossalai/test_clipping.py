"""The norm that each plugin has clipped by."""

import pytest

from tests.harness.clipping import LIMIT, check_clipping, reported
from tests.harness.ranks import on_ranks, run_on_ranks
from tests.harness.run import Run
from tests.setups import named


@on_ranks(2)
def test_each_kind_of_optimizer():
    for name in ("colossal-zero1", "colossal-zero2-fp16-overlap-gather", "gemini", "hybrid-dp"):
        print(name)  # shown on failure
        check_clipping(Run(named(name), accumulation=1, clip=LIMIT))
    # Under DDP the script clips, and not the step.
    for name, clip in (("colossal-zero2", 0.0), ("colossal-ddp", LIMIT)):
        run = Run(named(name), accumulation=1, clip=clip)
        run.step()
        assert reported(run) is None


@pytest.mark.parametrize("name", ["hybrid-tp-dp-sequence", pytest.param("hybrid-pp-zero1", marks=pytest.mark.long)])
def test_model_parallelism_in_fp16(name):
    run_on_ranks(lambda: check_clipping(Run(named(name), accumulation=1, clip=LIMIT)), 2)
