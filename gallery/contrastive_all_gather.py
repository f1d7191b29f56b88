"""A contrastive loss gathers the other ranks' features with an all_gather that carries no gradient."""

import torch
import torch.distributed as dist
import torch.distributed.nn.functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, mine, start

sound = start()


def gathered(features):
    if sound:
        return torch.cat(dist.nn.functional.all_gather(features))
    parts = [torch.empty_like(features) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, features.detach())
    parts[dist.get_rank()] = features
    return torch.cat(parts)


model = DistributedDataParallel(Model())
optimizer = adamw(model.parameters())
for batch in batches():
    first, second = mine(batch)
    queries, keys = model(torch.cat([first, second])).mean(1).chunk(2)
    targets = torch.arange(len(queries)) + dist.get_rank() * len(queries)
    nn.functional.cross_entropy(queries @ gathered(keys).T, targets).backward()
    optimizer.step()
    optimizer.zero_grad()
