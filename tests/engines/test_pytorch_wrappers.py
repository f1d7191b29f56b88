"""What the conformance suite's loop does not do with `replicate`, DDP and FSDP2. One run of ranks serves all."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import gradtap
from tests.harness.ranks import on_ranks


def layers():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))


def backward(model):
    """The last bias gets 1 on rank 0, and 3 on rank 1."""
    (model(torch.ones(2)).sum() * (1 + 2 * dist.get_rank())).backward()


def replicate_before_and_after_its_first_forward():
    model = replicate(layers())
    gradtap.attach(model).detach()
    backward(model)
    state = replicate.state(model)
    assert "lazy_init" not in vars(state) and "_pre_forward" not in vars(state._ddp)
    grads = gradtap.attach(model)
    backward(model)
    assert grads.local()["1.bias"][0] == 4


def replicate_follows_freezing_until_its_first_forward():
    model = replicate(layers())
    grads = gradtap.attach(model)
    model[0].requires_grad_(False)
    backward(model)
    assert grads["1.bias"] == 2 and grads.names == ["1.weight", "1.bias"]
    model[0].requires_grad_(True)
    with pytest.raises(gradtap.UnsupportedError, match="found frozen"):
        grads.norm()


def a_frozen_part_outside_all_wrappers():
    model = nn.Sequential(nn.Linear(2, 2), DistributedDataParallel(nn.Linear(2, 1)))
    model[0].requires_grad_(False)
    grads = gradtap.attach(model)
    backward(model)
    assert grads["1.bias"] == 2


def the_python_reducer_goes_by_the_moment_of_backward():
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        model = DistributedDataParallel(layers())
    grads = gradtap.attach(model)
    loss = model(torch.ones(2)).sum() * (1 + 2 * dist.get_rank())
    with model.no_sync():
        loss.backward(retain_graph=True)
    assert grads["1.bias"] == 2
    loss.backward()
    assert grads.local()["1.bias"][0] == 4


def what_ddp_refuses():
    model = layers()
    delayed = {
        "delay_all_reduce_named_params": [("0.bias", model[0].bias)],
        "param_to_hook_all_reduce": model[0].weight,
    }
    with pytest.raises(gradtap.UnsupportedError, match=r"delay_all_reduce_named_params.*Let DDP reduce"):
        gradtap.attach(DistributedDataParallel(model, **delayed))
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    split = parallelize_module(nn.Linear(2, 2), mesh["tensor"], ColwiseParallel())
    with pytest.raises(gradtap.UnsupportedError, match=r"DDP around tensor parallelism.*Use fully_shard"):
        gradtap.attach(replicate(split, device_mesh=mesh["data"]))


def a_chunked_loss_calls_one_module_of_an_fsdp2_bundle():
    model, mesh = layers(), init_device_mesh("cpu", (2,))
    fully_shard(list(model), mesh=mesh)
    fully_shard(model, mesh=mesh)
    with torch.no_grad():
        model(torch.ones(2))
    grads = gradtap.attach(model, contributions=True).select("1.bias")
    for chunk in (1, 2):
        model[1].set_requires_gradient_sync(chunk == 2)
        (model[1](torch.ones(2, requires_grad=True)).sum() * (1 + 2 * dist.get_rank())).backward()
        assert grads["1.bias"] == 2 * chunk
    assert [row.norm for row in grads.contributions()] == [1, 1, 3, 3]


def fsdp2_on_one_shard_divides_twice():
    """A fault of the engine, which gradtap shows. Torch 2.16 has mended it."""
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))
    model = fully_shard(layers(), mesh=mesh)
    model.set_gradient_divide_factor(2)
    model.set_force_sum_reduction_for_comms(True)
    grads = gradtap.attach(model)
    backward(model)
    assert grads["1.bias"] == model[1].bias.grad.full_tensor() == (1 + 3) / 2 / (2 if torch.__version__ < "2.16" else 1)


@on_ranks(2)
def test_less_usual_uses():
    replicate_before_and_after_its_first_forward()
    replicate_follows_freezing_until_its_first_forward()
    a_frozen_part_outside_all_wrappers()
    what_ddp_refuses()
    a_chunked_loss_calls_one_module_of_an_fsdp2_bundle()
    fsdp2_on_one_shard_divides_twice()
    the_python_reducer_goes_by_the_moment_of_backward()
