"""How the host's work grows with the number of ranks.

    python -m benchmarks.scale

First, rank 0 of torch's fake process group under FSDP2, with 1,000 parameters whose local shards are of one size at
every world size. Then the agreement on a real TCP store, with one thread and one connection for each simulated rank.
"""

import multiprocessing
import os
import resource
import socket
import statistics
import threading
import time
import tracemalloc

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import gradtap
from benchmarks.workload import say
from gradtap.comm.agreement import Channel
from gradtap.comm.proposals import Proposal

WORLDS, ROUNDS = (8, 64, 256, 1024), 20


def profile(call, undo=lambda result: None):
    """Median milliseconds of CPU time, and the peak of Python's own allocations."""
    times = []
    for _ in range(5):
        began = time.thread_time()
        result = call()
        times.append(time.thread_time() - began)
        undo(result)
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    undo(result)
    return f"{1e3 * statistics.median(times):.1f} ms, {peak / 1e6:.2f} MB"


def one_rank_of(world):
    dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
    model = nn.Sequential(*(nn.Linear(16, 2 * world, bias=False) for _ in range(1000)))
    fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    attaching = profile(lambda: gradtap.attach(model, optimizer), gradtap.Gradients.detach)
    norms = profile(gradtap.attach(model, optimizer).norms)
    dist.destroy_process_group()
    return attaching, norms


def serve(listener):
    port = listener.getsockname()[1]
    _store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    time.sleep(600)


def agreement_among(world):
    """The store's own CPU time for a round, which is what a real cluster would queue behind, and the keys left."""
    with socket.create_server(("127.0.0.1", 0), backlog=world) as listener:
        port = listener.getsockname()[1]
        server = multiprocessing.get_context("fork").Process(target=serve, args=(listener,), daemon=True)
        server.start()
    stores = [dist.TCPStore("127.0.0.1", port) for _ in range(world)]
    channels = [Channel(store, rank, range(world)) for rank, store in enumerate(stores)]
    proposal = Proposal("norms(ord=2)", "attachment 1, 100 steps after attaching", "0" * 16, masks=["-0x1", "0x0"] * 2)
    threads = [
        threading.Thread(target=lambda c=channel: [c.agree(proposal, 120) for _ in range(ROUNDS)])
        for channel in channels
    ]
    busy = psutil.Process(server.pid)
    before = sum(busy.cpu_times()[:2])
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    used, keys = sum(busy.cpu_times()[:2]) - before, stores[0].num_keys()
    server.kill()
    server.join()
    return f"{1e3 * used / ROUNDS:.1f} ms", keys


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["RES_OPTIONS"] = "attempts:0"  # or each connection would ask a name server who 127.0.0.1 is
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1]), hard))
    rounds = {world: agreement_among(world) for world in WORLDS}
    say("Ranks", "`attach`", "`norms()`", "Store's CPU a round", "Keys in the store", header=True)
    for world in WORLDS:
        say(f"{world:,}", *one_rank_of(world), *rounds[world])
