"""GaLore (Zhao et al., 2024): Adam runs on a low-rank projection of each matrix's gradient.

A matrix's projector and moments live on the rank that `transform_` gives it to. The engine's SGD applies the result.
"""

import torch

from examples.loop import Loop, launch, tiny_model

STEPS, RANK, REFRESH, LR = 6, 4, 3, 0.02


class GaLore:
    """The step's direction for one tensor at a time. Vectors get plain Adam."""

    def __init__(self):
        self.states = {}

    def __call__(self, name, gradient):
        state = self.states.setdefault(name, {"step": 0, "mean": 0.0, "square": 0.0})
        if gradient.dim() != 2:
            return adam(state, gradient)
        if state["step"] % REFRESH == 0:
            basis = torch.linalg.svd(gradient, full_matrices=False).U[:, :RANK]
            state["basis"] = basis * basis.pow(3).sum(0).sign()  # The SVD leaves each sign to chance.
        return state["basis"] @ adam(state, state["basis"].T @ gradient)


def adam(state, gradient):
    state["step"] += 1
    state["mean"] = 0.9 * state["mean"] + 0.1 * gradient
    state["square"] = 0.999 * state["square"] + 0.001 * gradient**2
    mean, square = state["mean"] / (1 - 0.9 ** state["step"]), state["square"] / (1 - 0.999 ** state["step"])
    return mean / (square.sqrt() + 1e-3)


def train(engine):
    loop, galore = Loop(tiny_model(), engine, optimizer=torch.optim.SGD, lr=LR), GaLore()
    loop.grads.before_step(lambda grads: grads.transform_(galore))
    for step in range(STEPS):
        loop.run_backward(step)
        loop.step()
    loop.say("the first rank holds the state of", ", ".join(galore.states))
    return loop.grads.weights.gather()


if __name__ == "__main__":
    launch(train, __doc__)
