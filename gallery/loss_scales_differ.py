"""Under FSDP a plain GradScaler sees only its own shard overflow, so one rank alone lowers its scale."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from gallery.common import Model, adamw, batches, loss_of, mine, start

sound = start()
model = FullyShardedDataParallel(Model(), device_id=torch.device("cpu"), use_orig_params=True)
optimizer = adamw(model.parameters())
scaler = (ShardedGradScaler if sound else torch.amp.GradScaler)("cpu", init_scale=1024.0)
for step, batch in enumerate(batches()):
    scaler.scale(loss_of(model, mine(batch))).backward()
    if step == 0 and model.head.bias.grad is not None:
        model.head.bias.grad.fill_(torch.inf)  # An overflow in one layer, which one rank holds.
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
