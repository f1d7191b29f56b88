"""Every parameter that is stepped is covered: in several modules, in none, and on ranks with no wrapper."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import gradtap
import tests.setups.deepspeed  # noqa: F401 - imports, once, what each rank would
from gallery.common import deepspeed_engine
from tests.harness.ranks import on_ranks
from tests.harness.run import assert_all_close


class Trained:
    """A body, a head and a bare temperature, beside the same in one process."""

    def __init__(self, wrap_body=lambda module: module, wrap_head=lambda module: module):
        torch.manual_seed(0)
        parts = [nn.Linear(4, 6), nn.Linear(6, 2), nn.Parameter(torch.tensor([2.0]))]
        self.plain, self.inputs = copy.deepcopy(parts), torch.randn(6, 4)
        self.body, self.head, self.temperature = wrap_body(parts[0]), wrap_head(parts[1]), parts[2]
        self.optimizer = torch.optim.SGD(parameters(self.body, self.head, self.temperature), 0.1)

    def backward(self, names):
        """Returns the gradient of one process."""
        own = self.inputs.chunk(dist.get_world_size())[dist.get_rank()] if dist.is_initialized() else self.inputs
        loss_of(own, self.body, self.head, self.temperature).backward()
        found = torch.autograd.grad(loss_of(self.inputs, *self.plain), parameters(*self.plain))
        return dict(zip(names, found, strict=True))


def parameters(body, head, temperature):
    return [*body.parameters(), *head.parameters(), temperature]


def loss_of(inputs, body, head, temperature):
    return (head(body(inputs).tanh()) * temperature).square().mean()


NAMED = ["body.weight", "body.bias", "head.weight", "head.bias", "optimizer.group0.4"]


@pytest.mark.quick
@on_ranks(0)
def test_what_no_given_module_holds_is_read_and_clipped():
    job = Trained()
    grads = gradtap.attach(job.body, job.optimizer)
    assert grads.names == ["weight", "bias", "optimizer.group0.2", "optimizer.group0.3", "optimizer.group0.4"]
    true = job.backward(grads.names)
    assert_all_close(grads.gather(), true, 1e-6)
    grads.clip_norm_(0.01)
    stepped = parameters(job.body, job.head, job.temperature)
    assert float(torch.cat([p.grad.flatten() for p in stepped]).norm()) == pytest.approx(0.01, rel=1e-4)

    job.optimizer.step()
    job.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(gradtap.UnsupportedError, match=r"from outside the model \(group1\.0\).*attach again"):
        grads.weights.norm()
    gradtap.attach(job.body, job.optimizer)
    assert (grads.names[-1], grads.step) == ("optimizer.group1.0", 1)


@pytest.mark.quick
@on_ranks(0)
def test_a_dict_of_modules():
    job, calls = Trained(), []
    for _ in range(2):
        grads = gradtap.attach({"body": job.body, "head": job.head}, job.optimizer)
    grads.after_backward(calls.append)
    assert len(job.temperature._backward_hooks) == 1
    true = job.backward(NAMED)
    assert_all_close(grads.gather(), true, 1e-6)
    assert len(calls) == 1 and grads.select(job.head).names == NAMED[2:4]
    for wrong in {"temperature": job.temperature}, {0: job.body}:
        with pytest.raises(ValueError, match="maps names to modules"):
            gradtap.attach(wrong, job.optimizer)


@on_ranks(3)
def test_each_module_has_its_own_wrapper_or_none():
    for wraps in [(DistributedDataParallel,) * 2, (fully_shard, DistributedDataParallel), (fully_shard,), ()]:
        for is_named in True, False:
            job = Trained(*wraps)
            grads = gradtap.attach({"body": job.body, "head": job.head} if is_named else job.body, job.optimizer)
            assert grads.names == NAMED or (not is_named and grads.names[-1] == NAMED[-1])
            true = job.backward(grads.names)
            assert_all_close(grads.gather(), true, 1e-6)

            seen = []
            grads.before_step(lambda g, seen=seen: seen.append(g.gather()))
            with pytest.raises(gradtap.UnsupportedError, match=r"its own gradient.*no wrapper reduces"):
                job.optimizer.step()
            for parameter in parameters(job.body, job.head, job.temperature)[2 * len(wraps) :]:
                dist.all_reduce(parameter.grad.div_(3))
            job.optimizer.step()
            assert_all_close(seen[0], true, 1e-6)


@on_ranks(3)
def test_an_optimizer_that_reduces_by_itself_and_one_that_stops():
    class Averaging(torch.optim.Optimizer):
        averages = True

        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                gradient = parameter.grad / 3
                if self.averages:
                    dist.all_reduce(gradient)
                parameter -= 0.1 * gradient

    job, seen = Trained(), []
    optimizer = Averaging(parameters(job.body, job.head, job.temperature), {})
    grads = gradtap.attach({"body": job.body, "head": job.head}, optimizer)
    grads.before_step(lambda g: seen.append(g.gather()))
    for step in range(3):
        optimizer.averages, true = step < 2, job.backward(NAMED)
        optimizer.step()
        optimizer.zero_grad()
        assert_all_close(seen[step], true, 1e-6)
        torch._foreach_sub_([p.data for p in parameters(*job.plain)], list(true.values()), alpha=0.1)
    job.backward(NAMED)
    with pytest.raises(gradtap.UnsupportedError, match="its own gradient"):
        optimizer.step()


@on_ranks(2)
def test_a_parameter_that_is_replaced_or_resized_after_sharding():
    def fsdp1(use_orig_params):
        return functools.partial(
            FullyShardedDataParallel, use_orig_params=use_orig_params, device_id=torch.device("cpu")
        )

    def replace(layer):
        layer.weight = nn.Parameter(torch.ones(5, 4))

    def resize(layer):
        larger = torch.ones(5, 4)
        is_dtensor = isinstance(layer.weight, DTensor)
        layer.weight.data = distribute_tensor(larger, layer.weight.device_mesh, [Shard(0)]) if is_dtensor else larger

    wrappers = fully_shard, functools.partial(deepspeed_engine, stage=3), fsdp1(True)
    for wrap, change in [*itertools.product(wrappers, (replace, resize)), (fsdp1(False), replace)]:
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
        grads = gradtap.attach(wrap(model))
        assert grads.weights.norm() > 0
        change(model[1])
        with pytest.raises(gradtap.UnsupportedError, match=r"replacing or resizing '1\.weight'"):
            grads.weights.norm()
