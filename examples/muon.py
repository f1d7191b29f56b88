"""Muon (Jordan et al., 2024) under any sharding: each matrix steps along its orthogonalized momentum.

The ranks share out the matrices, and each keeps the momentum of its own. Vectors get the engine's plain SGD.
"""

import torch

from examples.loop import Loop, launch, tiny_model

STEPS, MOMENTUM, LR = 5, 0.95, 0.05


def orthogonalized(matrix):
    """Five Newton-Schulz iterations, which bring all singular values near to 1."""
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


def train(engine):
    loop, momenta = Loop(tiny_model(), engine, optimizer=torch.optim.SGD, lr=LR), {}

    def muon(name, gradient):
        momenta[name] = MOMENTUM * momenta.get(name, 0) + gradient
        return orthogonalized(gradient + MOMENTUM * momenta[name]) * max(1, len(gradient) / gradient.shape[1]) ** 0.5

    loop.grads.select("*.weight").before_step(lambda matrices: matrices.transform_(muon))
    for step in range(STEPS):
        loop.run_backward(step)
        loop.step()
    loop.say("the first rank holds the momentum of", ", ".join(momenta))
    return loop.grads.weights.gather()


if __name__ == "__main__":
    launch(train, __doc__)
