"""Monitors share their work, and leave the training as it would be without them."""

import contextlib
import fcntl
import gc
import math
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradtap
from gradtap.comm import piggyback
from gradtap.comm.ranks import Ranks
from gradtap.engines import losses
from gradtap.kernels import measure
from gradtap.logs.writer import LogWriter
from gradtap.monitors import watch_outputs
from gradtap.ops import gather, statistics
from gradtap.record import measurement, recorder
from gradtap.record.monitor import Monitor
from gradtap.report.review import review
from tests.harness.ranks import on_ranks, run_on_ranks
from tests.monitor.common import Loop, logged_steps, read_log, strict_lines, tiny_model, told
from tests.monitor.test_clipping import assert_logged, by_norm, norm_of, train

pytestmark = pytest.mark.filterwarnings("ignore::gradtap.GradtapWarning")


def on_ddp():
    loop = Loop(DistributedDataParallel(tiny_model()))
    torch.manual_seed(dist.get_rank())
    return loop


def counting(owner, name, calls):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (calls.append(name), original(*arguments))[1])


@pytest.mark.quick
@pytest.mark.parametrize("background", [False, True])
@on_ranks(2)
def test_watch_guard_and_audit_share_one_measurement_and_one_agreement(tmp_path, background):
    loop, calls = on_ddp(), []
    watch = gradtap.watch(loop.grads, tmp_path, background=background)
    guard, audit = gradtap.guard(loop.grads), gradtap.audit(loop.grads)
    counting(Ranks, "agree", calls)
    counting(measure, "moments", calls)
    counting(measure, "squares", calls)
    norms = [before for before, _ in train(loop, by_norm, [2, 1, 3])]
    watch.remove()
    assert [call for call in calls if call != "moments"] == ["agree"] * 3 and calls.count("moments") <= 3
    assert (audit.steps, audit.findings, audit.unchecked) == (3, [], {})
    assert guard._history.applied == pytest.approx(norms)
    assert dist.get_rank() or [record.norm for record in read_log(tmp_path).records] == pytest.approx(norms)


class Largest(Monitor):
    """The example in docs/architecture.md."""

    request, norm = "the largest norm", 0.0

    def on_step(self, record):
        self.norm = max(self.norm, record.gradient.norm)


@on_ranks(0)
def test_a_new_monitor_is_one_method():
    largest = Largest((loop := Loop()).grads._view)
    assert max(train(loop, by_norm, [1, 4, 2]))[0] == pytest.approx(largest.norm)


class PreemptedError(RuntimeError):
    pass


def preempt(number, frame):
    signal.signal(number, signal.SIG_DFL)
    raise PreemptedError


@pytest.mark.parametrize("background", [False, True])
@on_ranks(0)
def test_what_a_signal_handler_raises_always_reaches_the_script(tmp_path, background):
    gc.disable()  # Python itself drops what is raised inside a finalizer.
    for attempt in range(60):
        torch.set_grad_enabled(True)  # The last signal may have come while torch was entering or leaving `no_grad`.
        loop = Loop()
        gradtap.watch(loop.grads, tmp_path / str(attempt), noise=32, updates=True, background=background)
        gradtap.audit(loop.grads)
        loop.train()
        signal.signal(signal.SIGALRM, preempt)
        with pytest.raises(PreemptedError):
            signal.setitimer(signal.ITIMER_REAL, 0.0002 * (attempt + 1))
            while signal.getsignal(signal.SIGALRM) is preempt:
                loop.train()


@on_ranks(0)
def test_a_handlers_timeout_is_not_taken_for_a_file_system_without_locks(tmp_path):
    def time_out(number, frame):
        signal.signal(number, signal.SIG_DFL)
        raise TimeoutError

    signal.signal(signal.SIGALRM, time_out)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(fcntl, "lockf", lambda *_: signal.raise_signal(signal.SIGALRM))
        gradtap.watch((loop := Loop()).grads, tmp_path)
        loop.train()


@contextlib.contextmanager
def out_of_memory(owner, name, ranks):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("out of memory")

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() in ranks:
            patch.setattr(owner, name, fail)
        yield


@on_ranks(2)
def test_a_loss_that_one_rank_could_not_take_is_left_out_of_its_line(tmp_path):
    handle = gradtap.watch((loop := on_ddp()).grads, tmp_path)
    loop.train()
    with out_of_memory(losses, "_term", [1]):
        loop.train()
    loop.train()
    handle.remove()
    dist.barrier()
    assert ["loss" in line for line in strict_lines(tmp_path)[1:]] == [True, False, True]


@pytest.mark.parametrize("background", [False, True])
@on_ranks(2)
def test_a_rank_that_fails_after_the_agreement_leaves_no_collective_unpaired(tmp_path, background):
    piggyback.STORE_BYTES, loop = 0, on_ddp()
    handle = gradtap.watch(loop.grads, tmp_path, histograms=True, ratios=True, background=background)
    loop.train()
    handle.recorder.drain()
    with out_of_memory(statistics.Moments, "finish", [1]):
        loop.train()
        if dist.get_rank():  # The first rank's thread may be waiting for this one's next step.
            handle.recorder.drain()
    loop.train(2)
    handle.remove()
    dist.barrier()
    assert logged_steps(tmp_path) == ([0, 2, 3] if background else [0, 1, 2, 3])


@on_ranks(2)
def test_a_watchs_failure_does_not_reach_the_training_through_a_guard(tmp_path):
    gradtap.watch((loop := on_ddp()).grads, tmp_path, histograms=True)
    guard = gradtap.guard(loop.grads)
    with out_of_memory(measurement, "Histograms", [1]):
        norms = train(loop, by_norm, [1])
    norms += train(loop, by_norm, [1])
    assert guard._history.applied == pytest.approx([before for before, _ in norms], rel=1e-5)
    assert dist.get_rank() or [(record.step, record.gap) for record in read_log(tmp_path).records] == [(1, 1)]


@on_ranks(2)
def test_ranks_on_either_side_of_the_size_that_is_copied_agree(tmp_path):
    measurement._COPIED_VALUES, loop = 1000 * dist.get_rank(), on_ddp()
    handle = gradtap.watch(loop.grads, tmp_path, ratios=True, background=True)
    norms = train(loop, by_norm, [1, 1])
    handle.remove()
    if dist.get_rank() == 0:
        assert_logged(tmp_path, norms)


def average(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        dist.all_reduce(parameter.grad.div_(2))


def test_a_failure_between_collectives_is_raised_and_not_swallowed(tmp_path):
    def body():
        gradtap.watch((loop := on_ddp()).grads, tmp_path)
        loop.optimizer.register_step_pre_hook(average)
        with (
            out_of_memory(gather.Gather, "buckets", [0, 1]),
            pytest.raises(torch.OutOfMemoryError),
            loop.model.no_sync(),
        ):
            loop.train()

    run_on_ranks(body, 2)


@on_ranks(2)
def test_quick_steps_are_all_logged(tmp_path):
    recorder.MOST_WAITING, loop = 8, on_ddp()
    handle = gradtap.watch(loop.grads, tmp_path, background=True)
    with told() as texts:
        for step in range(400):
            loop.train(factor=300.0 if step % 20 == 19 else 1.0)
        handle.remove()
    if dist.get_rank() == 0:
        assert logged_steps(tmp_path) == list(range(400)) and all(text.startswith("Spike") for text in texts)
        assert [one.first for one in review(read_log(tmp_path), "").findings] == list(range(19, 400, 20))


@on_ranks(0)
def test_a_stalled_disk_holds_nothing_up_and_its_gap_is_told_in_place(tmp_path):
    loop, disk, append, is_stalled = Loop(), threading.Event(), LogWriter.append, threading.Event()
    LogWriter.append = lambda *arguments: (is_stalled.set(), disk.wait(), append(*arguments))
    watch_outputs.MOST_UNWRITTEN = 0
    handle = gradtap.watch(loop.grads, tmp_path, background=True)
    loop.train()
    is_stalled.wait()
    loop.train(5)
    handle.recorder.drain()
    disk.set()
    while len(strict_lines(tmp_path)) < 3 if any(path.stat().st_size for path in tmp_path.iterdir()) else True:
        time.sleep(0.01)
    loop.train()
    handle.remove()
    assert [(record.step, record.gap) for record in read_log(tmp_path).records] == [(0, 0), (1, 0), (6, 4)]
    assert any("4 steps could not be" in message.text for message in review(read_log(tmp_path), "").messages)


@on_ranks(2)
def test_a_large_gradient_that_ddp_did_not_reduce_is_never_logged_as_one_ranks_own(tmp_path):
    measurement.UNREDUCED_BYTES, loop = 0, on_ddp()
    handle, averaging = (
        gradtap.watch(loop.grads, tmp_path, background=True),
        loop.optimizer.register_step_pre_hook(average),
    )
    (loop.model.module(torch.randn(32, 4)).square().mean() * (1 + 5 * dist.get_rank())).backward()
    mean, own = loop.grads.norm(), norm_of(loop.model)
    loop.optimizer.step()
    averaging.remove()
    with told() as texts:
        (loop.model.module(torch.randn(32, 4)).square().mean() * (1 + 5 * dist.get_rank())).backward()
        loop.optimizer.step()
        handle.remove()
    assert not math.isclose(mean, own, rel_tol=0.1) and "each rank steps on its own gradient" in texts[0]
    assert dist.get_rank() or [record.norm for record in read_log(tmp_path).records] == [pytest.approx(mean)]
