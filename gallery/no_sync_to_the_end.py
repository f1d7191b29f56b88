"""An off-by-one keeps the last micro-batch under no_sync() too."""

import contextlib

from torch.nn.parallel import DistributedDataParallel

from gallery.common import (
    Model,
    adamw,
    batches,
    loss_of,
    micro_batches,
    mine,
    start,
)

sound = start()
model = DistributedDataParallel(Model())
optimizer = adamw(model.parameters())
for batch in batches():
    parts = micro_batches(mine(batch), 3)
    for index, part in enumerate(parts):
        is_last = index == (len(parts) - 1 if sound else len(parts))
        with contextlib.nullcontext() if is_last else model.no_sync():
            (loss_of(model, part) / len(parts)).backward()
    optimizer.step()
    optimizer.zero_grad()
