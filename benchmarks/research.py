"""The calls for research beside gathering first, at 44M parameters; with --memory, their extra host memory at 440M.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.research [--gpu] [ENGINE ...]
    MALLOC_MMAP_THRESHOLD_=131072 torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
        -m benchmarks.research --memory

benchmarks/memory.py says why the variable is needed.
"""

import collections
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import gradtap
from benchmarks.memory import SIZES, status
from benchmarks.workload import llama, medians, say, start, wrap
from gradtap.layout.names import layer_of


def by_layer(norms):
    squares = collections.defaultdict(float)
    for name, norm in norms.items():
        squares[layer_of(name)] += norm**2
    return {layer: total**0.5 for layer, total in squares.items()}


def second_moment_loop(loop, names):
    """The engine's own way to the norm of each parameter's second moment: its name, and a function."""
    parameters = dict(zip(names, loop.parameters, strict=True))
    if loop.engine == "fsdp2":
        state = loop.optimizer.state
        return "norm().full_tensor()", lambda: by_layer(
            {name: float(state[p]["exp_avg_sq"].norm().full_tensor()) for name, p in parameters.items()}
        )
    from deepspeed.utils import safe_get_full_optimizer_state

    return "safe_get_full_optimizer_state", lambda: by_layer(
        {name: float(safe_get_full_optimizer_state(p, "exp_avg_sq").norm()) for name, p in parameters.items()}
    )


def speed(engine, repeats):
    loop = wrap(llama(), engine)
    loop.tokens = 32  # The values do not matter, but for the embedding's rows of zeros.
    grads = loop.attach()
    loop.backward()
    loop.step()
    loop.backward()
    other, square = grads.snapshot(), grads.state("exp_avg_sq")

    def gathered_slices():
        return {name: value.view(len(value), -1).norm(dim=1) for name, value in grads.gather().items()}

    def gathered_dots():
        theirs = other.gather()
        return {name: float(value.view(-1) @ theirs[name].view(-1)) for name, value in grads.gather().items()}

    target = "15×" if engine.startswith("zero") else ""
    rows = [
        ("slice_norms()", grads.slice_norms, "gather(), then norm(dim=1)", gathered_slices, "5×"),
        ("dots(snapshot)", lambda: grads.dots(other), "gather() twice, then @", gathered_dots, "5×"),
        (
            "state(…).norms(), by layer",
            lambda: by_layer(square.norms()),
            *second_moment_loop(loop, grads.names),
            target,
        ),
    ]
    found = medians({name: call for row in rows for name, call in (row[:2], row[2:4])}, repeats)
    for call, _, peer, _, target in rows:
        ratio = f"{found[peer] / found[call]:.1f}×"
        say(engine, f"`{call}`", f"{found[call]:.1f}", f"`{peer}`", f"{found[peer]:.0f}", ratio, target)
    grads.detach()


def report(name, call):
    """Peak resident memory above that before the call, on the rank that needs most."""
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status("VmRSS")
    call()
    dist.all_reduce(extra := torch.tensor(max(status("VmHWM") - before, 0)), dist.ReduceOp.MAX)
    say(name, f"{int(extra) / 1e6:.0f}")


def memory():
    with torch.device("meta"):
        model = llama(**SIZES["440M"])
    loop = wrap(model, "fsdp2")
    model.to_empty(device="cpu")
    for parameter in loop.parameters:  # A forward at this size would take minutes.
        local = parameter.detach().to_local().fill_(0.02)
        noise = torch.randn(local.shape[1:]).expand_as(local).contiguous()
        parameter.grad = DTensor.from_local(noise, parameter.device_mesh, parameter.placements)
    # One momentum buffer is found as Adam's two moments are, and spares the machine 1.8 GB.
    loop.optimizer = torch.optim.SGD(loop.parameters, lr=1e-5, momentum=0.9)
    grads = loop.attach()
    loop.optimizer.step()
    sizes = [4 * p.numel() / 1e6 for p in loop.parameters]
    say("Call", "Extra MB on a rank", header=True)
    say("For scale: a rank's share; the largest tensor", f"{sum(sizes) / dist.get_world_size():.0f}; {max(sizes):.0f}")
    loop.attach(updates=True)
    report("A step with `updates=True`", loop.optimizer.step)

    # The gradient is used up, so the optimizer's state takes its place.
    state, updates = grads.state("momentum_buffer"), grads.updates
    report("`state(…).norms()`", state.norms)
    report("`slice_norms()`", state.slice_norms)
    report("`dots()`", lambda: state.dots(updates))
    report("`cosines()`", lambda: state.cosines(updates))
    report("`transform_()`", lambda: state.transform_(lambda _, value: value.neg_()))
    report("`mask_` by another sharded value", lambda: state.mask_(updates))
    report("`quantile()`", lambda: state.quantile(0.99))

    # With each block's pages fetched anew from the system, these would take minutes on all tensors.
    largest = state.select("*embed_tokens*", "lm_head")
    report("`apply_()`, on the largest tensors", lambda: largest.apply_(torch.add, updates))
    report("`add_noise_()`, on the largest tensors", lambda: largest.add_noise_(0.1, 0))
    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(path := [Path(folder) / "state.safetensors"])
        largest.save(path[0])
        report("`copy_(load())`, on the largest tensors", lambda: largest.copy_(gradtap.load(path[0])))


if __name__ == "__main__":
    if for_memory := "--memory" in sys.argv:
        sys.argv.remove("--memory")
    arguments = start(__doc__, ["zero2", "zero3", "fsdp2"], repeats=7)
    if for_memory:
        memory()
    else:
        say("Engine", "Call", "ms", "Peer", "ms", "Speed-up", "Target", header=True)
        for name in arguments.engines:
            speed(name, arguments.repeats)
    dist.destroy_process_group()
