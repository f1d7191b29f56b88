"""Under tensor parallelism each rank's norm sees a part of the sequence, and nothing sums their gradients."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from gallery.common import BATCH, LENGTH, STEPS, WIDTH, Block, start

sound = start()
model, mesh = Block(), init_device_mesh("cpu", (dist.get_world_size(),))
plan = {"up": ColwiseParallel(input_layouts=Shard(1)), "down": RowwiseParallel(output_layouts=Shard(1))}
parallelize_module(model, mesh, plan | ({"norm": SequenceParallel()} if sound else {}))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
for _ in range(STEPS):
    x = torch.randn(BATCH, LENGTH, WIDTH).chunk(mesh.size(), dim=1)[dist.get_rank()]
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
