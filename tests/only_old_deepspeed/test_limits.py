"""Where old releases of DeepSpeed offer less than the current one."""

import math
from functools import partial

import deepspeed
import pytest
import torch
from torch import nn

import gradtap
from tests.conformance.contributions import check_contributions
from tests.harness.clipping import LIMIT, check_clipping
from tests.harness.deepspeed_settings import check_classes
from tests.harness.faults import engine_fault
from tests.harness.model import Recipe
from tests.harness.ranks import on_ranks
from tests.harness.run import Run
from tests.setups.deepspeed import make_config
from tests.setups.deepspeed_old import VERSION, old


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_reading_between_micro_batches_is_refused(stage):
    run = Run(old("", stage))
    run.backward(0)
    with pytest.raises(gradtap.UnsupportedError, match=r"between micro-batches.*after the last backward"):
        run.grads.norm()


@on_ranks(3)
def test_an_edit_of_an_unused_parameter_counts_in_one_step():
    """These releases step on whatever a buffer still holds."""
    for stage, offload in ((2, True), (3, False), (3, True)):
        run = Run(old("", stage, offload=offload), accumulation=1)

        def write(run=run):
            run.grads["unused.bias"] = run.parameters["unused.bias"].grad = torch.ones(3)

        run.step(after=write)
        run.step(after=run.check_gradients)


@on_ranks(2)
def test_attaching_after_backward():
    for stage in (1, 2, 3):
        run = Run(old("", stage), attach=False, accumulation=1)
        run.backward(0)
        assert run.attach().local()
        run.check_gradients()


@engine_fault("its ZeRO-1 keeps an overflow to one rank", "assert optimizer.overflow", condition=VERSION == "0.17.6")
@on_ranks(2)
def test_all_ranks_see_an_overflow():
    run = Run(old("", 1, "fp16"), accumulation=1)
    run.backward(0)
    run.grads["gain"] = torch.tensor([math.inf])
    optimizer = run.job.optimizer
    check = optimizer.check_overflow

    def checked(**options):
        """Ranks that disagree would hang in the rest of the step."""
        check(**options)
        assert optimizer.overflow

    optimizer.check_overflow = checked
    run.job.step()


@engine_fault(
    reason="this DeepSpeed's backward crashes on a weight gradient of None", error="'NoneType' object has no attribute"
)
@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(1)
def test_backward_survives_a_late_gradient(stage):
    run = Run(old("", stage), attach=False, late=True, accumulation=1)
    try:
        run.backward(0)
    except AttributeError as error:
        raise AssertionError from error


@on_ranks(2)
def test_contributions_under_zero2():
    """With several micro-batches, the engine's own faults end the conformance test before it gets this far."""
    for setup in (old("", 2, "fp16"), old("", 2, offload=True)):
        run = Run(setup, accumulation=1)
        run.attach(contributions=True)
        run.step(after=partial(check_contributions, run))


def test_every_setting_is_in_one_class():
    check_classes()


@on_ranks(2)
def test_the_norm_that_was_clipped_by():
    for stage, precision in ((0, "fp32"), (1, "fp32"), (3, "fp16")):
        check_clipping(Run(old("", stage, precision), accumulation=1, clip=LIMIT))


@on_ranks(2)
def test_muon_and_ulysses_are_refused():
    def initialize(stage, mesh=None, **config):
        model = nn.Linear(4, 4)
        model.weight.use_muon, model.bias.use_muon = True, False
        config = make_config(Recipe(), stage, zero_allow_untested_optimizer=True, **config)
        return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config, mesh_param=mesh)[0]

    for stage in (1, 2) if VERSION == "0.17.6" else ():  # 0.15.4 has no Muon.
        with pytest.raises(gradtap.UnsupportedError, match=r"Muon under ZeRO.*Upgrade"):
            gradtap.attach(initialize(stage, optimizer={"type": "Muon", "params": {"lr": 0.1}}))
    adam = {"type": "Adam", "params": {"torch_adam": True}}
    with pytest.raises(gradtap.UnsupportedError, match=r"Ulysses.*Upgrade"):
        gradtap.attach(initialize(1, (1, 2), optimizer=adam))
