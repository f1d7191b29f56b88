"""`watch` beside msprobe's monitor of gradients, under FSDP2. It needs `pip install mindstudio-probe`.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.beside_msprobe

Each monitor has a model of its own, and they step in turns. A monitor's cost is the median of what its step takes
beyond the unmonitored step of the same turn. The batch is tiny, since it adds only noise: neither's work grows with it.
"""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

import gradtap
from benchmarks.workload import llama, say, start, wrap

# The figures that `watch` logs, of every gradient at every step.
MSPROBE = {"targets": {}, "wg_distribution": True, "format": "csv", "ops": ["norm", "mean", "min", "max", "zeros"]}


def monitor_with_msprobe(loop, directory):
    from msprobe.pytorch import TrainerMon

    os.environ["MONITOR_OUTPUT_DIR"] = str(directory / "msprobe")
    (config := directory / "config.json").write_text(json.dumps(MSPROBE))
    TrainerMon(str(config), params_have_main_grad=False).set_monitor(loop.model, loop.optimizer)


def measure(directory, repeats):
    loops = {name: wrap(llama(), "fsdp2") for name in ("none", "`watch`", "`watch(background=True)`", "msprobe")}
    handles = [gradtap.watch(loops["`watch`"].attach(), directory / "default")]
    handles += [gradtap.watch(loops["`watch(background=True)`"].attach(), directory / "aside", background=True)]
    plain = _fsdp_param_group.foreach_reduce
    monitor_with_msprobe(loops["msprobe"], directory)
    patched = _fsdp_param_group.foreach_reduce

    def seconds(name, loop):
        _fsdp_param_group.foreach_reduce = patched if name == "msprobe" else plain  # It patches FSDP for all models.
        loop.tokens = 8
        dist.barrier()
        began = time.perf_counter(), time.thread_time()
        loop.backward()
        loop.step()
        return time.perf_counter() - began[0], time.thread_time() - began[1]

    turns = [[seconds(*item) for item in loops.items()] for _ in range(repeats + 2)][2:]
    for handle in handles:
        handle.remove()
    assert list(directory.glob("msprobe/*/*.csv")), "msprobe has written nothing"
    say("Monitor", "Added to a step, ms", "Of that thread's CPU time, ms", header=True)
    for at, name in list(enumerate(loops))[1:]:
        added = (statistics.median(turn[at][clock] - turn[0][clock] for turn in turns) for clock in (0, 1))
        say(name, *(f"{1e3 * cost:.0f}" for cost in added))


if __name__ == "__main__":
    arguments = start(__doc__, ["fsdp2"])
    with tempfile.TemporaryDirectory() as home:
        measure(Path(home), arguments.repeats)
    dist.destroy_process_group()
