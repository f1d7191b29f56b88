"""Every edit, beside the same edit in plain torch on one process. `Run.step` compares the updates."""

import math

import pytest
import torch

import gradtap
from tests.conformance.research import edit_gradients, edit_state_and_weights
from tests.harness.ranks import GPU
from tests.harness.run import Run, assert_all_close
from tests.harness.traffic import traffic, without_piggybacking
from tests.setups import conforms

CLIP = 0.05  # well below the gradient's norm, so every update depends on the norm that the engine sees


def draw(shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_gradient(run):
    return {name: p for name, p in run.parameters.items() if p.grad is not None}


def replace(run):
    values = {name: draw(p.shape, at) / 20 for at, (name, p) in enumerate(run.parameters.items())}
    first, *others = values
    run.grads[first] = values[first]
    run.grads.update({name: values[name] for name in others[::2]})
    for name in (first, *others[::2]):
        run.parameters[name].grad = values[name].clone()


def scale(run):
    factors = {name: 0.25 * (at % 7) - 0.5 for at, name in enumerate(with_gradient(run))}
    run.grads.scale_(factors).scale_(1.5)
    for name, factor in factors.items():
        run.parameters[name].grad *= factor * 1.5


def mask(run):
    shapes = {name: (p.shape[0], 1) if p.dim() == 2 else p.shape for name, p in with_gradient(run).items()}
    masks = {name: draw(shape) > 0 for name, shape in shapes.items()}
    run.grads.mask_(masks)
    for name, keep in masks.items():
        run.parameters[name].grad *= keep


def clip_value(run):
    limit = max(float(p.grad.abs().max()) for p in with_gradient(run).values()) / 3
    run.grads.clip_value_(limit)
    torch.nn.utils.clip_grad_value_(run.parameters.values(), limit)


def clip_norm(run):
    names = list(with_gradient(run))[::2]
    norm = run.grads.select(*names).clip_norm_(0.02)
    expected = torch.nn.utils.clip_grad_norm_([run.parameters[name] for name in names], 0.02)
    assert norm == pytest.approx(float(expected), rel=run.tolerance)


def zero(run):
    names = list(with_gradient(run))[1::2]
    run.grads.select(*names).zero_()
    for name in names:
        run.parameters[name].grad.zero_()


def combine(run):
    grads = run.grads
    other = grads.snapshot().mul_(grads.weights)
    parameters = list(with_gradient(run).values())
    mine, theirs = (torch.cat([(p.grad * p.detach() ** k).flatten() for p in parameters]) for k in (0, 1))
    size = float(mine.norm() * theirs.norm())
    assert grads.dot(other) == pytest.approx(float(mine @ theirs), abs=run.tolerance * size)
    assert other.cosine(grads) == pytest.approx(float(mine @ theirs) / size, abs=run.tolerance)
    grads.copy_(other.add_(grads, alpha=2)).mul_(grads.weights).add_(grads.weights, alpha=0.01)
    for p in run.parameters.values():
        gradient, weight = 0 if p.grad is None else p.grad, p.detach()
        p.grad = (gradient * weight + 2 * gradient) * weight + 0.01 * weight


def materialize(run):
    def change(named_parameters):
        """Unmodified code for a plain model. A pipeline stage sees only its own part of it."""
        for parameter in named_parameters.values():
            if parameter.grad is not None and parameter.dim() == 2:
                parameter.grad.data *= 0.5
                (0.01 * (parameter @ parameter.T).square().mean()).backward()
            elif parameter.grad is not None:
                parameter.grad = parameter.grad.flip(0)
                parameter.data *= 0.9

    with run.grads.materialize():
        shown = {p: name for name, p in run.job.named_parameters() if p.requires_grad}
        assert shown and all(type(p) is torch.nn.Parameter and p.dtype == torch.float32 for p in shown)
        change({name: p for p, name in shown.items()})
    change(run.parameters)


EDITS = [replace, scale, mask, clip_value, clip_norm, zero, combine, materialize]


def checked(edit, run):
    def apply():
        run.match_absence()
        run.follow_gradients()
        edit(run)
        run.check_gradients()

    return apply


@conforms("gradient", "clipping", depth=0)
def test_edits_reach_the_update(setup, tmp_path, pytestconfig):
    run = Run(setup, clip=CLIP, accumulation=1 if "accumulation" in setup.faults else 2)
    for edit in EDITS:
        # Each step begins from what an edit has left. That the edit was the same one is tried with --long.
        for _ in range(1 + pytestconfig.getoption("--long")):
            run.step(after=checked(edit, run))
    edit_state_and_weights(run, tmp_path)
    run.step(after=checked(edit_gradients, run))


@conforms("gradient", "accumulation", "clipping", "between")
def test_edits_between_micro_batches(setup):
    run = Run(setup, clip=CLIP)
    for edit in (*EDITS[:-1], edit_gradients):
        run.step(between=checked(edit, run), after=run.check_gradients)


@conforms("gradient")
def test_weight_edits_reach_master_and_working_copy(setup):
    run = Run(setup, accumulation=1)
    weights = run.grads.weights
    matrix = next(name for name, p in run.parameters.items() if p.dim() == 2)
    for _ in range(2):  # before the first step, and after one
        start = weights.snapshot()
        value = draw(run.parameters[matrix].shape) / 3
        weights[matrix] = value
        weights.scale_(0.5).add_(start, alpha=0.25).clip_value_(0.6)
        for name, parameter in run.parameters.items():
            old = parameter.detach()
            parameter.data = ((value if name == matrix else old) * 0.5 + 0.25 * old).clamp(-0.6, 0.6)
        run.check_weights()
        run.follow_weights()
        run.step(after=run.check_gradients)  # the gradient is right only if forward used the new weights


@conforms("gradient")
def test_skip_step(setup):
    run = Run(setup, accumulation=1 if "accumulation" in setup.faults else 2)
    run.step()  # now there is momentum
    for from_hook in (False, True):
        before = run.grads.weights.gather()
        handle = run.grads.before_step(lambda grads, now=from_hook: now and grads.skip_step())
        run.step(after=None if from_hook else run.grads.skip_step, skipped=True)
        handle.remove()
        assert all(torch.equal(weight, before[name]) for name, weight in run.grads.weights.items())
        run.step(after=run.check_gradients)  # wrong if the gradient or the optimizer's state had been touched
    assert run.grads.step == 5


@conforms("gradient", "second", "clipping")
def test_two_losses(setup):
    run = Run(setup, accumulation=1, clip=CLIP)
    for _ in range(2):
        run.backward(0)
        first, expected = run.grads.snapshot(), run.expected()
        run.grads.zero_()
        run.optimizer.zero_grad()
        run.backward(1, last=True)
        run.check_gradients()
        assert_all_close(first.gather(), expected, run.tolerance)
        run.grads.add_(first, alpha=-0.5)
        for name, parameter in with_gradient(run).items():
            parameter.grad -= 0.5 * expected[name]
        run.match_absence()
        if run.job.amplifies_rounding:
            run.follow_gradients()
        run.job.step()
        run.finish()


@conforms("gradient", "overflow", depth=0)
def test_overflow_check_sees_edits(setup):
    run = Run(setup, accumulation=1, keep=True)
    grads, name, calls = run.grads, run.grads.names[1], []
    grads.before_step(lambda g: calls.append(g.step))
    only_last = torch.arange(run.parameters[name].numel()).view(run.parameters[name].shape).flip(-1) == 0

    def spoil():
        grads[name] = grads[name].cpu().masked_fill(only_last, math.inf)
        assert grads.stats()[name].nonfinite == 1
        assert grads.norm() == math.inf

    def spoil_and_mend():
        spoil()
        grads.mask_({name: ~only_last})
        run.parameters[name].grad[only_last] = 0

    run.step()
    run.step(after=spoil, skipped=True)
    assert grads.norm() == math.inf, "keep holds the gradient of the skipped step"
    run.step(after=run.check_gradients)  # at the new loss scale
    run.step(after=spoil_and_mend)
    assert calls == [0, 1, 2, 3]


@conforms("gradient", "reduced", "local-edits", where=lambda setup: setup.ranks > 1)
def test_traffic(setup):
    run = Run(setup, accumulation=1)
    grads, count = run.grads, len(run.parameters)

    def after():
        masks = {name: torch.ones(p.shape[-1], dtype=torch.bool) for name, p in run.parameters.items()}
        with traffic() as moved:
            copy = grads.snapshot()
            grads.scale_(1.0).mask_(masks).clip_value_(1e9).zero_().add_(copy).mul_(copy).copy_(copy)
        assert moved.names == []
        for call, collectives, nbytes in [
            (grads.norms, 1, 8 * count),
            (grads.stats, 2, 48 * count),
            (lambda: grads.clip_norm_(1e9), 1, 8 * count),
            (lambda: grads.cosine(copy), 1, 24),
        ]:
            with without_piggybacking(), traffic() as moved:
                call()
            assert (moved.names, moved.nbytes) == (["allreduce_"] * collectives, nbytes)
        with traffic() as moved:
            grads.norms()
        assert moved.names == ["allreduce_"] * GPU
        with traffic() as moved:
            grads.gather()
        assert len(moved.names) <= setup.ranks + 1
        assert moved.nbytes <= 4 * sum(p.numel() for p in run.parameters.values())

    run.step(after=after)


@conforms("gradient")
def test_materialize_after_the_step_and_on_errors(setup):
    run = Run(setup, keep=True, accumulation=1)
    grads, kept = run.grads, {}

    def spoil_everything():
        for _, parameter in run.job.named_parameters():
            if parameter.requires_grad:
                parameter.data.zero_()
                parameter.grad = torch.ones_like(parameter)

    def failing():
        own = [id(p) for _, p in run.job.named_parameters()]
        with pytest.raises(ZeroDivisionError), grads.materialize():
            spoil_everything()
            raise ZeroDivisionError
        assert own == [id(p) for _, p in run.job.named_parameters()]
        kept.update(run.expected())

    run.step(after=failing)
    with pytest.raises(gradtap.PhaseError, match="already stepped"), grads.materialize():
        spoil_everything()
    run.check_weights()
    with grads.materialize():
        for _, parameter in run.job.named_parameters():
            if parameter.requires_grad and parameter.grad is not None:
                parameter.data -= parameter.grad
    for name, parameter in run.parameters.items():
        parameter.data -= 0 if kept[name] is None else kept[name]
    run.check_weights()
    run.follow_weights()
    run.step(after=run.check_gradients)
