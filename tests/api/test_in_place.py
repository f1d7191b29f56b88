"""Layers that add their weight's gradient into `.grad` themselves, and hand autograd the sum."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradtap
from tests.harness.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::gradtap.GradtapWarning")


class AddsInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, weight):
        context.inputs, context.weight = inputs.detach(), weight
        return inputs @ weight.T

    @staticmethod
    def backward(context, upstream):
        total, context.weight.grad = context.weight.grad, None
        onward = upstream @ context.weight
        return onward, upstream.T @ context.inputs if total is None else total.addmm_(upstream.T, context.inputs)


class Layer(nn.Linear):
    def forward(self, inputs):
        return AddsInPlace.apply(inputs, self.weight)


def train(model, optimizer, steps=3, lose=False):
    torch.manual_seed(dist.get_rank())
    for _ in range(steps):
        for index in range(3):
            if hasattr(model, "set_requires_gradient_sync"):
                model.set_requires_gradient_sync(index == 2)
            model.require_backward_grad_sync = index == 2
            model(torch.randn(5, 8)).square().mean().backward()
            if lose and index == 0:
                optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()


@on_ranks(2)
def test_the_audit_follows_them_and_their_norms_are_refused():
    for wrap in (DistributedDataParallel, fully_shard):
        for layers in (1, 2):
            model = wrap(nn.Sequential(*(Layer(8, 8, bias=False) for _ in range(layers))))
            optimizer, counts = torch.optim.SGD(model.parameters(), 0.1), []
            grads = gradtap.attach(model, optimizer, contributions=True)
            audit = gradtap.audit(grads)

            @grads.before_step
            def _(grads, counts=counts):
                counts.append(grads._view.tap.origin().accumulation)
                with pytest.raises(gradtap.UnsupportedError, match=r"adds it to \.grad in place"):
                    grads.contributions()

            train(model, optimizer)
            assert (audit.steps, audit.findings, audit.unchecked, counts) == (3, [], {}, [3] * 3)


@on_ranks(2)
def test_a_lost_micro_batch_is_still_found():
    model = DistributedDataParallel(nn.Sequential(Layer(8, 8, bias=False), Layer(8, 8, bias=False)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    audit = gradtap.audit(gradtap.attach(model, optimizer))
    train(model, optimizer, steps=4, lose=True)
    assert [finding.kind for finding in audit.findings] == ["batches"]
