"""Optimizer state, updates and the research calls against one process. They join the runs of the reads and edits."""

import pytest
import torch

from tests.harness.run import assert_all_close, assert_close


def wholes(view):
    return view.gather(device="cpu")


def slice_norms_of(value, dim):
    value = torch.atleast_1d(value.double())
    return value.movedim(dim, 0).reshape(value.shape[dim], -1).norm(dim=1)


def check_distribution(view):
    """Figures must be those of the gathered values, however the engine has cut them."""
    shapes = {name: weight.shape for name, weight in wholes(view.weights).items()}
    values = {name: torch.zeros(shapes[name]) if value is None else value for name, value in wholes(view).items()}
    for dim in (0, -1):
        found = view.slice_norms(dim)
        assert list(found) == list(values)
        for name, value in values.items():
            assert_close(found[name], slice_norms_of(value, dim), 1e-6, name)


def check_updates(run, before):
    """After a step that began with the weights `before`. `Run.finish` has compared it with that of one process."""
    updates = run.grads.updates
    expected = {name: run.weights[name] - before[name] for name in before}
    assert_all_close(wholes(updates), expected, 0)
    assert updates.norms() == pytest.approx({name: float(value.double().norm()) for name, value in expected.items()})


def check_state(run):
    keys = {key for state in run.optimizer.state.values() for key in state} - {"step"}
    assert keys and set(run.grads.state_keys) in (keys, set())  # A rank may step nothing.
    for key in sorted(keys):
        state = run.grads.state(key)
        expected = {name: run.optimizer.state.get(p, {}).get(key) for name, p in run.parameters.items()}
        assert_all_close(found := wholes(state), expected, 3 * run.tolerance)
        norms = {name: 0.0 if value is None else float(value.double().norm()) for name, value in found.items()}
        assert state.norms() == pytest.approx(norms)
