"""Ranks that disagree, fail or die get errors, never a hang, and training goes on where it can."""

import contextlib
import os
import signal

import pytest
import torch
import torch.distributed as dist

import gradtap
from gradtap.comm import agreement
from gradtap.kernels import blocks
from gradtap.ops import gather
from tests.harness.ranks import GPU, on_ranks, run_on_ranks
from tests.harness.run import Run
from tests.setups import named

# DDP's step has no collective and ZeRO's has several, so a rank that falls behind meets different things.
engines = pytest.mark.parametrize("engine", ["ddp", "zero2"])


def start(engine, timeout=30.0):
    run = Run(named(engine), accumulation=1)
    run.attach(timeout=timeout)
    return run


@contextlib.contextmanager
def impatient(run):
    """A short time-out on rank 0 alone, so that a busy machine cannot fail the calls that should succeed."""
    run.grads._view.tap.timeout = 0.6 if dist.get_rank() == 0 else 30.0
    yield
    run.grads._view.tap.timeout = 30.0


def settle(victim):
    """Holds back a rank that is about to die until the others' collectives are over. NCCL's own barrier is one."""
    store = dist.distributed_c10d._get_default_store()
    dist.barrier()
    store.set(f"settled {dist.get_rank()}", "")
    if dist.get_rank() == victim:
        store.wait([f"settled {rank}" for rank in range(dist.get_world_size())])


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.quick
@engines
@on_ranks(3)
def test_a_call_on_one_rank_alone(engine):
    run = start(engine)
    agreement.WARN_AFTER = 0.2

    def log():
        for _ in range(2 if dist.get_rank() == 0 else 0):
            with (
                pytest.warns(gradtap.GradtapWarning, match=r"norms\(ord=2\) on rank 0 .* waited .* for ranks 1, 2"),
                pytest.raises(gradtap.RankMismatchError, match=r"not joined by ranks 1, 2 .* on every rank"),
            ):
                run.grads.norms()
        dist.barrier()

    run.backward(0)
    with impatient(run):
        log()
    run.match_absence()
    run.job.step()
    run.finish()
    run.step(after=run.check_gradients)


@engines
@on_ranks(3)
def test_different_calls_fail_at_once_on_all_ranks(engine):
    run, rank = start(engine, timeout=1000.0), dist.get_rank()
    grads, names = run.grads, run.grads.names

    def disagree():
        for call, message in [
            (lambda: grads[names[rank > 0]], r"rank 0: __getitem__\('gain'\).*ranks 1, 2: __getitem__\('embed"),
            (lambda: grads["typo" if rank == 2 else "gain"], "On rank 2: no parameter is called 'typo'"),
            (lambda: grads.norm() if rank else grads.weights.norm(), r"weights\.norm"),
            (lambda: grads.select(names[rank]).stats(), "different parameters"),
            (lambda: grads.scale_(rank), r"scale_\(1\)"),
            (lambda: grads.update({"gain": torch.tensor([rank + 0.0])}), "different parameters or values"),
            (lambda: grads.deliver({names[rank]: torch.ones(run.parameters[names[rank]].shape)}), "different"),
        ]:
            with pytest.raises(gradtap.RankMismatchError, match=message):
                call()
        with pytest.raises(ValueError, match="has the shape"):
            grads["gain"] = torch.ones(2 if rank == 1 else 1)
        with pytest.raises(gradtap.RankMismatchError, match="nothing was written"), grads.materialize():
            next(p for _, p in run.job.named_parameters()).grad += rank
        with pytest.raises(OSError if rank == 1 else gradtap.GradtapError, match="one rank"), grads.materialize():
            next(p for _, p in run.job.named_parameters()).grad += 1
            if rank == 1:
                raise OSError("one rank fails")
        run.check_gradients()

    run.step(after=disagree)


@on_ranks(3)
def test_ranks_at_different_micro_batches():
    run = Run(named("ddp"))
    for micro in range(1 + (dist.get_rank() == 0)):
        run.backward(micro)
    with pytest.raises(gradtap.RankMismatchError, match=r"backward 2.*backward 1"):
        run.grads.norm()


@on_ranks(3)
def test_local_calls_never_communicate():
    run = start("zero2", timeout=1000.0)

    def look():
        if dist.get_rank() == 1:
            grads = run.grads.select("blocks.*")
            grads.before_step(lambda g: g.local())
            assert grads.local() and len(grads) == len(list(grads)) and "gain" not in grads
            assert "DeepSpeed ZeRO-2 on 3 ranks, step 0" in repr(grads.weights)

    run.step(after=look)


@engines
@pytest.mark.parametrize("others", ["read", "go on"])
@on_ranks(3)
def test_an_exception_in_a_hook_on_one_rank(engine, others):
    """If the others' hooks fail with it, nobody steps. If they have gone on, this rank steps too, and then raises."""
    run, failing = start(engine), dist.get_rank() == 0

    def hook(grads):
        if failing:
            raise ZeroDivisionError
        if others == "read":
            grads.norm()

    handle = run.grads.before_step(hook)
    run.backward(0)
    run.match_absence()
    elsewhere = pytest.raises(gradtap.RankMismatchError, match="ZeroDivision") if others == "read" else None
    with contextlib.nullcontext() if others == "read" else impatient(run):
        with pytest.raises(ZeroDivisionError) if failing else elsewhere or contextlib.nullcontext():
            run.job.step()
        dist.barrier()
    handle.remove()
    assert run.grads.step == (others == "go on")
    if others == "read":
        run.job.step()
    run.job.optimizer.zero_grad()
    run.finish()
    run.step(after=run.check_gradients)


@on_ranks(3)
def test_a_rank_that_leaves_items_early():
    gather.BUCKET_BYTES = 400
    run = start("zero2")

    def after():
        with pytest.raises(gradtap.RankMismatchError, match=r"items\(\) at"):
            for _ in run.grads.items():
                if dist.get_rank() == 1:
                    break
            run.grads.norm()
        for _ in run.grads.items():
            break  # all together: that is fine
        run.check_gradients()

    run.step(after=after)


@pytest.mark.parametrize("victim", [0, 2], ids=["the store's host", "another"])
def test_a_rank_killed_before_a_call(victim):
    def body():
        run = start("ddp")
        run.grads._view.tap.timeout = 2.0
        run.backward(0)
        settle(victim)
        if dist.get_rank() == victim:
            die()
        with pytest.raises(gradtap.RankMismatchError) as caught:
            run.grads.norm()
        return str(caught.value)

    for rank, message in enumerate(run_on_ranks(body, may_die=[victim])):
        assert rank == victim or ("hosts the c10d store" if victim == 0 else "not joined by rank 2") in message


def test_a_rank_killed_while_data_moves(capfd):
    """Gloo raises. NCCL works in the background, so there torch's watchdog prints the error and ends the process."""

    def body():
        run = start("fsdp2")
        run.backward(0)
        run.grads.gather()  # NCCL connects on first use
        settle(victim=2)
        if dist.get_rank() == 2:
            dist.broadcast = dist.all_gather_into_tensor = dist.all_gather_single = die
        with pytest.raises(RuntimeError, match=r"(?i)connection|read error"):
            run.grads.gather()["gain"].cpu()
        return "raised"

    if GPU:
        assert run_on_ranks(body, may_die=range(3)) == [None] * 3
        assert "ncclRemoteError" in capfd.readouterr().err
    else:
        assert run_on_ranks(body, may_die=[2]) == ["raised", "raised", None]


@on_ranks(3)
def test_the_store_does_not_fill_up():
    run = start("ddp")
    store, counts = dist.distributed_c10d._get_default_store(), []
    for _ in range(2):
        for _ in range(10):
            run.grads.detach()
            run.attach().weights.norm()
        dist.barrier()
        counts.append(store.num_keys())
        dist.barrier()
    assert counts[0] == counts[1]


@pytest.mark.parametrize("call", ["norms", "stats", "histograms"])
@on_ranks(3)
def test_a_rank_that_fails_while_it_measures(call):
    run = start("zero2")

    def out_of_memory(*_, **__):
        raise MemoryError("no room")

    def after():
        with pytest.MonkeyPatch.context() as patch:
            if dist.get_rank() == 1:
                patch.setenv("GRADTAP_TRITON", "0")
                patch.setattr(blocks.Block, "flat", out_of_memory)
                patch.setattr(torch, "_foreach_norm", out_of_memory)
                patch.setattr(torch, "bucketize", out_of_memory)
            expected = MemoryError if dist.get_rank() == 1 else gradtap.GradtapError
            with pytest.raises(expected, match="no room"):
                getattr(run.grads, call)()
        run.check_gradients()

    run.step(after=after)
