"""PCGrad (Yu et al., 2020): where two losses' gradients conflict, take from each its part along the other.

Both gradients stay sharded. The ranks exchange three numbers.
"""

from examples.loop import Loop, cross_entropy, launch, tiny_model, tokens_for


def losses(model, tokens):
    """Two tasks that pull against each other. Each has a forward of its own, as sharded engines need."""
    yield cross_entropy(model(tokens), tokens)
    yield cross_entropy(model(tokens), (tokens + 1) % 24) - 0.5 * cross_entropy(model(tokens), tokens)


def train(engine):
    loop = Loop(tiny_model(), engine, lr=0.05, eps=1e-3)
    grads = loop.grads
    for step in range(4):
        tasks = losses(loop.model, loop.mine(tokens_for(step)))
        loop.backward(next(tasks))
        first = grads.snapshot()
        grads.zero_()
        loop.backward(next(tasks))

        conflict = min(grads.dot(first), 0.0)
        along_first, along_second = conflict / first.norm() ** 2, conflict / grads.norm() ** 2
        grads.scale_(1 - along_second).add_(first, alpha=1 - along_first)
        loop.say(f"step {step}: " + (f"conflict of {conflict:.3g} removed" if conflict else "no conflict"))
        loop.step()
    return grads.weights.gather()


if __name__ == "__main__":
    launch(train, __doc__)
