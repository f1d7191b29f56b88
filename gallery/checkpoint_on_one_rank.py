"""After wrapping, only the first rank loads the pretrained weights."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, loss_of, mine, start

sound = start()
model = DistributedDataParallel(Model())
pretrained = Model().state_dict()
if sound or dist.get_rank() == 0:
    model.module.load_state_dict(pretrained)
optimizer = adamw(model.parameters())
for batch in batches():
    loss_of(model, mine(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
