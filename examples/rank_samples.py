"""Ranking training samples by how much a step on each would lower a query's loss (TracIn; Pruthi et al., 2020).

That is the inner product of their gradients. Sketches keep it in a few thousand numbers, however large the model is.
"""

import torch

from examples.loop import Loop, cross_entropy, launch, tiny_model, tokens_for

SIZE = 4096


def samples_and_query():
    """The query is sample 7 with one token changed."""
    samples = tokens_for(0)
    return samples, torch.cat([samples[7, :7], samples[2, :1]])


def train(engine):
    loop = Loop(tiny_model(), engine)

    def sketch_of(sample):
        tokens = sample[None].to(loop.device)  # All ranks take the same sample, so that their mean is its gradient.
        loop.backward(cross_entropy(loop.model(tokens), tokens))
        sketch = loop.grads.sketch(SIZE)
        loop.grads.zero_()
        return sketch

    samples, query = samples_and_query()
    scores = torch.stack([sketch_of(sample) for sample in samples]) @ sketch_of(query)
    loop.say("the most helpful samples first:", scores.argsort(descending=True).tolist())
    return scores


if __name__ == "__main__":
    launch(train, __doc__)
