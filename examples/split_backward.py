"""A zero-bubble style backward: linear layers return None for their weight's gradient, and compute it later.

Without `delivering`, ZeRO would never train those weights.
"""

import functools

import torch
from torch import nn

from examples.loop import Loop, cross_entropy, launch, tiny_model, tokens_for

postponed = []


class InputGradientFirst(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        ctx.weight = weight
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        postponed.append((ctx.weight, *ctx.saved_tensors, grad))
        return grad @ ctx.weight, None


def finish_backward():
    """What a schedule runs in its bubbles. It knows nothing of the engine."""
    while postponed:
        weight, x, grad = postponed.pop()
        late = grad.flatten(0, -2).T @ x.detach().flatten(0, -2)
        weight.grad = late if weight.grad is None else weight.grad + late


def split_forward(layer, x):
    return InputGradientFirst.apply(x, layer.weight) + layer.bias


def train(engine, split=True):
    model = tiny_model()
    for layer in model if split else ():
        if isinstance(layer, nn.Linear):
            layer.forward = functools.partial(split_forward, layer)
    loop = Loop(model, engine, lr=0.05, eps=1e-3)
    for step in range(4):
        tokens = loop.mine(tokens_for(step))
        loop.backward(loss := cross_entropy(loop.model(tokens), tokens))
        with loop.grads.delivering():
            finish_backward()
        norm = loop.grads.norms()["hidden.weight"]
        loop.say(f"step {step}: loss {loss.item():.3f}, norm of a late gradient {norm:.3g}")
        loop.step()
    return loop.grads.weights.gather()


if __name__ == "__main__":
    launch(train, __doc__)
