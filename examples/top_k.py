"""A global top-k: each step keeps the largest tenth of all gradient values, wherever they lie.

The ranks exchange two tables of counts, and no gradient.
"""

from examples.loop import Loop, launch, tiny_model

STEPS, KEPT = 4, 0.1


def keep_largest(grads):
    threshold = grads.quantile(1 - KEPT)
    grads.apply_(lambda values: values.where(values.abs() >= threshold, 0))


def train(engine):
    loop = Loop(tiny_model(), engine, lr=0.05, eps=1e-3)
    for step in range(STEPS):
        loop.run_backward(step)
        keep_largest(loop.grads)
        kept = {name: row.numel - row.zeros for name, row in loop.grads.stats(by="layer").items()}
        loop.say(f"step {step} keeps {kept}")
        loop.step()
    return loop.grads.weights.gather()


if __name__ == "__main__":
    launch(train, __doc__)
