"""What is peculiar to Gemini: parameters without storage, and chunks that it judges during backward."""

import math

import pytest
import torch

import gradtap
from tests.harness.model import Recipe
from tests.harness.ranks import on_ranks
from tests.harness.run import Run
from tests.setups import named
from tests.setups.colossalai import Gemini


@on_ranks()
def test_no_message_or_table_touches_a_parameter():
    """If one did, the process would die."""
    run = Run(named("gemini"))
    grads, module = run.grads, run.job.model.unwrap()
    weight = module.embed.weight
    foreign = Gemini(run.recipe).model.unwrap().embed.weight
    run.backward(0)
    assert weight.data.untyped_storage().nbytes() == foreign.data.untyped_storage().nbytes() == 0
    for shown in (grads.select(weight), grads.select(module.blocks).stats(), grads.weights.stats(), grads.local()):
        assert repr(shown)
    assert weight in grads and foreign not in grads
    assert torch.equal(grads[weight], grads["head.weight"])
    for wrong in (
        lambda: grads[foreign],
        lambda: grads[[weight]],
        lambda: grads.select(foreign),
        lambda: grads.select(module.blocks).select(weight),
        lambda: grads.update({weight: torch.zeros(2)}),
        lambda: grads.scale_({weight: weight}),
        lambda: grads.norm(weight),
        lambda: grads.add_(weight),
        lambda: grads.before_step(weight),
        lambda: run.attach(keep=[foreign]),
    ):
        with pytest.raises(gradtap.GradtapError):
            wrong()
    run.check_gradients()


@on_ranks()
def test_mending_an_overflow_of_backward_outlasts_detach():
    run = Run(named("gemini"), clip=0.05)
    job = run.job
    run.backward(0, last=True)
    good = run.grads.snapshot()
    run.grads.skip_step()
    job.step()

    job.booster.backward(job.loss(job.model, job.batch((0, 0, job.data_rank))) * 1e9, job.optimizer)
    assert not math.isfinite(run.grads.norm())
    run.grads.copy_(good).detach()
    job.step()
    run.attach()
    run.finish()


@on_ranks()
def test_a_second_backward_names_the_setting():
    run = Run(named("gemini"))
    run.backward(0)
    run.grads.zero_()
    with pytest.raises(gradtap.UnsupportedError, match="enable_gradient_accumulation=True"):
        run.backward(1)

    run = Run(named("gemini"))
    run.backward(0)
    run.backward(1)  # on weights that are gradients, of which the engine says nothing
    with pytest.raises(gradtap.UnsupportedError, match="enable_gradient_accumulation=True"):
        run.grads.norm()


@on_ranks()
def test_weights_are_not_passed_off_as_the_gradient_of_an_unused_layer():
    job = Gemini(Recipe(accumulation=1, sizes=(11, 9, 13), frozen=("unused.bias",)), chunk=27)
    grads = job.attach()
    job.backward(job.batch((0, 0, job.data_rank)), last=True)
    with pytest.raises(gradtap.UnsupportedError, match=r"does not reach \('unused\.weight'\)"):
        grads.norm()


@pytest.mark.parametrize("name", ["gemini-offload", "gemini-no-master-extra-dp"])
@on_ranks(4)
def test_weight_edits_around_an_evaluation(name):
    run = Run(named(name))
    job = run.job
    run.step()
    for _ in range(2):
        with torch.no_grad():
            job.loss(job.model, job.batch((0, 0, 0)))
        run.grads.weights.scale_(0.5)
        run.follow_weights()
    run.step(after=run.check_gradients)
