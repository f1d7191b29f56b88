"""The gradient is cleared before every micro-batch, so only the last one counts."""

from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, loss_of, micro_batches, mine, start

sound = start()
model = DistributedDataParallel(Model())
optimizer = adamw(model.parameters())
for batch in batches():
    for index, part in enumerate(micro_batches(mine(batch), 3)):
        if index == 0 or not sound:
            optimizer.zero_grad()
        (loss_of(model, part) / 3).backward()
    optimizer.step()
