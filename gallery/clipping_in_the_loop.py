"""The running sum is clipped after every micro-batch, which shrinks the early ones again and again."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, loss_of, micro_batches, mine, start

sound = start()
model = DistributedDataParallel(Model())
optimizer = adamw(model.parameters())
for batch in batches():
    for index, part in enumerate(micro_batches(mine(batch), 3)):
        (loss_of(model, part) / 3).backward()
        if index == 2 or not sound:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
