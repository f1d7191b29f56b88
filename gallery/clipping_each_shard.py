"""Under FSDP1, torch's clip_grad_norm_ sees one shard, and each rank clips by a norm of its own."""

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from gallery.common import Model, adamw, batches, loss_of, mine, start

sound = start()
model = FullyShardedDataParallel(Model(), device_id=torch.device("cpu"))
optimizer = adamw(model.parameters())
for batch in batches():
    loss_of(model, mine(batch)).backward()
    if sound:
        model.clip_grad_norm_(0.1)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
