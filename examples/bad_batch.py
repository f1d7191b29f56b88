"""A script that knows nothing of gradtap, with two bad samples in its data. docs/recipes.md finds both.

gradtap run --watch runs/a --activations -- torchrun --standalone --nproc-per-node 2 -m examples.bad_batch
"""

import torch
import torch.distributed as dist
from torch import nn

STEPS, MICRO_BATCHES, SAMPLES, FEATURES = 60, 2, 8, 16


class Encoder(nn.Linear):
    def forward(self, counts):
        return super().forward(counts.log1p())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.hidden, self.head = Encoder(FEATURES, 32), nn.Linear(32, 32), nn.Linear(32, 1)

    def forward(self, counts):
        return self.head(self.hidden(self.encoder(counts).relu()).relu())


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    counts = torch.rand(STEPS, dist.get_world_size(), MICRO_BATCHES, SAMPLES, FEATURES) * 10
    prices = counts.mean(-1, keepdim=True) / 5
    prices[30, -1, 1, 5] *= 100  # In cents.
    counts[50, -1, 0, 3, 7] = -999  # For a missing value.

    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step in range(STEPS):
        for inputs, targets in zip(counts[step, dist.get_rank()], prices[step, dist.get_rank()], strict=True):
            (nn.functional.mse_loss(model(inputs), targets) / MICRO_BATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
