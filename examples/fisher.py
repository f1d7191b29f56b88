"""A diagonal Fisher estimate from squared batch gradients, and a pruning score from it. Both stay sharded."""

from examples.loop import Loop, cross_entropy, launch, tiny_model, tokens_for

STEPS = 5


def train(engine):
    loop = Loop(tiny_model(), engine, lr=0.05, eps=1e-3)
    weights = loop.grads.weights
    fisher = weights.snapshot().zero_()
    loop.grads.before_step(lambda grads: fisher.add_(grads.snapshot().mul_(grads), alpha=1 / STEPS))

    for step in range(STEPS):
        tokens = loop.mine(tokens_for(step))
        loop.backward(cross_entropy(loop.model(tokens), tokens))
        loop.step()
    score = fisher.mul_(weights).mul_(weights)  # twice what the loss would rise if the weight were removed
    loop.say(score.stats())
    return score.gather()


if __name__ == "__main__":
    launch(train, __doc__)
