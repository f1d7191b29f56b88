"""A script that knows nothing of gradtap, for any launcher: python -m tests.launchers.train [FIRST_HOST]

It prints each step's norm, and leaves a file `finished` if it gets to its end.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

STEPS = 8


def number(*names):
    return int(next(os.environ[name] for name in names if name in os.environ))


def train(rank, ranks):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    norms = []
    for _ in range(STEPS):
        model(torch.randn(12, 6).chunk(ranks)[rank]).square().mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
        norms.append(float(norm))
        if rank == 0:
            print(f"norm {float(norm)}", flush=True)
    Path("finished").touch()
    return norms


if __name__ == "__main__":
    if hosts := [word for word in sys.argv[1:] if not word.startswith("--")]:
        rank = number("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
        ranks = number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS")
        dist.init_process_group("gloo", f"tcp://{hosts[0]}:29411", rank=rank, world_size=ranks)
        train(rank, ranks)
        dist.barrier()
        dist.destroy_process_group()
    else:
        train(0, 1)
