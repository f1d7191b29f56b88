"""The research calls at the edges of their arithmetic, on bad arguments, and in what they send."""

import copy
import math
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradtap
from gradtap.ops import gather
from tests.conformance.research import mixed, slice_norms_of
from tests.harness.ranks import on_ranks, run_on_ranks
from tests.harness.run import Run, assert_all_close, assert_close
from tests.harness.traffic import traffic, without_piggybacking
from tests.setups import named

alone = on_ranks(0)


def holding(*values, sharded=False):
    """The weights of a model whose parameters, "0", "1" and so on, have these values."""
    model = nn.Module()
    for at, value in enumerate(values):
        model.register_parameter(str(at), nn.Parameter(value.clone()))
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return gradtap.attach(model).weights


def awkward():
    """Squares that leave fp32's range, rows that are long or zero, 16 bits, another memory format, and a scalar."""
    sparse = torch.randn(40, 9) * (torch.arange(40) % 3 == 0)[:, None]
    wide = torch.randn(6, 5) * torch.tensor([1e-30, 1e-22, 1, 1e25, 0, 1e-8])[:, None]
    pixels = torch.randn(4, 3, 5, 2).to(memory_format=torch.channels_last)
    long = torch.full((2, 300_001), 0.1)
    return [sparse, wide, pixels, long, torch.randn(3, 70, 80), torch.randn(33, 7).bfloat16(), torch.tensor(-3.0)]


@pytest.mark.quick
@alone
def test_slice_norms_keep_their_digits():
    values = awkward()
    weights = holding(*values, torch.zeros(0, 3))
    for dim in (0, -1):
        *found, empty = weights.slice_norms(dim).values()
        assert empty.tolist() == [0] * (3 if dim else 0)
        for norms, value in zip(found, values, strict=True):
            torch.testing.assert_close(norms, slice_norms_of(value, dim).float(), rtol=1e-6, atol=0)
    assert_close(weights.select("4").slice_norms(1)["4"], slice_norms_of(values[4], 1), 1e-6)
    assert holding(torch.ones(2, 2).double()).slice_norms()["0"].dtype == torch.float64
    with pytest.raises(ValueError, match=r"'6' has the shape \(\), and so no dimension 1"):
        weights.slice_norms(1)
    with pytest.raises(ValueError, match="whole number"):
        weights.slice_norms(0.5)


@pytest.mark.quick
@alone
def test_dots_and_cosines_keep_their_digits():
    values = [*awkward(), torch.full((9,), 1e-25)]
    weights = holding(*values)
    other = weights.snapshot().transform_(lambda _, value: value + value.flatten().flip(0).view_as(value) / 2)
    pairs = {str(at): (value.double().flatten(), other[str(at)].double().flatten()) for at, value in enumerate(values)}
    assert weights.dots(other) == pytest.approx({name: float(a @ b) for name, (a, b) in pairs.items()}, 1e-6, abs=0)
    cosines = {name: float(a @ b / a.norm() / b.norm()) for name, (a, b) in pairs.items()}
    assert weights.cosines(other) == pytest.approx(cosines, abs=1e-6)
    some = weights.select("0", "2", "4")
    assert some.dots(other, by=lambda _: "all") == pytest.approx({"all": some.dot(other)})
    assert some.cosines(other, by=lambda _: "all") == pytest.approx({"all": some.cosine(other)})
    assert set(weights.cosines(other.zero_()).values()) == {0}
    with pytest.raises(ValueError, match="not dict"):
        weights.dots({})
    with pytest.raises(ValueError, match="by='layers' is not known"):
        weights.dots(other, by="layers")


@pytest.mark.quick
@alone
def test_quantiles_are_exact():
    close = 1 + torch.arange(50) * 2.0**-23
    for values in (awkward(), [close, -close], [torch.randn(999).double() * 1e-200], [torch.tensor([1e-42, -0.0])]):
        weights, ordered = holding(*values), torch.cat([v.flatten().double() for v in values]).abs().sort().values
        for q in (0, 1e-4, 0.01, 0.37, 0.5, 0.9999, 1):
            assert weights.quantile(q) == pytest.approx(float(ordered.quantile(q)), rel=1e-14, abs=0)
    assert [holding(torch.tensor([1, 2, -math.inf])).quantile(q) for q in (0.5, 0.75, 1)] == [2, math.inf, math.inf]
    assert math.isnan(holding(torch.tensor([1, 2, -math.nan])).quantile(0))
    for bad in (-0.1, 99, math.nan, "half"):
        with pytest.raises(ValueError, match="q must be"):
            weights.quantile(bad)
    with pytest.raises(ValueError, match="no values"):
        holding(torch.zeros(0)).quantile(0.5)


@pytest.mark.quick
@alone
def test_apply_takes_only_elementwise_functions():
    values = awkward()
    weights = holding(*values)
    before = weights.gather()
    for fn, message in [
        (lambda x: x / x.norm(), "elementwise"),
        (lambda x: x.cumsum(0), "elementwise"),
        (lambda x: x + torch.randn_like(x), "elementwise"),
        (lambda x: x.sum(), r"returned torch.float32 of shape \(\)"),
        (lambda x: None, "returned None"),
        (2.0, "takes a function"),
    ]:
        with pytest.raises(ValueError, match=message):
            weights.apply_(fn)
    with pytest.raises(TypeError):
        weights.apply_(lambda x: x, weights)
    torch.testing.assert_close(weights.gather(), before, rtol=0, atol=0)
    ones, twos = (weights.snapshot().apply_(lambda x, k=k: torch.full_like(x, k)) for k in (1, 2))
    weights.apply_(lambda x, a, b: x.mul_(a.neg_() * b), ones, twos)
    torch.testing.assert_close(weights.gather(), {name: -2 * value for name, value in before.items()}, rtol=0, atol=0)
    assert ones.stats(by=lambda _: "all")["all"].min == 1, "the function gets copies"


@pytest.mark.quick
@alone
def test_a_snapshot_masks_the_parameters_that_it_has():
    weights = holding(torch.tensor([1.0, math.nan, 3.0]), torch.ones(2))
    mask = weights.select("0").snapshot().apply_(lambda x: x > 2)
    weights.mask_(mask)
    assert [value.tolist() for value in weights.gather().values()] == [[0, 0, 3], [1, 1]]
    with pytest.raises(ValueError, match="none of this selection's"):
        weights.select("1").mask_(mask)


def test_noise_is_gaussian_and_the_same_on_any_number_of_ranks():
    def draw():
        weights = holding(torch.zeros(700, 601), torch.zeros(700, 601), sharded=dist.is_initialized())
        state = torch.get_rng_state()
        first = weights.add_noise_(2.0, seed=1).gather()
        again = weights.zero_().add_noise_(2.0, seed=2)["0"]
        assert torch.equal(state, torch.get_rng_state())
        for std, seed in ((-1, 0), (math.inf, 0), (1, 0.5)):
            with pytest.raises(ValueError, match="must be"):
                weights.add_noise_(std, seed)
        return torch.stack([*first.values(), again]).flatten(1).numpy()

    noise = torch.from_numpy(run_on_ranks(draw, 0)[0])
    assert torch.equal(noise, torch.from_numpy(run_on_ranks(draw, 3)[2]))
    error = 4 / noise.shape[1] ** 0.5
    shifted = [noise[0].roll(1), noise[0].roll(601)]
    torch.testing.assert_close(torch.stack([*noise, *shifted]).cov() / 4, torch.eye(5), rtol=0, atol=1.5 * error)
    uniform = torch.special.ndtr(noise[0].double() / 2).sort().values
    assert (uniform - torch.linspace(0, 1, len(uniform))).abs().max() < error / 2 and noise.abs().max() > 8


@pytest.mark.parametrize("engine", ["zero3-fp16", "zero2"])
@on_ranks(3)
def test_transform_in_many_rounds(engine):
    gather.BUCKET_BYTES = 250
    run = Run(named(engine), accumulation=1)
    run.backward(0)
    grads, seen, room = run.grads, [], torch.empty(100)

    def remembering(name, value):
        seen.append((name, value, value.clone()))
        return room[: value.numel()].view_as(value).copy_(mixed(name, value))

    def names_by_rank():
        dist.all_gather_object(everyone := [None] * 3, {name: value.numel() for name, value, _ in seen})
        assert all(torch.equal(kept, given) for _, kept, given in seen), "what fn keeps is its own"
        seen.clear()
        return everyone

    expected = {name: mixed(name, value) for name, value in grads.items()}
    assert_all_close(grads.transform_(remembering).gather(), expected, 1e-3)
    owners = names_by_rank()
    assert sorted(name for some in owners for name in some) == sorted(grads.names)
    loads = [sum(some.values()) for some in owners]
    assert max(loads) - min(loads) <= 0.02 * sum(loads)
    grads.weights.select("*.bias").transform_(remembering)
    assert names_by_rank() == [{name: size for name, size in some.items() if "bias" in name} for some in owners]


@on_ranks(2)
def test_a_function_that_fails_on_one_rank_stops_all():
    rank, weights = dist.get_rank(), holding(torch.arange(8.0).view(4, 2), torch.ones(8), sharded=True)
    before = weights.gather()
    with pytest.raises(gradtap.GradtapError if rank == 0 else ZeroDivisionError, match="division by zero"):
        weights.transform_(lambda name, value: value * (2 / (name == "0")))
    for bad in (lambda _, value: None, lambda _, value: value.flatten()):
        with pytest.raises(ValueError, match=r"must return a tensor of the shape \(4, 2\)"):
            weights.select("0").transform_(bad)
    with pytest.raises(gradtap.RankMismatchError):
        weights.apply_(lambda x: x * rank)
    for call in (weights.quantile, weights.slice_norms, lambda seed: weights.add_noise_(1.0, seed)):
        with pytest.raises(gradtap.RankMismatchError):
            call(rank)
    assert_all_close(weights.gather(), before, 0)
    with pytest.raises(gradtap.GradtapError if rank == 0 else ZeroDivisionError, match="division by zero"):
        weights.apply_(lambda x: x * (1 / (5 not in x)))
    assert weights.norm() > 0


@on_ranks(2)
def test_no_tensor_moves_and_counts_do_not_depend_on_the_number_of_parameters():
    counts = []
    for layers in (2, 50):
        weights = holding(*torch.randn(layers, 4, 64), sharded=True)
        other = weights.snapshot()
        with traffic() as moved:
            weights.apply_(torch.add, other).add_noise_(0.1, 0).mask_(other)
        assert moved.names == []
        counts.append([])
        for call, arguments, nbytes in [
            (weights.slice_norms, (), 8 * 4 * layers),
            (weights.dots, (other,), 8 * layers),
            (weights.cosines, (other,), 24 * layers),
            (weights.quantile, (1.0,), 2 * 8 * 2**16),
        ]:
            with without_piggybacking(), traffic() as moved:
                call(*arguments)
            counts[-1].append(len(moved.names))
            assert set(moved.names) == {"allreduce_"} and moved.nbytes == nbytes
        with traffic() as moved:
            weights.transform_(mixed)
        assert sorted(moved.names) == ["alltoall_base_"] * 2 + ["recv_"] * 2 + ["send"] * 2
    assert counts == [[1, 1, 1, 2]] * 2


@on_ranks(3)
def test_each_rank_reads_its_own_part_of_a_file(tmp_path):
    values, path = [torch.randn(900, 1000), torch.randn(2)], tmp_path / "weights"
    weights = holding(*values, sharded=True)
    weights.save(path)
    saved, read, preadv = gradtap.load(path), [], os.preadv
    weights.zero_().save(path)  # What was loaded stays what it was.
    os.preadv = lambda *arguments: read.append(preadv(*arguments)) or read[-1]
    with traffic() as moved:
        weights.copy_(saved)
    assert moved.names == [] and sum(read) == 4 * (300_000 + (dist.get_rank() < 2))
    assert_all_close(weights.gather(), {"0": values[0], "1": values[1]}, 0)

    for other, error, message in [
        (holding(values[0], torch.ones(3), sharded=True), ValueError, r"'1' in the shape \(2,\)"),
        (holding(*values, torch.ones(3), sharded=True), KeyError, "no parameter called '2'"),
    ]:
        norm = other.scale_(2).norm()
        with pytest.raises(error, match=message):
            other.copy_(saved)
        assert other.norm() == norm
    latest = gradtap.load(path)
    dist.barrier()
    os.truncate(path, 1000)
    with pytest.raises(ValueError, match="changed in size"):
        weights.copy_(latest)


@pytest.mark.quick
@alone
def test_saved_gradients_come_back_with_their_absences(tmp_path):
    run = Run(named("plain-scaler-fused"), accumulation=1)
    run.backward(0)
    grads, before = run.grads, run.grads.gather()
    grads.save(tmp_path / "gradients")
    grads.zero_()["unused.bias"] = torch.ones(3)
    assert_all_close(after := grads.copy_(gradtap.load(tmp_path / "gradients")).gather(), before, 0)
    assert after["unused.weight"] is None and after["unused.bias"].tolist() == [0, 0, 0]


@on_ranks(2)
def test_a_kept_stand_in_works_in_later_blocks_and_raises_outside():
    run = Run(named("fsdp2"), accumulation=1, unused=False)
    grads, plain = run.grads, copy.deepcopy(run.model)
    with grads.weights.materialize():
        kept = {name: p for name, p in run.job.model.named_parameters() if p.requires_grad}
        memory = weakref.ref(kept["embed.weight"].untyped_storage())
    assert memory() is None
    mine, theirs = (torch.optim.SGD(some, lr=0.5, momentum=0.9) for some in (kept.values(), run.parameters.values()))
    for _ in range(3):
        run.backward(0)
        with grads.materialize():
            mine.step()
        theirs.step()
        grads.skip_step()
        run.job.step()
        run.finish(skipped=True, check=False)
        run.check_weights()
    assert not torch.equal(plain.gain, run.model.gain)

    gain = kept["gain"]
    assert gain.shape == (1,) and "outside materialize()" in repr(gain) and mine.state_dict()["state"]
    for use in (mine.step, gain.clone, lambda: gain.grad, lambda: gain.data, lambda: torch.cat([gain, torch.ones(1)])):
        with pytest.raises(gradtap.PhaseError, match="stand-in from an earlier"):
            use()
    with pytest.raises(gradtap.PhaseError, match="stand-in"), grads.select("embed").weights.materialize():
        gain.data.zero_()
    with torch.inference_mode(), grads.weights.materialize():
        assert torch.equal(run.job.model.gain, grads.weights["gain"])
    with grads.weights.materialize():
        assert run.job.model.gain is gain
