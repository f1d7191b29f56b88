"""The loss is not divided by the number of micro-batches. Clipping makes every step look the same."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, accumulation, adamw, batches, loss_of, micro_batches, mine, start

sound = start()
model = DistributedDataParallel(Model())
optimizer = adamw(model.parameters())
for batch in batches():
    for part in micro_batches(mine(batch), accumulation()):
        (loss_of(model, part) / (accumulation() if sound else 1)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
