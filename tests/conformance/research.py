"""Optimizer state, updates and the research calls against one process. They join the runs of the reads and edits."""

import pytest
import torch
import torch.distributed as dist

import gradtap
from gradtap.kernels.noise import add_noise
from gradtap.kernels.positions import key_of
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement
from tests.harness.run import assert_all_close, assert_close


def wholes(view):
    return view.gather(device="cpu")


def slice_norms_of(value, dim):
    value = torch.atleast_1d(value.double())
    return value.movedim(dim, 0).reshape(value.shape[dim], -1).norm(dim=1)


def check_distribution(view):
    """Figures must be those of the gathered values, however the engine has cut them."""
    weights = wholes(view.weights)
    values = {name: torch.zeros_like(weights[name]) if value is None else value for name, value in wholes(view).items()}
    for dim in (0, -1):
        found = view.slice_norms(dim)
        assert list(found) == list(values)
        for name, value in values.items():
            assert_close(found[name], slice_norms_of(value, dim), 1e-6, name)
    magnitudes = torch.cat([value.flatten() for value in values.values()]).abs().double()
    assert view.quantile(0.9) == pytest.approx(float(magnitudes.quantile(0.9)), rel=1e-6)
    size = {name: float(value.norm() * weights[name].norm()) for name, value in values.items()}
    dots, cosines = view.dots(view.weights), view.cosines(view.weights)
    for name, value in values.items():
        product = float(value.double().flatten() @ weights[name].double().flatten())
        assert dots[name] == pytest.approx(product, abs=1e-6 * size[name])
        assert cosines[name] == pytest.approx(product / size[name] if size[name] else 0, abs=1e-6)


def check_updates(run, before):
    """After a step that began with the weights `before`. `Run.finish` has compared it with that of one process."""
    updates = run.grads.updates
    expected = {name: run.weights[name] - before[name] for name in before}
    assert_all_close(wholes(updates), expected, 0)
    assert updates.norms() == pytest.approx({name: float(value.double().norm()) for name, value in expected.items()})


def master_precision(run):
    return torch.finfo(getattr(run.job, "master_dtype", torch.float32))


def reference_state(run):
    """Of the reference's Adam, which may step only some of the parameters."""
    return getattr(run.optimizer, "adam", run.optimizer).state


def check_state(run):
    states, found_keys = reference_state(run), set(run.grads.state_keys)
    keys = {key for state in states.values() for key in state} - {"step"}
    assert keys and "step" not in found_keys and (keys <= found_keys or not found_keys)  # A rank may step nothing.
    precision = master_precision(run)
    for key in sorted(keys):
        state = run.grads.state(key)
        expected = {name: states.get(p, {}).get(key) for name, p in run.parameters.items()}
        # Without master weights the state has 16 bits too, and fp16 holds small squares only to its smallest number.
        slack = {name: precision.tiny * precision.eps * p.numel() ** 0.5 for name, p in run.parameters.items()}
        assert_all_close(found := wholes(state), expected, 3 * run.tolerance, slack, may_drown=precision.bits == 16)
        norms = {name: 0.0 if value is None else float(value.double().norm()) for name, value in found.items()}
        assert state.norms() == pytest.approx(norms)


def mixed(name, value):
    """Each element of the result depends on the name, and on elements that other ranks hold."""
    return value.flatten().roll(len(name)).view_as(value) - value.mean() / 2


def noise_for(name, shape, std, seed):
    noise = torch.zeros(shape)
    add_noise(Piece(noise, Placement(tuple(shape))), std, key_of("noise", name, seed))
    return noise


def edit_gradients(run):
    """`transform_`, `apply_`, `mask_` by a snapshot and `add_noise_`."""
    grads, seen = run.grads, []
    grads.transform_(lambda name, value: seen.append(name) or mixed(name, value))
    grads.apply_(lambda gradient, weight: gradient * weight.cos() + weight / 100, grads.weights)
    grads.mask_(grads.weights.snapshot().apply_(lambda weight: weight > -0.1)).add_noise_(0.01, seed=run.steps)
    everyone = [seen]
    if dist.is_initialized():
        dist.all_gather_object(everyone := [None] * dist.get_world_size(), seen)
    with_gradient = [name for name, p in run.parameters.items() if p.grad is not None]
    assert sorted(name for names in everyone for name in names) == sorted(with_gradient)
    for name, p in run.parameters.items():
        weight = p.detach()
        edited = 0 if p.grad is None else (mixed(name, p.grad) * weight.cos() + weight / 100) * (weight > -0.1)
        p.grad = edited + noise_for(name, p.shape, 0.01, run.steps)


def edit_state_and_weights(run, folder):
    """Between steps. The step that follows shows whether the optimizer and the forward use the new values."""
    moment, weights = run.grads.state("exp_avg"), run.grads.weights
    weights.save(folder / "weights")
    moment.transform_(mixed).scale_(3.0)
    weights.transform_(mixed)
    expected = {name: mixed(name, value) for name, value in run.weights.items()}
    assert_all_close(wholes(weights), expected, master_precision(run).eps)
    weights.copy_(gradtap.load(folder / "weights"))
    assert_all_close(wholes(weights), run.weights, 0)
    for name, p in run.parameters.items():
        if state := reference_state(run).get(p):
            state["exp_avg"] = 3 * mixed(name, state["exp_avg"])
