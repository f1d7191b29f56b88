"""Each example under several engines, against the same technique in plain torch on one process."""

import os

import pytest
import torch

from examples import adalora, adaptive_clipping, fisher, new_embedding_rows, pcgrad, split_backward
from examples.loop import cross_entropy, tiny_model, tokens_for
from tests.harness.ranks import on_ranks
from tests.harness.run import assert_all_close
from tests.setups import SETUPS  # noqa: F401 - prepares the engines for a CPU

ENGINES = {"main": ["fsdp1", "fsdp2", "zero2", "zero3"], "colossalai": ["colossalai"]}
HERE = ENGINES.get(os.environ.get("GRADTAP_TEST_ENV", "main"), [])
__test__ = bool(HERE)
pytestmark = pytest.mark.parametrize("engine", HERE)


def plainly(steps, treat, weight_decay=0.0):
    """The final weights of the tiny model. `treat(step, model, tokens)` leaves gradients, or returns True to skip."""
    model = tiny_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3, weight_decay=weight_decay)
    for step in range(steps):
        optimizer.zero_grad()
        if treat(step, model, tokens_for(step)) is not True:
            optimizer.step()
    return {name: p.detach() for name, p in model.named_parameters()}


def ordinary(step, model, tokens):
    cross_entropy(model(tokens), tokens).backward()


@on_ranks(3)
def test_new_embedding_rows(engine):
    def treat(step, model, tokens):
        (gradient,) = torch.autograd.grad(cross_entropy(model(tokens), tokens), model.embed.weight)
        model.embed.weight.grad = gradient.index_fill(0, torch.arange(20), 0)

    for decay in (0.0, 0.1):
        moved = (plainly(5, treat, decay)["embed.weight"] - tiny_model().embed.weight.detach()).norm(dim=1)
        found = new_embedding_rows.train(engine, decay)
        assert_all_close(found, {"moved": moved}, 1e-5)
        assert found["moved"][20:].all() and bool(found["moved"][:20].any()) == bool(decay)


@on_ranks(3)
def test_pcgrad(engine):
    conflicts = []

    def treat(step, model, tokens):
        parameters = list(model.parameters())
        a, b = (
            torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters)])
            for loss in pcgrad.losses(model, tokens)
        )
        conflicts.append(a @ b < 0)
        total = (a - (a @ b) / (b @ b) * b) + (b - (a @ b) / (a @ a) * a) if conflicts[-1] else a + b
        for parameter, part in zip(parameters, total.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = part.view_as(parameter)

    assert_all_close(pcgrad.train(engine), plainly(4, treat), 1e-5)
    assert any(conflicts)


@on_ranks(3)
def test_adaptive_clipping(engine):
    def treat(step, model, tokens):
        ordinary(step, model, tokens)
        for p in model.parameters():
            p.grad *= min(1, adaptive_clipping.RATIO * p.detach().norm() / p.grad.norm())
        return step == adaptive_clipping.BAD_STEP

    assert_all_close(adaptive_clipping.train(engine), plainly(6, treat), 1e-5)


@on_ranks(3)
def test_fisher(engine):
    squares = {}

    def treat(step, model, tokens):
        ordinary(step, model, tokens)
        for name, p in model.named_parameters():
            squares[name] = squares.get(name, 0) + p.grad**2 / fisher.STEPS

    weights = plainly(fisher.STEPS, treat)
    assert_all_close(fisher.train(engine), {name: squares[name] * weights[name] ** 2 for name in weights}, 1e-5)


@on_ranks(3)
def test_split_backward(engine):
    assert_all_close(split_backward.train(engine), plainly(4, ordinary), 1e-5)


@on_ranks(3)
def test_adalora_prunes_the_same_ranks(engine):
    """The one process uses PEFT as its documentation does, with the orthogonality term inside its loss."""
    model = adalora.make_model()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0, **adalora.ADAMW)
    for step in range(adalora.STEPS):
        model(input_ids=tokens_for(step), labels=tokens_for(step)).loss.backward()
        optimizer.step()
        model.base_model.update_and_allocate(step)
        optimizer.zero_grad()
    expected = {name: p.detach() for name, p in model.named_parameters() if "lora_E" in name}

    found = adalora.train(engine)
    assert all(torch.equal(found[name].cpu() != 0, expected[name] != 0) for name in expected)
    assert sum(int(values.count_nonzero()) for values in found.values()) == 2 * len(found)
    assert_all_close(found, expected, 1e-4)
