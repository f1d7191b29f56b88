"""What an audit adds to a whole step.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.audit

Each audited step is set against the mean of the two unattached ones around it, so a machine's drift cancels.
"""

import statistics
import time

import torch.distributed as dist

import gradtap
from benchmarks.workload import llama, say, start, wrap


def seconds(loop):
    dist.barrier()
    began = time.perf_counter()
    loop.backward()
    loop.step()
    dist.barrier()
    return time.perf_counter() - began


def audited_seconds(loop):
    audit = gradtap.audit(grads := loop.attach())
    seconds(loop)  # The first step after attaching does one-time work.
    result = seconds(loop)
    assert audit.steps == 2
    grads.detach()
    return result


def measure(engine, repeats):
    loop, shares = wrap(llama(), engine), []
    plain = [seconds(loop) for _ in range(3)][-1:]
    for _ in range(repeats):
        audited = audited_seconds(loop)
        plain.append(seconds(loop))
        shares.append(audited / statistics.mean(plain[-2:]) - 1)
    low, median, high = statistics.quantiles(shares)
    say(engine, f"{1e3 * statistics.median(plain):.0f}", f"{median:.1%}", f"{low:.1%} to {high:.1%}")


if __name__ == "__main__":
    arguments = start(__doc__, ["fsdp2", "zero3", "ddp"], repeats=41)
    say("Engine", "Unattached step, ms", "An audited one takes more", "Quartiles", header=True)
    for name in arguments.engines:
        measure(name, arguments.repeats)
    dist.destroy_process_group()
