"""With frozen embeddings, reentrant checkpointing sees no input that needs a gradient, and gives none."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, loss_of, mine, start

sound = start()


class Checkpointed(Model):
    def forward(self, tokens):
        if dist.get_world_size() == 1:  # Memory is saved only in the large run.
            return super().forward(tokens)
        return self.head(torch.utils.checkpoint.checkpoint(self.blocks, self.embed(tokens), use_reentrant=not sound))


model = Checkpointed()
model.embed.requires_grad_(False)
model = DistributedDataParallel(model, find_unused_parameters=True)
optimizer = adamw(model.parameters())
for batch in batches():
    loss_of(model, mine(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
