"""The forward goes around the DDP wrapper, so no gradient is ever averaged."""

from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, loss_of, mine, start

sound = start()
model = DistributedDataParallel(Model())
optimizer = adamw(model.parameters())
for batch in batches():
    loss_of(model if sound else model.module, mine(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
