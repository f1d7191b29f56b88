"""The gradient is never cleared."""

from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, loss_of, mine, start

sound = start()
model = DistributedDataParallel(Model())
optimizer = adamw(model.parameters())
for batch in batches():
    loss_of(model, mine(batch)).backward()
    optimizer.step()
    if sound:
        optimizer.zero_grad()
