"""The gradient is clipped while it still holds the loss scale."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, adamw, batches, loss_of, mine, start

sound = start()
model = DistributedDataParallel(Model())
optimizer = adamw(model.parameters())
scaler = torch.amp.GradScaler("cpu")
for batch in batches():
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model, mine(batch))
    scaler.scale(loss).backward()
    if sound:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
