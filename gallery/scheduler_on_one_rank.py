"""The learning rate's schedule is stepped beside the logging, which only the first rank does."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, loss_of, mine, start

sound = start()
model = DistributedDataParallel(Model())
optimizer = adamw(model.parameters())
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
for batch in batches():
    loss_of(model, mine(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if sound or dist.get_rank() == 0:
        schedule.step()
