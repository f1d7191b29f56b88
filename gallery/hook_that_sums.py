"""A communication hook replaces the whole of DDP's reduction, and this one forgets to divide."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, loss_of, mine, start

sound = start()


def reduce(_, bucket):
    if sound:
        bucket.buffer().div_(dist.get_world_size())
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


model = DistributedDataParallel(Model())
model.register_comm_hook(None, reduce)
optimizer = adamw(model.parameters())
for batch in batches():
    loss_of(model, mine(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
