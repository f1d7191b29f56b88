"""Train only the embedding rows of newly added tokens.

A mask zeroes the gradient of the old rows, but AdamW's weight decay does not go through the gradient: it would still
shrink them by `lr * weight_decay` on every step. Put the embedding in a group without weight decay, as is done here.
"""

import torch

from examples.loop import Loop, cross_entropy, launch, tiny_model, tokens_for

OLD_TOKENS = 20


def train(engine, weight_decay=0.0):
    model = tiny_model().requires_grad_(False)
    model.embed.weight.requires_grad_()
    loop = Loop(model, engine, lr=0.05, eps=1e-3, weight_decay=weight_decay)
    is_new = torch.arange(24) >= OLD_TOKENS
    loop.grads.before_step(lambda grads: grads.mask_({"embed.weight": is_new[:, None]}))

    start = loop.grads.weights["embed.weight"]
    for step in range(5):
        tokens = loop.mine(tokens_for(step))
        loop.backward(cross_entropy(loop.model(tokens), tokens))
        loop.step()
    moved = (loop.grads.weights["embed.weight"] - start).norm(dim=1)
    loop.say(
        f"old rows moved by {moved[:OLD_TOKENS].max():.3g} at most, new ones by {moved[OLD_TOKENS:].min():.3g} at least"
    )
    return {"moved": moved}


if __name__ == "__main__":
    launch(train, __doc__)
