"""Training loops that stray from backward, step, zero_grad. Each gets the right value or a clear error."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import gradtap
from tests.harness.ranks import on_ranks


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def loss_of(model, seed=0):
    seed = 10 * seed + (dist.get_rank() if dist.is_initialized() else 0)
    return model(torch.randn(5, 4, generator=torch.Generator().manual_seed(seed))).square().sum()


def norm_of(model):
    return pytest.approx(float(torch.cat([p.grad.flatten() for p in model.parameters()]).norm()))


@on_ranks(2)
def test_ranks_that_pass_different_snapshots():
    model = DistributedDataParallel(two_layers())
    grads = gradtap.attach(model, sgd(model))
    loss_of(model).backward()
    snapshots = [grads.snapshot(), grads.snapshot().scale_(2)]
    with pytest.raises(gradtap.RankMismatchError):
        grads.add_(snapshots[dist.get_rank()])
    assert snapshots[1].norm() / 2 == norm_of(model)


@on_ranks(0)
def test_two_optimizers():
    model, scaler = two_layers(), torch.amp.GradScaler("cpu")
    first, second = sgd(model[0]), sgd(model[1])
    grads = gradtap.attach(model, second, scaler=scaler)
    scaler.scale(loss_of(model)).backward()
    before = grads.norm()
    scaler.unscale_(first), scaler.unscale_(second)
    assert before == norm_of(model) and grads.select("1").norm() == norm_of(model[1])
    with pytest.raises(gradtap.UnsupportedError, match="another optimizer"):
        grads.norm()
    scaler.step(first)
    grads.before_step(lambda g: g.skip_step())
    with pytest.raises(gradtap.UnsupportedError, match="steps first"):
        scaler.step(second)


@on_ranks(2)
def test_what_ddp_does_not_reduce():
    model = two_layers()
    model[0].requires_grad_(False)
    wrapped = DistributedDataParallel(model)
    model[0].requires_grad_(True)
    with pytest.raises(gradtap.UnsupportedError, match="found frozen"):
        gradtap.attach(wrapped, sgd(wrapped))

    wrapped = DistributedDataParallel(two_layers())
    optimizer = sgd(wrapped)
    grads = gradtap.attach(wrapped, optimizer)
    with wrapped.no_sync():
        loss_of(wrapped).backward()
    with pytest.warns(gradtap.GradtapWarning, match="under no_sync"):
        optimizer.step()

    model = two_layers()
    model.spare = nn.Parameter(torch.ones(1))
    wrapped = DistributedDataParallel(model)
    grads = gradtap.attach(wrapped, sgd(wrapped))
    loss_of(wrapped).backward()
    with pytest.raises(gradtap.PhaseError, match="find_unused_parameters=True"):
        grads.norm()


@on_ranks(2)
def test_a_gradient_that_lies_differently_from_its_parameter():
    mesh, model = init_device_mesh("cpu", (2,)), nn.Module()
    model.weight = nn.Parameter(distribute_tensor(torch.randn(6), mesh, [Replicate()]))
    grads = gradtap.attach(model, sgd(model))
    (distribute_tensor(torch.randn(3, 6), mesh, [Shard(1)]) * model.weight).square().sum().full_tensor().backward()
    gradient, weight = model.weight.grad.full_tensor(), model.weight.detach().full_tensor()
    assert model.weight.grad.placements == (Shard(0),)
    assert grads.weights.dot(grads) == pytest.approx(float(gradient @ weight))
    grads.add_(grads.weights)
    torch.testing.assert_close(model.weight.grad.full_tensor(), gradient + weight)


@on_ranks(0)
def test_a_step_on_a_dropped_batch():
    model, seen = two_layers(), []
    optimizer = sgd(model)
    gradtap.attach(model, optimizer).before_step(lambda grads: seen.append(grads.norm()))
    loss_of(model).backward()
    optimizer.zero_grad()
    optimizer.step()
    assert seen == [0]


@on_ranks(0)
def test_gradients_assigned_by_hand_replace_what_was_kept():
    model = two_layers()
    optimizer = sgd(model)
    grads = gradtap.attach(model, optimizer, keep=True)
    for seed in range(2):
        found = torch.autograd.grad(loss_of(model, seed), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), found, strict=True):
            parameter.grad = gradient
        assert grads.norm() == norm_of(model)
        optimizer.step()
        with pytest.raises(gradtap.PhaseError):
            grads.zero_()


@on_ranks(0)
def test_parameters_added_after_attaching():
    model = two_layers()
    optimizer = sgd(model)
    grads = gradtap.attach(model, optimizer)
    optimizer.add_param_group({"params": model.append(nn.Linear(3, 3))[2].parameters()})
    loss_of(model).backward()
    with pytest.raises(gradtap.UnsupportedError, match="attach again"):
        grads.norm()


@on_ranks(2)
def test_fsdp2_does_not_keep_a_discarded_optimizer():
    model = fully_shard(two_layers(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = sgd(model)
    gradtap.attach(model, optimizer)
    loss_of(model).backward()
    alive = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert alive() is None
    loss_of(model).backward()


@on_ranks(0)
def test_keep_tells_why_it_holds_nothing():
    model, scaler = two_layers(), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)
    grads = gradtap.attach(model, optimizer, keep=True)
    scaler.scale(loss_of(model)).backward()
    scaler.step(optimizer)
    with pytest.raises(gradtap.GradtapError, match="scaler=scaler"):
        grads.norm()


@on_ranks(0)
def test_a_snapshot_from_inference_mode_can_be_edited():
    model = two_layers()
    weights = gradtap.attach(model, sgd(model)).weights
    with torch.inference_mode():
        snapshot = weights.snapshot()
    assert snapshot.scale_(0.5).norm() == pytest.approx(weights.norm() / 2)


@on_ranks(1)
def test_an_unsynced_fsdp2_gradient_on_one_rank():
    model, plain = fully_shard(two_layers(), mesh=init_device_mesh("cpu", (1,))), two_layers()
    grads = gradtap.attach(model, sgd(model))
    plain.load_state_dict(grads.weights.gather())
    model.set_requires_gradient_sync(False)
    loss_of(model).backward(), loss_of(plain).backward()
    grads.copy_(grads.snapshot().scale_(0.5)).add_(grads)
    assert grads.norm() == norm_of(plain)
