"""The engine's own checkpoints: the step count and the phase follow them, and training goes on right."""

import copy
import dataclasses

import pytest

import gradtap
from tests.harness.run import Run, assert_all_close
from tests.setups import conforms


@conforms("gradient", "rebuild", "resume", "reload", depth=2)
def test_a_resume(setup, tmp_path):
    """Back in time in the same engine, then into a new one, which is attached before the load or after it."""
    setup = dataclasses.replace(setup, recipe={**setup.recipe, **setup.resumable})
    recipe = {"accumulation": 1, "unused": False}
    first = Run(setup, **recipe)
    first.step(), first.step()
    first.job.save(tmp_path)
    weights, state = first.weights, copy.deepcopy(first.optimizer.state_dict())
    first.step()

    def resume(run):
        run.job.load(tmp_path)
        grads = run.grads or run.attach()
        assert grads.step == 2
        with pytest.raises(gradtap.PhaseError):
            grads.norm()
        run.follow_weights()
        assert_all_close(run.weights, weights, run.tolerance)
        run.optimizer.load_state_dict(copy.deepcopy(state))
        run.step(after=run.check_gradients)
        assert grads.step == 3

    resume(first)
    resume(Run(setup, **recipe))
    resume(Run(setup, attach=False, **recipe))
