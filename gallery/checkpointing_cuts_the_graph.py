"""With frozen embeddings, reentrant checkpointing sees no input that needs a gradient, and gives none."""

import torch
from torch.nn.parallel import DistributedDataParallel

from gallery.common import (
    Model,
    loss_of,
    start,
    train,
)

sound = start()


class Checkpointed(Model):
    def forward(self, tokens):
        return self.head(torch.utils.checkpoint.checkpoint(self.blocks, self.embed(tokens), use_reentrant=not sound))


model = Checkpointed()
model.embed.requires_grad_(False)
model = DistributedDataParallel(model, find_unused_parameters=True)
train(model, lambda *batch: loss_of(model, batch))
