"""The norm that DeepSpeed has clipped by, which each of its optimizers keeps in a way of its own."""

import pytest

from tests.engines.test_deepspeed import ScalesItsLoss, runs
from tests.harness.clipping import LIMIT, check_clipping, reported, step_and_measure
from tests.harness.faults import engine_fault
from tests.harness.ranks import on_ranks, run_on_ranks
from tests.harness.run import Run
from tests.setups import deepspeed_parallel
from tests.setups.deepspeed import FP32_SUMS, autocast

RECIPE = {"accumulation": 1, "clip": LIMIT}
FP16, BF16 = {"precision": "fp16"}, {"precision": "bf16"}


@on_ranks(2)
def test_every_stage():
    for run in runs(0, (2, FP16), (3, FP16), recipe=RECIPE):
        check_clipping(run)
    check_clipping(next(runs((0, FP16), job=ScalesItsLoss, recipe=RECIPE)))
    (run,) = runs(1, recipe={"accumulation": 1})
    run.step()
    assert reported(run) is None


@pytest.mark.long
@on_ranks(2)
def test_further_modes():
    bf16_optimizer = 1, {**BF16, **FP32_SUMS, "engine": "DeepSpeed BF16_Optimizer"}
    offloaded = [(stage, {**FP16, "offload": True}) for stage in (2, 3)]
    for run in runs(1, 2, 3, (0, BF16), (1, FP16), bf16_optimizer, *offloaded, recipe=RECIPE):
        check_clipping(run)
    check_clipping(Run(autocast(0, "fp16"), **RECIPE))


@on_ranks(2)
def test_a_norm_that_is_wrong_is_reported_as_it_was_used():
    run = Run(autocast(2, "fp16"), **RECIPE)
    run.job.optimizer.torch_autocast_gradscaler._init_scale = 128.0  # Nothing overflows at this scale.
    norm = step_and_measure(run, check=False)
    assert reported(run).norm == pytest.approx(128 * norm, rel=run.tolerance)


GROWING = {**FP16, "fp16": {"enabled": True, "initial_scale_power": 7, "loss_scale_window": 1}}


@on_ranks(1)
def test_a_step_at_which_the_loss_scale_grows():
    """The engine halves the gradient and its norm alike, so the clipped gradient is right."""
    for run in runs(2, 3, **GROWING, recipe=RECIPE):
        run.step()
        scale, norm = run.job.optimizer.loss_scale, step_and_measure(run)
        assert run.job.optimizer.loss_scale == 2 * scale
        assert reported(run).norm == pytest.approx(norm, rel=run.tolerance)


@engine_fault(reason="DeepSpeed in fp16 divides by the loss scale after it has grown")
@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(1)
def test_such_a_step_without_clipping(stage):
    (run,) = runs(stage, **GROWING, recipe={"accumulation": 1})
    run.step()
    run.step()


@pytest.mark.long
@pytest.mark.parametrize("name", ["ds-pipe2-zero1", "ds-autotp2", "ds-moe2", "ds-moe2-zero2"])
def test_model_parallelism(name):
    setup = next(setup for setup in deepspeed_parallel.SETUPS if setup.name == name)
    run_on_ranks(lambda: check_clipping(Run(setup, **{**RECIPE, "accumulation": 2})), setup.ranks)
