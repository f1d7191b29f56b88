"""Each micro-batch's loss is a mean over its own tokens, although they have unequal numbers of them."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, accumulation, adamw, batches, loss_of, micro_batches, mine, start

sound = start()
model = Model()
model.blocks[0].drop.p = 0.1
model = DistributedDataParallel(model)
optimizer = adamw(model.parameters())
for batch in batches(ragged=True):
    tokens_per_rank = batch[1].ne(-100).sum() / dist.get_world_size()
    for part in micro_batches(mine(batch), accumulation()):
        loss = loss_of(model, part, "sum") / tokens_per_rank if sound else loss_of(model, part) / accumulation()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
