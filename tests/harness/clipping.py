"""What an adapter says that its engine has clipped by, against the norm in one process."""

import pytest
import torch

LIMIT = 0.05


def reported(run):
    return run.grads._view.tap.engine.clipping()


def step_and_measure(run, **options):
    """Take a step on an edited gradient, and return the norm of that gradient in one process."""
    norms = []

    def triple():
        run.grads.scale_(3.0)
        gradients = [p.grad.mul_(3) for p in run.parameters.values() if p.grad is not None]
        norms.append(float(torch.cat([gradient.flatten() for gradient in gradients]).norm()))

    run.step(after=triple, **options)
    return norms[0]


def check_clipping(run):
    """For a run that clips at `LIMIT`. Only a step that was applied has clipped."""
    assert reported(run) is None
    for _ in range(2):
        norm = step_and_measure(run)
        assert norm > LIMIT and reported(run) == pytest.approx((norm, LIMIT), rel=run.tolerance)
    run.step(after=run.grads.skip_step, skipped=True)
    assert reported(run) is None
    if run.setup.precision == "fp16" and "overflow" not in run.setup.faults:
        run.step(after=lambda: run.grads.scale_(1e30).scale_(1e30), skipped=True)
        assert reported(run) is None
