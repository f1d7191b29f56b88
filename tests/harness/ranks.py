"""Real ranks for a test: forked from this process, so that engines are imported once, and ended at a time limit."""

import contextlib
import faulthandler
import functools
import gc
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from tests.harness.gpus import hide_from_this_process, take_gpu

GPU = bool(os.environ.get("GRADTAP_TEST_GPU"))
if GPU:
    hide_from_this_process()


def device():
    return torch.device("cuda", torch.cuda.current_device()) if GPU else torch.device("cpu")


def run_on_ranks(body, ranks=3, *, limit=180, may_die=()):
    """What `body()` returns on each rank. With `ranks=0` it runs in one process without torch.distributed.

    A failed assertion on any rank is raised here as an AssertionError; any other exception, or a hang, as a
    RuntimeError. The ranks in `may_die` may exit without an answer.
    """
    context = multiprocessing.get_context("fork")
    gc.freeze()  # engines call gc.collect() often; this spares each rank a walk over all that was imported
    workers, results = {}, {}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for rank in range(max(ranks, 1)):
            receiver, sender = context.Pipe()
            process = context.Process(target=_work, args=(body, rank, ranks, listener, sender, limit))
            process.start()
            sender.close()
            workers[receiver] = rank, process
    gc.unfreeze()
    try:
        deadline, waiting = time.monotonic() + limit, set(workers)
        while waiting:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                raise RuntimeError(f"ranks {sorted(workers[pipe][0] for pipe in waiting)} hung; see their stacks")
            for pipe in ready:
                waiting.remove(pipe)
                rank = workers[pipe][0]
                try:
                    failure, results[rank] = pipe.recv()
                except (EOFError, ConnectionResetError):
                    failure, results[rank] = (None, None) if rank in may_die else (RuntimeError, "the process died")
                if failure:
                    raise failure(f"on rank {rank}:\n{results[rank]}")
    finally:
        for pipe, (_, process) in workers.items():
            process.kill()
            with contextlib.suppress(ProcessLookupError):  # Megatron's checkpoints leave processes of their own.
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
            pipe.close()
    return [results[rank] for rank in sorted(results)]


def on_ranks(ranks=3, **options):
    """Decorates a test, so that its body runs on each of the ranks."""

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **kwargs):
            run_on_ranks(lambda: test(*args, **kwargs), ranks, **options)

        return run

    return decorate


def _work(body, rank, ranks, listener, pipe, limit):
    os.setpgid(0, 0)
    faulthandler.dump_traceback_later(limit - 1, file=sys.__stderr__)
    try:
        if ranks:
            _join(rank, ranks, listener, limit)
        torch.manual_seed(0)
        answer = None, body()
    except BaseException as error:
        failed = isinstance(error, AssertionError) or type(error).__name__ == "Failed"
        answer = AssertionError if failed else RuntimeError, traceback.format_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(answer)
    time.sleep(limit)  # stay, with the store and the connections, until every rank has answered


def _join(rank, ranks, listener, limit):
    port, timeout = listener.getsockname()[1], timedelta(seconds=limit)
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(ranks))
    os.environ.update(sizes, RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
    os.environ["RES_OPTIONS"] = "attempts:0"  # or the store would ask a name server who 127.0.0.1 is
    if GPU:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        take_gpu(rank, ranks)
    hosting = {"master_listen_fd": listener.detach()} if rank == 0 else {}
    if torch.__version__ < "2.6":
        hosting["use_libuv"] = False  # there it takes no socket
    listener.close()
    store = dist.TCPStore("127.0.0.1", port, ranks, rank == 0, timeout, wait_for_workers=False, **hosting)
    if torch.__version__ < "2.6":
        store = dist.PrefixStore("", store)  # torch logs its repr, which there can fail for the store's host
    if torch.__version__.startswith("2.13."):
        _give_gloo_one_thread()
    dist.init_process_group("nccl" if GPU else "gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)


def _give_gloo_one_thread():
    """With the usual two, a coalesced all-gather can corrupt the heap. docs/engines.md says how."""
    create = dist.ProcessGroupGloo.__init__

    def with_one_thread(group, store, rank, size, timeout):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
        options._threads, options._timeout = 1, timeout
        create(group, store, rank, size, options)

    dist.ProcessGroupGloo.__init__ = with_one_thread
