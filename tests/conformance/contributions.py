"""Sketches, contributions and the noise scale against one process. They join the run of test_reads.py."""

import pytest
import torch

from gradtap.kernels.sketch import Term, sketches
from gradtap.layout.pieces import Piece
from gradtap.layout.placement import Placement
from tests.harness.run import assert_close


def check_sketch(grads):
    """However the engine has cut the values, their sketch is that of the whole tensors."""
    wholes = {name: value for name, value in grads.gather(device="cpu").items() if value is not None}
    terms = [Term(0, name, Piece(value, Placement(tuple(value.shape)))) for name, value in wholes.items()]
    assert_close(grads.sketch(48, seed=5), sketches(terms, 1, 48, 5, torch.device("cpu"))[0], 1e-5, "the sketch")


def own_gradients(run):
    """By data-parallel rank and micro-batch, the gradient of that batch's loss alone."""
    found = {}
    for rank in range(run.job.data_size):
        for micro in range(run.recipe.accumulation):
            loss = run.job.loss(run.model, run.job.batch((run.steps, micro, rank)))
            gradients = torch.autograd.grad(loss, list(run.parameters.values()), allow_unused=True)
            found[rank, micro] = {n: g for n, g in zip(run.parameters, gradients, strict=True) if g is not None}
    return found


def check_contributions(run):
    """After the last backward. An expert hears from other ranks' batches, so experts are left to the audit."""
    own, accumulation = own_gradients(run), run.recipe.accumulation
    names = [name for name in run.parameters if "expert" not in name]
    vectors = {key: torch.cat([some[n].flatten() for n in names if n in some]).double() for key, some in own.items()}
    chosen, divisor = run.grads.select(*names), 1 if run.job.divides_afterwards else accumulation
    rows = chosen.contributions()
    assert [(row.rank, row.micro_batch) for row in rows] == list(vectors)
    expected = [float(vector.norm()) / divisor for vector in vectors.values()]
    assert [row.norm for row in rows] == pytest.approx(expected, rel=run.tolerance)

    samples = torch.stack(list(vectors.values()))
    noise = float(samples.var(0).sum())
    signal = float(samples.mean(0).square().sum()) - noise / len(samples)
    estimate = chosen.noise_scale(batch_size=2)
    assert estimate.noise == pytest.approx(2 * noise, rel=4 * run.tolerance)
    assert estimate.signal == pytest.approx(signal, abs=4 * run.tolerance * noise)
