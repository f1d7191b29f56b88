"""The generator of the parameters is spent on the optimizer, so the clipping is given none."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, loss_of, mine, start

sound = start()
model = DistributedDataParallel(Model())
parameters = list(model.parameters()) if sound else model.parameters()
optimizer = adamw(parameters)
for batch in batches():
    loss_of(model, mine(batch)).backward()
    nn.utils.clip_grad_norm_(parameters, 0.1)
    optimizer.step()
    optimizer.zero_grad()
