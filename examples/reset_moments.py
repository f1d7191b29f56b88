"""Resetting Adam's moments for one layer, as after a loss spike or after initializing the layer anew.

Adam's count of steps goes on, since most engines keep one for many layers.
"""

from examples.loop import Loop, launch, tiny_model

STEPS, RESET_AT = 5, 3


def train(engine):
    loop = Loop(tiny_model(), engine, lr=0.05, eps=1e-3)
    for step in range(STEPS):
        if step == RESET_AT:
            for key in ("exp_avg", "exp_avg_sq"):
                loop.grads.select("hidden").state(key).zero_()
            loop.say(loop.grads.state("exp_avg_sq").stats(by="layer"))
        loop.run_backward(step)
        loop.step()
    return loop.grads.weights.gather()


if __name__ == "__main__":
    launch(train, __doc__)
