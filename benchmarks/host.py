"""The host's work for each tensor: 1,000 tensors of 32 by 32, beside `torch._foreach_norm` by hand.

    python -m benchmarks.host

Each mode has a model of its own, and they step in turns. A mode's cost is the median of what its step takes beyond the
unattached step of the same turn, on the training thread's own clock. That includes autograd's calling of the hooks.
"""

import argparse
import statistics
import tempfile
import time

import torch
from torch import nn

import gradtap
from benchmarks.workload import say

TENSORS, WIDTH = 1000, 32


class Looking(torch.optim.Optimizer):
    """It fetches the gradients, as every optimizer does. An update would only add to the noise."""

    def step(self):
        return [parameter.grad for parameter in self.param_groups[0]["params"]]


class Loop:
    def __init__(self, between=lambda loop: None):
        self.model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(TENSORS)))
        self.parameters, self.between = list(self.model.parameters()), between
        self.optimizer = Looking(self.parameters, {})

    def attached(self):
        self.grads = gradtap.attach(self.model, self.optimizer)
        return self

    def seconds(self):
        outputs = torch._foreach_mul(self.parameters, 2.0)  # The least graph that reaches every parameter.
        began = time.thread_time()
        torch.autograd.backward(outputs, outputs)
        self.between(self)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.thread_time() - began


def by_hand(loop):
    return torch.stack(torch._foreach_norm([parameter.grad for parameter in loop.parameters])).tolist()


def measure(directory, repeats):
    loops = {
        "unattached": Loop(),
        "`torch._foreach_norm` by hand": Loop(by_hand),
        "attached and idle": Loop().attached(),
        "`norms()`": Loop(lambda loop: loop.grads.norms()).attached(),
        "`stats()`": Loop(lambda loop: loop.grads.stats()).attached(),
    }
    handles = []
    for mode, background in ("`watch`", False), ("`watch(background=True)`", True):
        loops[mode] = Loop().attached()
        handles.append(gradtap.watch(loops[mode].grads, f"{directory}/{background}", background=background))
    turns = [[loop.seconds() for loop in loops.values()] for _ in range(repeats + 2)][2:]
    for handle in handles:
        handle.remove()
    costs = [statistics.median(turn[at] - turn[0] for turn in turns) for at in range(1, len(loops))]
    say("Mode", "ms a step", "Of the norms by hand", header=True)
    for mode, cost in zip(list(loops)[1:], costs, strict=True):
        say(mode, f"{1e3 * cost:.1f}", f"{cost / costs[0]:.2f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=31)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as home:
        measure(home, parser.parse_args().repeats)
