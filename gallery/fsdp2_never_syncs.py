"""FSDP2's reduction is turned off for accumulation, and is turned on one micro-batch too early."""

from torch.distributed.fsdp import fully_shard

from gallery.common import Model, adamw, batches, loss_of, micro_batches, mine, start

sound = start()
model = fully_shard(Model())
optimizer = adamw(model.parameters())
for batch in batches():
    for index, part in enumerate(micro_batches(mine(batch), 3)):
        model.set_requires_gradient_sync(index == (2 if sound else 1))
        (loss_of(model, part) / 3).backward()
    optimizer.step()
    optimizer.zero_grad()
