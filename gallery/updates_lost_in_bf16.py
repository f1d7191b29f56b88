"""Without master weights in fp32, a small update is lost in the rounding of bf16."""

import torch
from torch.nn.parallel import DistributedDataParallel

from gallery.common import Model, batches, loss_of, mine, start

sound = start()
model = Model()
for parameter in model.parameters():
    parameter.data.add_(parameter.sign())
model = DistributedDataParallel(model if sound else model.bfloat16())
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for batch in batches():
    loss_of(model, mine(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
