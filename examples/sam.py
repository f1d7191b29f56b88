"""Sharpness-aware minimization (Foret et al., 2021): step on the gradient from a point a little way uphill.

The copy of the weights stays sharded.
"""

from examples.loop import Loop, launch, tiny_model

STEPS, RADIUS = 4, 0.3


def train(engine):
    loop = Loop(tiny_model(), engine, lr=0.05, eps=1e-3)
    grads, weights = loop.grads, loop.grads.weights
    for step in range(STEPS):
        loop.run_backward(step)
        start, here = weights.snapshot(), grads.norm()
        weights.add_(grads, alpha=RADIUS / here)
        grads.zero_()
        loop.run_backward(step)
        weights.copy_(start)
        loop.say(f"step {step}: the norm is {here:.3f} here and {grads.norm():.3f} uphill")
        loop.step()
    return weights.gather()


if __name__ == "__main__":
    launch(train, __doc__)
