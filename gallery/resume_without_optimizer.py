"""The checkpoint holds the optimizer's state, and the resume loads only the weights. It takes `--resume`."""

import sys

import torch
from torch.nn.parallel import DistributedDataParallel

from gallery.common import (
    Model,
    adamw,
    batches,
    loss_of,
    mine,
    start,
)

sound = start()
model, path, first = DistributedDataParallel(Model()), "checkpoint.pt", 0
optimizer = adamw(model.parameters())
if "--resume" in sys.argv:
    weights, state, first = torch.load(path)
    model.load_state_dict(weights)
    if sound:
        optimizer.load_state_dict(state)
for step, batch in list(enumerate(batches()))[first:]:
    loss_of(model, mine(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 0 and torch.distributed.get_rank() == 0:
        torch.save((model.state_dict(), optimizer.state_dict(), step + 1), path)
