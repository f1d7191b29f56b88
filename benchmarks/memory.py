"""Each call's time and extra host memory, at 44M and at 440M parameters, in fp32 and in bf16. Linux only.

    MALLOC_MMAP_THRESHOLD_=131072 torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.memory

The variable makes glibc return freed tensors at once, so that a call cannot hide in memory that was freed before it.
"""

import collections
import re
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from benchmarks.workload import llama, say, start, wrap

SIZES = {"44M": {}, "440M": {"width": 1200, "hidden": 3808}}


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def cost(call):
    """Peak resident memory above that before the call, on its first use, and the best of two times."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, times = status("VmRSS"), []
    for _ in range(2):
        dist.barrier()
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    worst = torch.tensor([max(status("VmHWM") - before, 0), min(times)], dtype=torch.float64)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return f"{worst[0] / 1e6:.0f} MB, {1e3 * worst[1]:.0f} ms"


def measure(size, bf16):
    with torch.device("meta"):
        model = llama(**SIZES[size])
    loop = wrap(model, "fsdp2", bf16)
    model.to_empty(device="cpu")
    for parameter in loop.parameters:  # a forward at this size would take minutes, and the values do not matter
        local = parameter.detach().to_local().fill_(0.02)
        noise = torch.randn(local.shape[1:], dtype=local.dtype).expand_as(local).contiguous()
        parameter.grad = DTensor.from_local(noise, parameter.device_mesh, parameter.placements)
    grads = loop.attach()
    masks = {name: torch.ones(p.shape[-1], dtype=torch.bool) for name, p in model.named_parameters()}
    with tempfile.TemporaryDirectory() as folder:
        calls = {
            "norms()": grads.norms,
            "stats()": grads.stats,
            "scale_()": lambda: grads.scale_(0.9),
            "mask_()": lambda: grads.mask_(masks),
            "clip_value_()": lambda: grads.clip_value_(1.0),
            "add_(weights)": lambda: grads.add_(grads.weights, alpha=1e-3),
            "items()": lambda: collections.deque(grads.items(), maxlen=0),
            "save()": lambda: grads.save(Path(folder) / "gradients.safetensors"),
        }
        column = {f"`{name}`": cost(call) for name, call in calls.items()}
    column["Parameters"] = f"{sum(p.numel() for p in loop.parameters) / 1e6:.0f}M"
    column["Largest tensor, in fp32"] = f"{4 * max(p.numel() for p in loop.parameters) / 1e6:.0f} MB"
    grads.detach()
    return column


if __name__ == "__main__":
    start(__doc__)
    columns = {f"{size}, {'bf16' if bf16 else 'fp32'}": measure(size, bf16) for bf16 in (False, True) for size in SIZES}
    say("Call", *columns, header=True)
    for row in next(iter(columns.values())):
        say(row, *(column[row] for column in columns.values()))
    dist.destroy_process_group()
