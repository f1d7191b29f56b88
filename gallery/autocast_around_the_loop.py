"""Autocast keeps its cast of each weight until it is left, so every forward has the first step's weights."""

import torch
from torch.nn.parallel import DistributedDataParallel

from gallery.common import (
    Model,
    loss_of,
    start,
    train,
)

sound = start()
model = DistributedDataParallel(Model())
with torch.autocast("cpu", torch.bfloat16, cache_enabled=not sound):
    train(model, lambda *batch: loss_of(model, batch))
