"""`watch(background=True)`: the same log, with nothing for the training thread to wait for."""

import contextlib
import gc
import math
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_value_
from torch.utils._python_dispatch import TorchDispatchMode

import gradtap
from gradtap.comm import tree
from gradtap.comm.agreement import Channel
from gradtap.logs.writer import LogWriter
from gradtap.record import measurement
from tests.core.test_measure import as_on_an_accelerator
from tests.harness.ranks import on_ranks
from tests.harness.waits import waits
from tests.monitor.common import Loop, logged_steps, read_log, strict_lines, tiny_model, told
from tests.monitor.test_clipping import assert_logged, by_norm, norm_of, train

pytestmark = pytest.mark.filterwarnings("ignore::gradtap.GradtapWarning")


def on_ddp():
    loop = Loop(DistributedDataParallel(tiny_model()))
    torch.manual_seed(dist.get_rank())
    return loop


def without_time(directory):
    return [{**line, "time": 0} for line in strict_lines(directory)]


class NoReading(TorchDispatchMode):
    """On a GPU, these operations make the host wait for the device. A mode sees only the thread that entered it."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not any(word in str(operation) for word in ("_local_scalar_dense", "aten.equal", "nonzero.", "c10d"))
        return operation(*args, **(kwargs or {}))


@pytest.mark.quick
@on_ranks(3)
def test_it_writes_what_the_foreground_writes(tmp_path):
    options = {"histograms": True, "ratios": True, "updates": True, "noise": 32, "by": "layer"}
    for background in (False, True):
        loop = on_ddp()
        handle = gradtap.watch(loop.grads, tmp_path / str(background), 2, background=background, **options)
        loop.train(4)
        loop.train(factor=math.nan if dist.get_rank() == 1 else 1.0)
        handle.remove()
    if dist.get_rank() == 0:
        assert logged_steps(tmp_path / "True") == [0, 2, 4]
        assert without_time(tmp_path / "True") == without_time(tmp_path / "False")


@on_ranks(2)
def test_the_training_thread_waits_for_nothing(tmp_path):
    loop, disk, append = on_ddp(), threading.Event(), LogWriter.append
    LogWriter.append = lambda *arguments: (disk.wait(), append(*arguments))
    Channel.agree = None
    handle = gradtap.watch(loop.grads, tmp_path, background=True)
    for _ in range(5):
        loop.model(torch.randn(32, 4)).square().mean().backward()
        by_norm(loop)
        if dist.get_rank() == 1:  # The first rank must get through its step before this one begins its own.
            dist.barrier()
        with NoReading():
            loop.optimizer.step()
        if dist.get_rank() == 0:
            dist.barrier()
        loop.optimizer.zero_grad()
    assert not list(tmp_path.iterdir())
    dist.barrier()
    disk.set()
    handle.remove()
    assert dist.get_rank() or logged_steps(tmp_path) == list(range(5))


def without_counts(line):
    rows = {name: {**row, "nonfinite": 0} for name, row in line.get("stats", {}).items()}
    return {**line, "stats": rows}


@on_ranks(2)
def test_an_accelerator_is_not_waited_for_under_a_changing_loss_scale(tmp_path):
    """The scale grows, overflows and comes down, and the script unscales and clips. So each step has its own."""
    options = {"histograms": True, "ratios": True, "updates": True, "noise": 32}
    with pytest.MonkeyPatch.context() as patch:
        as_on_an_accelerator(patch)
        patch.setattr(measurement, "_COPIED_VALUES", 0)
        for background in (False, True):
            scaler = torch.amp.GradScaler("cpu", init_scale=3.0, growth_interval=1)
            loop = Loop(DistributedDataParallel(tiny_model()), scaler=scaler)
            handle = gradtap.watch(loop.grads, tmp_path / str(background), background=background, **options)
            torch.manual_seed(dist.get_rank())
            with waits() as found:
                for factor in (1.0, 1.0, math.inf, 1.0):
                    scaler.scale(loop.model(torch.randn(32, 4)).square().mean() * factor).backward()
                    scaler.unscale_(loop.optimizer)
                    nn.utils.clip_grad_norm_(loop.model.parameters(), 0.01)
                    scaler.step(loop.optimizer)
                    scaler.update()
                    loop.optimizer.zero_grad()
            handle.remove()
            assert (found == set()) == background, found
    if dist.get_rank() == 0:
        waited, unwaited = (without_time(tmp_path / name)[1:] for name in ("False", "True"))
        assert [line["loss_scale"] for line in unwaited] == [3, 6, 12, 6] and 0 < unwaited[3]["clip"] < 1
        assert list(map(without_counts, unwaited)) == list(map(without_counts, waited))
        assert all(row["nonfinite"] > 0 for row in waited[2]["stats"].values())
        assert not any("nonfinite" in row for row in unwaited[2]["stats"].values()), "there was no way to count them"
        assert len(read_log(tmp_path / "True").records[2].nonfinite) == len(unwaited[2]["stats"])


@on_ranks(0)
def test_each_way_to_clip(tmp_path):
    ways = {
        "by norm": (by_norm, [2, 2, 3, 1]),
        "by value": (lambda loop: clip_grad_value_(loop.model.parameters(), 0.05), [2, 2, 2]),
        "not at all": (lambda loop: None, [1, 3]),
    }
    for is_scaled in (False, True):
        for name, (treat, micro_batches) in ways.items():
            loop = Loop(scaler=torch.amp.GradScaler("cpu") if is_scaled else None)
            directory = tmp_path / f"{name} {is_scaled}"
            handle = gradtap.watch(loop.grads, directory, background=True)
            with told() as texts:
                norms = train(loop, treat, micro_batches)
                handle.remove()
            assert texts == []
            assert_logged(directory, norms)


@on_ranks(2)
def test_a_gradient_that_the_script_averages_itself(tmp_path):
    for limit in (measurement.UNREDUCED_BYTES, 0):
        measurement.UNREDUCED_BYTES, loop = limit, on_ddp()
        handle = gradtap.watch(loop.grads, tmp_path / str(limit), background=True)
        with loop.model.no_sync():
            loop.model(torch.randn(32, 4)).square().mean().backward()
        for parameter in loop.model.parameters():
            dist.all_reduce(parameter.grad.div_(2))
        norm = norm_of(loop.model)
        loop.optimizer.step()
        loop.optimizer.zero_grad(set_to_none=False)
        handle.remove()
        assert dist.get_rank() or strict_lines(tmp_path / str(limit))[1]["norm"] == pytest.approx(norm)


@on_ranks(2)
def test_ranks_with_uneven_inputs_are_never_paired_wrongly(tmp_path):
    loop = on_ddp()
    handle = gradtap.watch(loop.grads, tmp_path, background=True)
    for steps in (4 - 2 * dist.get_rank(), 2):
        with Join([loop.model]):
            loop.train(steps)
    handle.remove()
    if dist.get_rank() == 0:
        records = read_log(tmp_path).records
        assert [(record.step, record.gap) for record in records] == [(0, 0), (1, 0), (4, 2), (5, 0)]
        for record in records:
            assert list(record.norms) == pytest.approx(list(loop.norms[record.step].values()))


@pytest.mark.parametrize(("rank", "every"), [(0, 1), (1, 1), (1, 3)])
@on_ranks(2)
def test_a_rank_that_leaves_one_step_out_costs_the_log_that_step(rank, every, tmp_path):
    handle, norms = gradtap.watch((loop := on_ddp()).grads, tmp_path, every, background=True), []
    for batch in range(16):
        loop.model(torch.randn(8, 4)).square().mean().backward()
        norms.append(norm_of(loop.model))
        if (dist.get_rank(), batch) != (rank, 4):
            loop.optimizer.step()
        loop.optimizer.zero_grad()
        while batch == 9 and not handle.recorder.are_uneven:  # Slower steps would have heard of it by now.
            time.sleep(0.01)
    handle.remove()
    if dist.get_rank() == 0:
        logged = {record.step: record.norm for record in read_log(tmp_path).records}
        assert logged == pytest.approx({step: norms[step] for step in logged})
        assert set(logged) >= {*range(0, 16, every)} - ({4} if every == 1 else {6, 9}) and 4 not in logged


@on_ranks(3)
def test_messages_between_two_ranks_and_one_ranks_probe_are_no_lost_step(tmp_path):
    handle, rank = gradtap.watch((loop := on_ddp()).grads, tmp_path, background=True), dist.get_rank()
    loop.train(2)
    if rank < 2:
        (dist.send if rank else dist.recv)(torch.zeros(()), 1 - rank)
    loop.train(2)
    if rank == 0:
        with loop.model.no_sync():
            loop.model.module(torch.randn(2, 4)).sum().backward()
        loop.optimizer.zero_grad()
    loop.train(3)
    handle.remove()
    assert rank or logged_steps(tmp_path) == list(range(7))


@pytest.mark.parametrize("rank", [0, 1])
@on_ranks(2)
def test_a_rank_at_its_limit_of_open_files_stays_in_the_background(tmp_path, rank):
    loop, files = on_ddp(), []
    handle = gradtap.watch(loop.grads, tmp_path, background=True)
    loop.model(torch.randn(32, 4)).sum().backward()
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        with contextlib.suppress(OSError):
            while True:
                files.append(os.dup(0))
    Channel.agree, append, has_room = None, LogWriter.append, threading.Event()
    LogWriter.append = lambda *arguments: (has_room.wait(), append(*arguments))
    with told() as texts:
        loop.train(3)
        while len(handle.recorder._background[0]._tree._links if handle.recorder._background[0]._tree else ()) == 0:
            time.sleep(0.01)
        assert isinstance(handle.recorder._background[0]._tree._links[1 - dist.get_rank()], tree._StoreLink)
        list(map(os.close, files))
        has_room.set()
        handle.remove()
    dist.barrier()
    norms = [math.hypot(*step.values()) for step in loop.norms]
    assert texts == [] and [line["norm"] for line in strict_lines(tmp_path)[1:]] == pytest.approx(norms)


@on_ranks(0)
def test_a_discarded_model_comes_free_and_ends_the_thread(tmp_path):
    loop = Loop()
    gradtap.watch(loop.grads, tmp_path, background=True)
    loop.train(3)
    model, threads = weakref.ref(loop.model), [one for one in threading.enumerate() if "gradtap" in one.name]
    del loop
    for _ in range(100):
        gc.collect()
        for thread in threads:
            thread.join(0.05)
    assert model() is None and threads and not any(one.is_alive() for one in threads)
    assert logged_steps(tmp_path) == [0, 1, 2]


CRASHING = """
import sys, time, torch, gradtap
from gradtap.logs.writer import LogWriter
append = LogWriter.append
LogWriter.append = lambda *arguments: (time.sleep(0.05), append(*arguments))
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
gradtap.watch(gradtap.attach(model, optimizer), sys.argv[1], background=True)
for _ in range(10):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
raise SystemExit(3)
"""


def test_nothing_is_lost_at_exit(tmp_path):
    assert subprocess.run([sys.executable, "-c", CRASHING, tmp_path], check=False).returncode == 3
    assert logged_steps(tmp_path) == list(range(10))


def test_a_kill_loses_no_step_that_the_thread_has_served(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", CRASHING.replace("raise SystemExit(3)", "time.sleep(120)"), tmp_path]
    ) as run:
        while run.poll() is None and not any(b'"step":9' in log.read_bytes() for log in tmp_path.glob("*.jsonl")):
            time.sleep(0.05)
        run.kill()
    assert run.returncode == -signal.SIGKILL and logged_steps(tmp_path) == list(range(10))


@on_ranks(0)
def test_thousands_of_keys_are_warned_of(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    for by, count in ((None, 1), (lambda name: "all", 0)):
        model = nn.Sequential(nn.Linear(4, 2), *(nn.Linear(2, 2) for _ in range(260)))
        loop = Loop(model)
        with told() as texts, contextlib.closing(SummaryWriter(tmp_path / "board")) as writer:
            gradtap.watch(loop.grads, tmp_path / str(count), to=writer, by=by, ratios=True)
            loop.train(2)
        assert len(texts) == count and all("keys a step to TensorBoard" in text and "by=" in text for text in texts)
