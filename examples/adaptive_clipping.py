"""Clip each gradient to a fraction of its weight's norm, and skip a step whose gradient spikes. Nothing is gathered."""

import math
import statistics

from examples.loop import Loop, cross_entropy, launch, tiny_model, tokens_for

RATIO, SPIKE, BAD_STEP = 0.03, 10.0, 3


def train(engine):
    loop = Loop(tiny_model(), engine, lr=0.05, eps=1e-3)
    history = []

    def guard(grads):
        norms = grads.norms()
        total = math.hypot(*norms.values())
        if not math.isfinite(total) or (history and total > SPIKE * statistics.median(history[-50:])):
            loop.say(f"step {grads.step}: norm {total:.3g}, skipped")
            grads.skip_step()
            return
        history.append(total)
        limits = {name: RATIO * max(norm, 1e-3) for name, norm in grads.weights.norms().items()}
        factors = {name: limits[name] / norm for name, norm in norms.items() if norm > limits[name]}
        grads.scale_(factors)
        loop.say(f"step {grads.step}: norm {total:.3g}, clipped {', '.join(factors) or 'nothing'}")

    loop.grads.before_step(guard)
    for step in range(6):
        tokens = loop.mine(tokens_for(step))
        loop.backward(cross_entropy(loop.model(tokens), tokens) * (1000 if step == BAD_STEP else 1))
        loop.step()
    return loop.grads.weights.gather()


if __name__ == "__main__":
    launch(train, __doc__)
