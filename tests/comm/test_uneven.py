"""Under DDP on real ranks: inputs that run out early under torch's `Join`, and a rank that is late for a monitor."""

import contextlib
import math

import pytest
import torch
import torch._dynamo  # Optimizers import it on first use, which would cost every forked rank a second.
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradtap
from gradtap.comm import agreement
from gradtap.comm.clock import Clock
from tests.comm.simulated import NEVER
from tests.harness.ranks import device, on_ranks
from tests.monitor.common import strict_lines, told


class Loop:
    """The weight's gradient is the mean of the ranks' inputs. Rank r feeds `value + r`."""

    def __init__(self, **options):
        self.rank = dist.get_rank()
        self.model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False, device=device()))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.grads = gradtap.attach(self.model, self.optimizer, timeout=NEVER, **options)
        self.tap, self.measured = self.grads._view.tap, []

    def backward(self, value=1.0):
        self.optimizer.zero_grad()
        self.model(torch.tensor([value + self.rank], device=device())).backward()

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()

    def join(self, *steps):
        with self.model.join():
            self.train(steps[self.rank])

    def monitor(self, _=None):
        """Notes each step, by the common count, in which all ranks have met."""
        with contextlib.suppress(gradtap.RankMismatchError):
            with self.tap.call("monitor()", optional=True):
                pass
            self.measured.append(self.tap.binding.clock.steps)


@on_ranks(3)
def test_calls_work_after_join():
    loop = Loop()
    clock = loop.tap.binding.clock
    loop.join(1, 4, 2)
    assert loop.grads.weights.norm() == pytest.approx(abs(loop.model.module.weight.item()))
    assert (clock.steps, clock.missed) == (4, [3, 0, 2][loop.rank])
    loop.join(3, 1, 3)
    loop.backward(5.0)
    assert loop.grads.norm() == pytest.approx(6.0)
    assert (loop.grads.step, clock.missed) == (7, [3, 2, 2][loop.rank])


@pytest.mark.parametrize("epochs", [[(1, 3)], [(1, 3), (3, 1)]], ids=["unequal counts", "equal counts"])
@on_ranks(2)
def test_what_is_kept_of_different_steps_is_refused(epochs):
    loop = Loop(keep=True)
    for steps in epochs:
        loop.join(*steps)
    for _ in range(2):
        with pytest.raises(gradtap.RankMismatchError, match=r"Join.* after the next backward"):
            loop.grads.norm()
    loop.train(1)
    assert loop.grads.norm() == pytest.approx(1.5)


@on_ranks(2)
def test_a_monitor_leaves_a_gap_under_join_and_goes_on():
    loop, agreement.OPTIONAL_TIMEOUT = Loop(), NEVER
    loop.grads.before_step(loop.monitor)
    with loop.model.join():
        loop.train(2)
        if loop.rank == 1:
            agreement.OPTIONAL_TIMEOUT = 0.05
            loop.train(1)
            agreement.OPTIONAL_TIMEOUT = NEVER
            loop.train(3)
    loop.train(3)
    # The first step after it is measured only if the rank that was away comes first.
    assert loop.measured in ([0, 1, 7, 8], [0, 1, 6, 7, 8])


@on_ranks(2)
def test_a_rank_that_is_late_for_a_monitor_costs_one_gap():
    loop, store = Loop(), dist.distributed_c10d._get_default_store()
    for step in range(3):
        loop.backward()
        agreement.OPTIONAL_TIMEOUT = 0.05 if (step, loop.rank) == (1, 0) else NEVER
        if (step, loop.rank) == (1, 1):
            store.wait(["gave up in step 1"])
        loop.monitor()
        store.set(f"gave up in step {step}", "")
        assert loop.grads.norm() == pytest.approx(1.5)
        loop.optimizer.step()
    assert loop.measured == [0, 2]


@pytest.mark.parametrize("watched", [False, True])
@on_ranks(3)
def test_guard_holds_nothing_up_under_join_and_still_skips_a_nan(watched, tmp_path):
    loop, agreement.OPTIONAL_TIMEOUT = Loop(), 1.0
    guard = gradtap.guard(loop.grads)
    if watched:
        gradtap.watch(loop.grads, tmp_path)
    with told() as warnings:
        with loop.model.join():
            for value in [1.0, 1.0, math.nan if loop.rank == 1 else 1.0, 1.0][: 4 if loop.rank else 1]:
                loop.backward(value)
                loop.optimizer.step()
        loop.train(1)
        agreement.OPTIONAL_TIMEOUT = NEVER
        loop.backward(math.inf)
        loop.optimizer.step()
    assert guard.skipped == [2] * bool(loop.rank) + [5]
    assert math.isfinite(loop.grads.weights.norm())
    assert not loop.rank or "run out of input" in str(warnings)


@pytest.mark.parametrize(("every", "short_rank"), [(1, 0), (1, 1), (3, 0), (3, 1)])
@pytest.mark.parametrize("background", [False, True])
@on_ranks(2)
def test_watch_records_a_gap_under_join(every, short_rank, background, tmp_path):
    loop, agreement.OPTIONAL_TIMEOUT = Loop(), 1.0
    watch = gradtap.watch(loop.grads, tmp_path, every, background=background)
    with told() as warnings:
        loop.join(*[2 if rank == short_rank else 7 for rank in range(2)])
        loop.train(1)
        agreement.OPTIONAL_TIMEOUT = NEVER  # From here on, no step may be missed however busy the machine is.
        loop.train(8)
        watch.remove()
    assert len(warnings) <= 1 and (warnings or loop.rank == short_rank)
    if loop.rank == 0:
        lines = strict_lines(tmp_path)[1:]
        assert lines[-1]["step"] == 15 and all(line["norm"] == pytest.approx(1.5) for line in lines)
        assert not any(2 <= line["step"] < 7 or line["step"] % every for line in lines)
        assert len(lines) + sum(line.get("gap", 0) for line in lines) == len(range(0, 16, every))


@on_ranks(3)
def test_a_scripts_own_messages_do_not_put_ranks_out_of_step():
    loop, message = Loop(keep=True), torch.zeros(1, device=device())
    loop.train(1)
    if loop.rank < 2:
        (dist.send, dist.recv)[loop.rank](message, 1 - loop.rank)
    for _ in range(2):
        assert loop.grads.norm() == pytest.approx(2.0)
        loop.train(1)


def test_without_groups_a_rank_with_fewer_steps_is_behind():
    ahead, behind = Clock("attachment 1"), Clock("attachment 1")
    ahead.tick()
    assert ahead.now().is_ahead_of(behind.now()) and not behind.now().has_reached(ahead.now())
    behind.tick()
    assert ahead.now() == behind.now()
