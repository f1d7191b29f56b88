"""A hand-written SiLU leaves a term out of its backward."""

import torch
from torch.nn.parallel import DistributedDataParallel

from gallery.common import (
    Model,
    loss_of,
    start,
    train,
)

sound = start()


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, incoming):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return incoming * (gate + x * gate * (1 - gate) if sound else gate)


model = DistributedDataParallel(Model())
train(model, lambda tokens, labels: loss_of(lambda tokens: Silu.apply(model(tokens)), (tokens, labels)))
