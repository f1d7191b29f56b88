"""Sketches, contributions and the noise scale: their statistics, large tensors, and their errors."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradtap
from gradtap.kernels.sketch import _NARROW, Term, sketches
from gradtap.layout.axes import Axis
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement
from tests.harness.ranks import on_ranks
from tests.harness.run import assert_close

alone = on_ranks(0)
ROWS, WIDTH = _NARROW
TILE = ROWS * WIDTH


def sketch_of(*pieces, size=64, seed=0, name="weight"):
    whole = [piece if isinstance(piece, Piece) else Piece(piece, Placement(tuple(piece.shape))) for piece in pieces]
    return sketches([Term(0, name, piece) for piece in whole], 1, size, seed, torch.device("cpu"))[0]


def patterns():
    """Vectors of several tiles. The regular ones would cancel or pile up if signs or counters repeated."""
    numel = 2 * TILE + 5000
    column, worst = ((torch.arange(numel) % stride == 7).float() for stride in (512, WIDTH))
    return torch.randn(numel), torch.ones(numel), column, worst


@alone
def test_inner_products_are_unbiased_and_have_the_promised_error():
    """The last pattern lies in one column of the tiles. It is unbiased too, but a larger sketch does not help it."""
    size, seeds = 64, range(60)
    vectors = torch.stack([vector / vector.norm() for vector in patterns()])
    vectors[0] = (vectors[0] + vectors[1]) / 2**0.5
    exact = (vectors @ vectors.T).double()
    found = [torch.stack([sketch_of(vector, size=size, seed=seed) for vector in vectors]) for seed in seeds]
    errors = torch.stack([some @ some.T - exact for some in found])
    deviation = ((exact.diag().outer(exact.diag()) + exact**2) / size).sqrt()  # That of an ideal count sketch.
    assert (errors.mean(0).abs() < 3.5 * errors.std(0) / len(seeds) ** 0.5).all()
    ratios = (errors.std(0) / deviation)[:3, :3]
    assert ratios.max() < 1.35 and ratios.min() > 0.65


@alone
def test_a_sketch_is_linear_and_depends_on_name_and_seed():
    a, b, *_ = patterns()
    assert_close(sketch_of(2 * a - b), 2 * sketch_of(a) - sketch_of(b), 1e-5)
    first = sketch_of(a, size=4096)
    for other in (sketch_of(a, size=4096, seed=1), sketch_of(a, size=4096, name="bias")):
        assert abs(torch.cosine_similarity(first, other, dim=0)) < 4 / 64
    for position in (0, WIDTH - 1, TILE - 1, TILE, 2 * TILE + 4999):
        assert sketch_of((torch.arange(len(a)) == position).float()).abs().sort().values[-2:].tolist() == [0, 1]


@alone
def test_a_sketch_of_many_tiles_does_not_depend_on_how_they_are_cut():
    full = torch.randn(3, 251, 401).bfloat16().float()
    whole, axes = Placement(tuple(full.shape)), [Axis("any", (0, 1, 2), index) for index in range(3)]
    columns = [whole.sliced(2, [(134 * axis.index, 134 * (axis.index + 1))], axis) for axis in axes]
    for cuts in (
        [whole.sharded(axis) for axis in axes],
        [whole.sharded(axis, chunk=TILE + 1, offset=17) for axis in axes],
        columns,
        [column.sharded(axis) for column in columns for axis in axes],
    ):
        pieces = [Piece(cut.take(full).bfloat16() * 128, cut, 128.0) for cut in cuts]
        assert_close(sketch_of(*pieces), sketch_of(full), 1e-5)


def linear(inputs=3, **options):
    model = nn.Linear(inputs, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    return model, optimizer, gradtap.attach(model, optimizer, **options)


@alone
def test_the_errors_of_a_sketch():
    model, _, grads = linear()
    with pytest.raises(gradtap.PhaseError, match="no backward yet"):
        grads.sketch(8)
    model(torch.ones(3)).sum().backward()
    for size, seed in ((0, 0), (2**24 + 1, 0), (8.0, 0), (True, 0), (8, "seed"), (8, 0.5)):
        with pytest.raises(ValueError, match="must be a whole number"):
            grads.sketch(size, seed)
    state = torch.get_rng_state()
    assert grads.sketch(1).shape == (1,) and grads.sketch(9, seed=-(2**70)).dtype == torch.float32
    assert torch.equal(state, torch.get_rng_state())
    grads["weight"] = torch.tensor([[0, math.nan, 0]])
    assert grads.sketch(8).isnan().any()


@alone
def test_the_noise_scale_is_unbiased():
    """A sample's gradient is the sample, so its mean and covariance are known."""
    width, batch, micro_batches, steps = 50, 4, 3, 300
    model, optimizer, grads = linear(width, contributions=True)
    estimates = []
    for _ in range(steps):
        for samples in 0.5 + 2 * torch.randn(micro_batches, batch, width):
            (model(samples).mean() / micro_batches).backward()
        estimates.append(grads.noise_scale(batch))
        optimizer.step()
        optimizer.zero_grad()
    for field, true in (("signal", width * 0.5**2), ("noise", width * 2**2)):
        values = torch.tensor([getattr(estimate, field) for estimate in estimates])
        error = values.std() / steps**0.5
        assert abs(values.mean() - true) < 3.5 * error < 0.1 * true
    assert estimates[0].scale == estimates[0].noise / estimates[0].signal


@alone
def test_contributions_of_a_large_tensor_are_exact_and_ignore_edits():
    model, _, grads = linear(2 * TILE + 11, contributions=True)
    samples = torch.randn(3, model.in_features) * torch.tensor([[1.0], [1e-25], [1e20]])
    for sample in samples:
        model(sample).sum().backward()
        grads.scale_(0.5)
    rows = grads.contributions()
    assert [(row.rank, row.micro_batch) for row in rows] == [(0, 0), (0, 1), (0, 2)]
    assert [row.norm for row in rows] == pytest.approx(samples.double().norm(dim=1).tolist(), rel=1e-6, abs=0)
    assert str(rows).splitlines()[0].split() == ["rank", "micro_batch", "norm"]


@alone
def test_the_errors_of_contributions_and_the_noise_scale():
    model, optimizer, grads = linear()
    model(torch.ones(3)).sum().backward()
    for call in (grads.contributions, lambda: grads.noise_scale(1)):
        with pytest.raises(ValueError, match="contributions=True"):
            call()
    gradtap.attach(model, optimizer, contributions=True)
    with pytest.raises(gradtap.PhaseError, match="before the step's first backward"):
        grads.contributions()
    optimizer.step()
    optimizer.zero_grad()
    with pytest.raises(gradtap.PhaseError, match="already stepped"):
        grads.contributions()
    model(torch.ones(3)).sum().backward()
    with pytest.raises(ValueError, match="at least two contributions"):
        grads.noise_scale(1)
    for size in (0, -1, math.inf, "4"):
        with pytest.raises(ValueError, match="batch_size must be"):
            grads.noise_scale(size)
    for other in (grads.weights, grads.snapshot()):
        with pytest.raises(ValueError, match="belong to the engine's gradients"):
            other.contributions()


@on_ranks(2)
def test_ranks_must_sketch_alike():
    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 1))
    weights = gradtap.attach(model).weights
    for size, seed in ((8 + dist.get_rank(), 0), (8, 2**60 + dist.get_rank())):
        with pytest.raises(gradtap.RankMismatchError):
            weights.sketch(size, seed)
