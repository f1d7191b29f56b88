"""The host's work for each tensor: 1,000 tensors of 32 by 32, beside `torch._foreach_norm` by hand.

    python -m benchmarks.host [--ddp]

Each mode has a model of its own, and they step in turns, in a new order each time. A mode's cost is the median of what
its step takes beyond the unattached step of the same turn, on the training thread's own clock. That includes autograd's
calling of the hooks. The next step waits until a watch's own thread is done, whose time is shown apart.
"""

import argparse
import random
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

import gradtap
from benchmarks.workload import say

TENSORS, WIDTH = 1000, 32
BY_HAND, BACKGROUND = "`torch._foreach_norm` by hand", "`watch(background=True)`"


class Model(nn.Sequential):
    def forward(self):
        return torch._foreach_mul([layer.weight for layer in self], 2.0)  # The least graph that reaches them all.


class Looking(torch.optim.Optimizer):
    """It fetches the gradients, as every optimizer does. An update would only add to the noise."""

    def step(self):
        return [parameter.grad for parameter in self.param_groups[0]["params"]]


class Loop:
    def __init__(self, between=lambda loop: None):
        model = Model(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(TENSORS)))
        self.model = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
        self.parameters, self.between = list(model.parameters()), between
        self.optimizer = Looking(self.parameters, {})

    def attached(self):
        self.grads = gradtap.attach(self.model, self.optimizer)
        return self

    def seconds(self):
        outputs = self.model()
        began = time.thread_time()
        torch.autograd.backward(outputs, outputs)
        self.between(self)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.thread_time() - began


def by_hand(loop):
    return torch.stack(torch._foreach_norm([parameter.grad for parameter in loop.parameters])).tolist()


def other_threads():
    """Their seconds so far, once they have come to rest."""
    before = -1.0
    while (now := time.process_time() - time.thread_time()) - before > 1e-3:
        before = now
        time.sleep(0.01)
    return now


def measure(directory, repeats):
    loops = {
        "unattached": Loop(),
        BY_HAND: Loop(by_hand),
        "attached and idle": Loop().attached(),
        "`norms()`": Loop(lambda loop: loop.grads.norms()).attached(),
        "`stats()`": Loop(lambda loop: loop.grads.stats()).attached(),
    }
    handles = []
    for mode in "`watch`", BACKGROUND:
        loops[mode] = Loop().attached()
        handles.append(gradtap.watch(loops[mode].grads, f"{directory}/{len(handles)}", background=mode == BACKGROUND))
    turns, aside = [], []
    for _ in range(repeats + 2):
        turns.append(turn := {})
        for mode in random.sample(list(loops), len(loops)):
            before = other_threads()
            turn[mode] = loops[mode].seconds()
            if mode == BACKGROUND:
                aside.append(other_threads() - before)
    for handle in handles:
        handle.remove()
    costs = {mode: statistics.median(turn[mode] - turn["unattached"] for turn in turns[2:]) for mode in list(loops)[1:]}
    costs["its own thread"] = statistics.median(aside[2:])
    say("Mode", "ms a step", "Of the norms by hand", header=True)
    for mode, cost in costs.items():
        say(mode, f"{1e3 * cost:.1f}", f"{cost / costs[BY_HAND]:.2f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=101)
    parser.add_argument("--ddp", action="store_true", help="wrap each model in DDP, on one rank")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.ddp:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as home:
        measure(home, options.repeats)
