"""The schedule is stepped once for each rank, as if each had taken a step of its own."""

import torch
from torch.nn.parallel import DistributedDataParallel

from gallery.common import (
    Model,
    adamw,
    batches,
    loss_of,
    mine,
    start,
)

sound = start()
model = DistributedDataParallel(Model())
optimizer = adamw(model.parameters())
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
for batch in batches():
    loss_of(model, mine(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
    for _ in range(1 if sound else torch.distributed.get_world_size()):
        schedule.step()
