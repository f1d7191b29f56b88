"""The gradient is cleared between backward and the step."""

from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, loss_of, mine, start

sound = start()
model = DistributedDataParallel(Model())
optimizer = adamw(model.parameters())
for batch in batches():
    loss_of(model, mine(batch)).backward()
    if not sound:
        optimizer.zero_grad()
    optimizer.step()
    optimizer.zero_grad()
