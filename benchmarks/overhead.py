"""What gradtap adds to a training step: attached and idle, with `watch`, and with the audit.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.overhead

Steps vary by more than the effect that is looked for. So beside the medians of whole steps, taken in turns, this
clocks the time inside gradtap's hooks, which is where all of its work in a step is done.
"""

import contextlib
import functools
import statistics
import tempfile
import time

import torch.distributed as dist

import gradtap
from benchmarks.workload import llama, say, start, wrap
from gradtap.engines.hooks import WeakHook, weak
from gradtap.engines.leaves import Leaf
from gradtap.record import activations
from gradtap.record.activations import Activations
from gradtap.record.batches import Batches
from gradtap.step.lifecycle import Lifecycle

inside, depth = 0.0, 0


def clocked(function, synchronize=False):
    def call(*args):
        global inside, depth
        if synchronize:  # a rank that comes early would wait just as long in the engine's next collective
            dist.barrier()
        began, depth = time.perf_counter(), depth + 1
        try:
            return function(*args)
        finally:
            depth -= 1
            inside += 0 if depth else time.perf_counter() - began

    return call


# Each is given the attachment and a directory. The first step is not timed, and `every=100` audits only that one.
MODES = {
    "not attached": None,
    "idle": lambda grads, directory: None,
    "watch": gradtap.watch,
    "watch in the background": functools.partial(gradtap.watch, background=True),
    "watch with activations": functools.partial(gradtap.watch, background=True, activations=True),
    "audit": lambda grads, directory: gradtap.audit(grads),
    "between audits": lambda grads, directory: gradtap.audit(grads, 100),
}


def measure(engine, rounds):
    global inside
    loop, results = wrap(llama(), engine), {mode: [] for mode in MODES}
    for _ in range(rounds):
        for mode, samples in results.items():
            with contextlib.ExitStack() as cleanup:
                if MODES[mode]:
                    directory = cleanup.enter_context(tempfile.TemporaryDirectory())
                    cleanup.callback((grads := loop.attach()).detach)
                    MODES[mode](grads, directory)
                for step in range(5):
                    dist.barrier()
                    inside, began = 0.0, time.perf_counter()
                    loop.backward()
                    loop.step()
                    if step:  # the first step after attaching does one-time work
                        samples.append((time.perf_counter() - began, inside))
    base = statistics.median(whole for whole, _ in results["not attached"])
    for mode, samples in results.items():
        whole, own = map(statistics.median, zip(*samples, strict=True))
        say(engine, mode, f"{1e3 * whole:.0f}", f"{1e3 * own:.1f}", f"{own / base:.2%}")


if __name__ == "__main__":
    arguments = start(__doc__, ["fsdp2", "zero3", "ddp"], repeats=1)
    WeakHook.__call__, Lifecycle.end_step = clocked(WeakHook.__call__), clocked(Lifecycle.end_step, synchronize=True)
    Leaf.offered, Leaf.accumulated = weak(clocked(Leaf.offered)), weak(clocked(Leaf.accumulated))
    Activations._returned, activations._arrived = clocked(Activations._returned), clocked(activations._arrived)
    Batches._forward_begins = clocked(Batches._forward_begins)
    # The end of a backward is where `watch` measures.
    Lifecycle.report = clocked(Lifecycle.report)
    Lifecycle.begin_step = clocked(Lifecycle.begin_step, synchronize=True)
    say("Engine", "Mode", "Step, ms", "Inside gradtap, ms", "Of an unattached step", header=True)
    for name in arguments.engines:
        measure(name, arguments.repeats)
    dist.destroy_process_group()
