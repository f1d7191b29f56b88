"""Without a DistributedSampler, every rank trains on the same samples."""

from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, loss_of, mine, start

sound = start()
model = DistributedDataParallel(Model())
optimizer = adamw(model.parameters())
for batch in batches():
    loss_of(model, mine(batch) if sound else batch).backward()
    optimizer.step()
    optimizer.zero_grad()
