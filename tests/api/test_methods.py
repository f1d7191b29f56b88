"""The examples of research methods under ZeRO-3 and FSDP2, against each method in plain torch on one process."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from examples import galore, muon, rank_samples, reset_moments, sam, top_k
from examples.loop import cross_entropy, tiny_model, tokens_for
from tests.harness.ranks import on_ranks
from tests.harness.run import assert_all_close
from tests.setups import SETUPS  # noqa: F401 - prepares the engines for a CPU


def backward(model, step):
    model.zero_grad()
    cross_entropy(model(tokens_for(step)), tokens_for(step)).backward()


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.05, eps=1e-3)


def assert_same_training(found, model, tolerance=1e-4):
    """What counts is how far each weight has moved, which is far less than the weight."""
    start = tiny_model().state_dict()
    moves = [{name: some[name].cpu() - start[name] for name in start} for some in (found, model.state_dict())]
    assert_all_close(*moves, tolerance)


def check_galore(engine):
    """Torch's own Adam steps a tensor in the subspace, and the weight follows that step."""
    model, bases = tiny_model(), {}
    small = {p: torch.zeros(galore.RANK, p.shape[1]) if p.dim() == 2 else p for p in model.parameters()}
    optimizer = torch.optim.Adam(small.values(), lr=galore.LR, eps=1e-3)
    matrices = [p for p in small if p.dim() == 2]
    for step in range(galore.STEPS):
        backward(model, step)
        for p in matrices:
            if step % galore.REFRESH == 0:
                basis = torch.linalg.svd(p.grad).U[:, : galore.RANK]
                bases[p] = basis * basis.pow(3).sum(0).sign()
            small[p].zero_().grad = bases[p].T @ p.grad
        optimizer.step()
        for p in matrices:
            p.data += bases[p] @ small[p]
    assert_same_training(galore.train(engine), model)


def check_muon(engine):
    """Torch's own SGD gives the Nesterov momentum, and the iteration is done on the singular values."""
    model = tiny_model()
    momenta = {p: torch.zeros_like(p) for p in model.parameters() if p.dim() == 2}
    nesterov = torch.optim.SGD(momenta.values(), lr=1, momentum=muon.MOMENTUM, nesterov=True)
    for step in range(muon.STEPS):
        backward(model, step)
        for p, direction in momenta.items():
            direction.zero_().grad = -p.grad
        nesterov.step()
        for p, direction in momenta.items():
            u, s, vh = torch.linalg.svd(direction.double() / direction.norm(), full_matrices=False)
            for _ in range(5):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            p.grad = (u * s @ vh).float() * max(1, p.shape[0] / p.shape[1]) ** 0.5
        for p in model.parameters():
            p.data -= muon.LR * p.grad
    assert_same_training(muon.train(engine), model)


def check_top_k(engine):
    model = tiny_model()
    optimizer = adam(model.parameters())
    for step in range(top_k.STEPS):
        backward(model, step)
        magnitudes = parameters_to_vector(p.grad for p in model.parameters()).abs()
        least = magnitudes.topk(int(top_k.KEPT * (len(magnitudes) - 1)) + 1).values[-1]
        for p in model.parameters():
            p.grad[p.grad.abs() < least] = 0
        optimizer.step()
    assert_same_training(top_k.train(engine), model)


def check_sam(engine):
    model, uphill = tiny_model(), tiny_model()
    optimizer = adam(model.parameters())
    for step in range(sam.STEPS):
        backward(model, step)
        norm = parameters_to_vector(p.grad for p in model.parameters()).norm()
        uphill.load_state_dict({name: p + sam.RADIUS * p.grad / norm for name, p in model.named_parameters()})
        backward(uphill, step)
        for p, other in zip(model.parameters(), uphill.parameters(), strict=True):
            p.grad = other.grad
        optimizer.step()
    assert_same_training(sam.train(engine), model)


def check_reset_moments(engine):
    model = tiny_model()
    optimizer = adam(model.parameters())
    for step in range(reset_moments.STEPS):
        for p in model.hidden.parameters() if step == reset_moments.RESET_AT else ():
            optimizer.state[p]["exp_avg"].zero_()
            optimizer.state[p]["exp_avg_sq"].zero_()
        backward(model, step)
        optimizer.step()
    assert_same_training(reset_moments.train(engine), model)


def check_rank_samples(engine):
    model, (samples, query) = tiny_model(), rank_samples.samples_and_query()

    def gradient(tokens):
        return parameters_to_vector(torch.autograd.grad(cross_entropy(model(tokens), tokens), model.parameters()))

    rows, wanted = torch.stack([gradient(sample[None]) for sample in samples]), gradient(query[None])
    found, exact = rank_samples.train(engine).cpu(), rows @ wanted
    deviations = rows.norm(dim=1) * wanted.norm() * (2 / rank_samples.SIZE) ** 0.5
    assert ((found - exact).abs() < 3 * deviations).all()
    assert found.argmax() == exact.argmax() == 7


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
@on_ranks(3)
def test_the_methods(engine):
    """They share one start of the ranks, which takes longer than any of them."""
    for check in (check_galore, check_muon, check_top_k, check_sam, check_reset_moments, check_rank_samples):
        check(engine)
