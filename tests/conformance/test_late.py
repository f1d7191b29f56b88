"""Weight gradients that are computed after backward."""

import warnings

import pytest

import gradtap
from tests.harness.model import LATE
from tests.harness.run import Run
from tests.setups import conforms


def by_call(grads):
    while LATE:
        weight, gradient = LATE.pop()
        grads.deliver({weight: gradient})


def by_assignment(grads):
    """As a zero-bubble schedule's store does it."""
    with grads.delivering():
        while LATE:
            weight, gradient = LATE.pop()
            if weight.grad is None:
                weight.grad = gradient
            else:
                weight.grad += gradient


@conforms("gradient", "accumulation", "clipping", "late")
def test_late_gradients_train_as_ordinary_ones(setup):
    run = Run(setup, late=True, clip=0.05, unused=False)
    warnings.simplefilter("error", gradtap.GradtapWarning)
    for hand_over in (by_call, by_assignment):

        def deliver(hand_over=hand_over):
            hand_over(run.grads)
            run.check_gradients()

        run.step(None if "between" in setup.lacks else deliver, deliver)
        run.step(None, deliver)
    check_warning(run)


@conforms("late", "net", where=lambda setup: setup.ranks == 3 and not setup.pipeline, ranks=1)
def test_one_rank_is_warned_too(setup):
    """There a gradient that is assigned by hand counts, but the zeros that an engine leaves must not pass for one."""
    check_warning(Run(setup, late=True, unused=False))


def check_warning(run):
    with pytest.warns(gradtap.GradtapWarning, match=r"None for the gradient of .*down\.weight.*deliver") as caught:
        run.step(check=False)
        run.step(check=False)
    assert sum(warning.category is gradtap.GradtapWarning for warning in caught) == 1
