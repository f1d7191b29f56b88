"""Each stage of a pipeline clips by the norm of its own layers."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from gallery.common import Model, adamw, batches, start

sound = start()
whole, rank = Model(), dist.get_rank()
model = nn.Sequential()
for name in ["embed", "blocks"] if rank == 0 else ["head"]:
    model.add_module(name, whole.get_submodule(name))
stage = PipelineStage(model, rank, 2, torch.device("cpu"))
schedule = ScheduleGPipe(stage, 3, lambda logits, labels: nn.functional.cross_entropy(logits.mT, labels))
optimizer = adamw(model.parameters())
for tokens, labels in batches():
    if rank == 0:
        schedule.step(tokens)
    else:
        schedule.step(target=labels)
    squares = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]).square()
    if sound:
        dist.all_reduce(squares)
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, squares.sqrt())
    optimizer.step()
    optimizer.zero_grad()
