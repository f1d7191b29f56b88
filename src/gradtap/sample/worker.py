"""What runs on each rank. `launch` starts this module; `run` is the whole job, for ranks that exist already."""

from __future__ import annotations

import importlib
import json
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from gradtap.errors import BadValueError, UnsupportedError
from gradtap.findings.finding import Finding
from gradtap.internals import C10d
from gradtap.launch import client
from gradtap.launch.ending import end_from_inside
from gradtap.launch.files.overlay import Overlay
from gradtap.sample.course import Verification
from gradtap.sample.drivers.base import Driver
from gradtap.sample.measure import Meter
from gradtap.sample.outcome import Outcome
from gradtap.sample.plan import ENGINES, Plan
from gradtap.sample.workload import Workload, is_out_of_memory
from gradtap.text import printable


def run(plan: Plan, report: Callable[[str, Outcome], None] = lambda stage, outcome: None) -> Outcome:
    """All ranks must call it; the first gets the findings. `report` is told what comes next, and the outcome so far."""
    outcome = Outcome()

    def progress(stage: str) -> None:
        report(stage, outcome)

    kind, workload = driver_class(plan), Workload(plan)
    meter = Meter(plan)
    progress("building the model")
    driver, model = kind(plan, workload), workload.build()
    with tempfile.TemporaryDirectory(prefix="gradtap-check-") as folder:
        course = Verification(driver, outcome, progress, Path(folder))
        if not plan.measure:  # otherwise it would count in the first rank's memory
            course.prepare()
        progress("starting the engine")
        driver.start(model, course.probe.adam)
        if plan.measure:
            outcome.seconds, outcome.peak_bytes = meter.measure(driver, progress)
            course.prepare()
        course.verify()
    progress("finishing")
    return outcome


def driver_class(plan: Plan) -> type[Driver]:
    """Imports the engine."""
    module, _, name = ("transformers:Transformers" if plan.trainer else ENGINES[plan.engine].driver).partition(":")
    try:
        found: type[Driver] = getattr(importlib.import_module(f"gradtap.sample.drivers.{module}"), name)
        if plan.config:
            importlib.import_module("gradtap.sample.drivers.deepspeed")
    except ImportError as error:
        raise UnsupportedError(f"{plan.engine} cannot be imported here: {error}") from error
    return found


def failure(error: BaseException, rank: int, stage: str) -> Outcome:
    if isinstance(error, BadValueError | UnsupportedError):
        return Outcome(refusal=printable(" ".join(str(error).split())), bad_input=isinstance(error, BadValueError))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    said = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:400]
    if is_out_of_memory(error):
        return Outcome(findings=[Finding("memory", printable(f"rank {rank} ran out of memory while {stage}: {said}"))])
    where = f"in {frame.name} ({Path(frame.filename).name}:{frame.lineno})"
    return Outcome(findings=[Finding("crash", printable(f"rank {rank} crashed while {stage}, {where}: {said}"))])


def main(prefix: str, timeout: str, scratch: str) -> None:
    _end_with_command()
    rank, stage = int(os.environ["RANK"]), "starting"
    # The watcher decides what a hang is. No other limit may run out before its own.
    limit = timedelta(seconds=float(timeout), days=1)
    # A group that an engine makes takes torch's default, not the world's limit. For NCCL that is ten minutes.
    C10d.default_timeout.set(C10d.module(), lambda backend: limit)
    connection = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=limit)
    store = dist.PrefixStore(prefix, connection)
    tempfile.tempdir = scratch  # this process is killed in the end, and cleans up nothing

    def report(now: str, outcome: Outcome) -> None:
        nonlocal stage
        stage = now
        store.add("beats", 1)
        if rank == 0:
            store.set("so far", outcome.encode())
            store.set("stage", now)

    try:
        plan = Plan(**json.loads(store.get("plan")))
        driver_class(plan)
        Workload(plan)  # with the imports done, the ranks meet below at about the same time
        if plan.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        backend, group_store = "nccl" if plan.device == "cuda" else "gloo", dist.PrefixStore("group", store)
        dist.init_process_group(backend, store=group_store, rank=rank, world_size=plan.ranks, timeout=limit)
        run(plan, report)
        store.add("done", 1)
    except BaseException as error:
        traceback.print_exc()
        store.compare_set("failure", "", failure(error, rank, stage).encode())
    threading.Event().wait()  # leaving would break the other ranks' connections, and hide the first cause


def _end_with_command() -> None:
    """For a command that is killed along with its watchdog."""
    if (command := client.command()) is None:
        os._exit(1)
    files = Overlay(command.orders["files"])

    def watch() -> None:
        while not command.has_ended():
            time.sleep(1)
        end_from_inside(command.variable, files.clean_up)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
