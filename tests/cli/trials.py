"""Two ways to run a trial: as the real command, or, far cheaper, on forked ranks."""

import argparse
import gc
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from gradtap.cli import check
from gradtap.sample import worker
from gradtap.sample.estimate import estimate
from gradtap.sample.probe import Probe
from gradtap.sample.workload import Workload
from tests.harness.ranks import run_on_ranks

ROOT = Path(__file__).parents[2]
CONFIGS = Path(__file__).parent / "configs"
MODELS = "tests.cli.models"


def start(*arguments, before=(), **environment):
    command = [sys.executable, *before, "-m", "gradtap", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env={**os.environ, **environment}, **pipes)


def finish(process):
    try:
        out, err = process.communicate(timeout=280)
    finally:
        process.terminate()
    assert "Traceback" not in out + err or "torch.distributed.run" in process.args, out + err
    return process.returncode, out, err


def command(*arguments, **options):
    return finish(start(*arguments, **options))


def plan_of(*arguments):
    parser = argparse.ArgumentParser()
    check.add_arguments(parser)
    return check.make_plan(parser.parse_args(list(map(str, arguments))))


def checked(*arguments, sabotage=lambda driver_class: None):
    """The outcome of `gradtap check`. `sabotage` runs on each rank first, and may plant a fault in its loop."""
    plan = plan_of(*arguments)
    driver_class = worker.driver_class(plan)

    def body():
        sabotage(driver_class)
        try:
            return worker.run(plan)
        except Exception as error:
            return worker.failure(error, dist.get_rank(), "testing")

    return run_on_ranks(body, plan.ranks)[0]


def messages(outcome):
    assert outcome.refusal is None, outcome.refusal
    return [finding.message for finding in outcome.findings]


def assert_passes(outcome, engine):
    assert messages(outcome) == [], outcome
    assert outcome.ran.startswith(engine), outcome.ran
    assert [step.clipped for step in outcome.steps] == [False, True, False]


def assert_estimate_holds(engine, precision, accumulation, shrink=lambda plan: None):
    """The formula against the most that tensors hold in the second step, before a micro-batch or before the update."""
    flags = ("--precision", precision, "--accumulation", accumulation, "--ranks", 3, "--clip", 0)
    plan = plan_of("--engine", engine, "--model", f"{MODELS}:wide", *flags)
    driver_class = worker.driver_class(plan)

    def body():
        workload = Workload(plan)
        shrink(plan)
        driver, model = driver_class(plan, workload), workload.build()
        count, sizes = sum(parameter.numel() for parameter in model.parameters()), []
        driver.start(model, Probe(0).adam)
        driver.step(driver.batches(0), 1.0)
        driver.attach().before_step(lambda _: sizes.append(_tensor_bytes()))
        loss = workload.loss
        workload.loss = lambda *arguments: (sizes.append(_tensor_bytes()), loss(*arguments))[1]
        driver.step(driver.batches(1), 1.0)
        return count, max(sizes) + _correction(driver)

    count, measured = max(run_on_ranks(body, plan.ranks))
    ratio = measured / estimate(engine, count, plan.ranks, precision, accumulation).state
    print(f"{engine}, {precision}: measured/estimate = {ratio:.3f}")
    assert 0.99 <= ratio <= 1.02, ratio


def _correction(driver):
    if driver.plan.engine == "ddp":  # its buckets exist in C++ alone
        return sum(map(int, driver.model._get_ddp_logging_data()["bucket_sizes"].split(",")))
    # Gemini keeps a pinned copy of each shard, which is in the host's memory and not in a GPU's.
    chunks = [found for found in gc.get_objects() if type(found).__name__ == "Chunk"]
    return -sum(chunk.cpu_shard.nbytes for chunk in chunks if chunk.cpu_shard is not None)


def _tensor_bytes():
    for _ in range(8):  # each of gloo's threads holds on to the buffer of its last collective
        dist.all_reduce(torch.zeros(1))
    gc.collect()
    tensors = [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor)]
    with torch._C.DisableTorchFunction():
        tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
        storages = [getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors]
    return sum({storage._cdata: storage.nbytes() for storage in storages if storage.device.type != "meta"}.values())
