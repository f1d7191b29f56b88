"""Sharding replaces the parameters, and the optimizer keeps the old ones."""

from torch.distributed.fsdp import fully_shard

from gallery.common import Model, adamw, batches, loss_of, mine, start

sound = start()
model = Model()
optimizer = adamw(model.parameters())
fully_shard(model)
if sound:
    optimizer = adamw(model.parameters())
for batch in batches():
    loss_of(model, mine(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
