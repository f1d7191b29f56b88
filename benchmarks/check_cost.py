"""What `gradtap check` costs in time and memory, beside the same script alone.

    python -m benchmarks.check_cost

The model is the other benchmarks', with a custom function in each MLP, so that every probe runs. Time counts from the
first forward to the last backward, which leaves out Python's start.
"""

import itertools
import os
import re
import resource
import statistics
import subprocess
import sys
import time

import torch

from benchmarks.workload import Loop, llama

STEPS = 8


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.nn.functional.silu(x)

    @staticmethod
    def backward(ctx, incoming):
        return torch.ops.aten.silu_backward(incoming, *ctx.saved_tensors)


def train():
    torch.set_num_threads(1)
    model = llama()
    for layer in model.model.layers:
        del layer.mlp.act_fn
        layer.mlp.act_fn = Silu.apply
    loop, began = Loop(model, torch.optim.AdamW(model.parameters(), 1e-5), "plain"), time.perf_counter()

    def mark(_):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"mark {time.perf_counter() - began} {peak}", file=sys.stderr, flush=True)

    model.get_input_embeddings().weight.register_post_accumulate_grad_hook(mark)
    for _ in range(STEPS):
        loop.backward()
        loop.step()


def marks(*prefix):
    """For each backward, the seconds and the peak of resident megabytes so far."""
    command = [sys.executable, "-m", *prefix, *[sys.executable, "-m"] * bool(prefix), __spec__.name, "train"]
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}  # Freed memory is returned at once.
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    print(done.stdout, end="")
    return [tuple(map(float, found)) for found in re.findall(r"mark (\S+) (\S+)", done.stderr)]


if __name__ == "__main__":
    if sys.argv[1:] == ["train"]:
        train()
    else:
        alone, checked = marks(), marks("gradtap", "check", "--")
        step = statistics.median(after[0] - before[0] for before, after in itertools.pairwise(alone))
        weights = sum(parameter.nbytes for parameter in llama().parameters()) / 2**20
        print(f"alone: {step:.2f} s a step, a peak of {alone[-1][1]:.0f} MB; the weights are {weights:.0f} MB")
        seconds, peak = checked[-1]
        print(f"check: {len(checked)} steps in the time of {seconds / step:.1f}, a peak of {peak:.0f} MB")
