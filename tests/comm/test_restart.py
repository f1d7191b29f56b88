"""A store that outlives its ranks holds whatever they had written when they died."""

import contextlib
import itertools
import json
import os
import random
import time

import pytest
import torch
import torch._dynamo  # Optimizers import it on first use, which would cost every forked rank a second.
import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.nn.parallel import DistributedDataParallel

import gradtap
from gradtap.comm import agreement
from gradtap.comm.agreement import Channel
from gradtap.comm.proposals import Proposal
from tests.comm.simulated import NEVER, Connection, Killed, Server, together
from tests.harness.ranks import on_ranks, run_on_ranks

SCRIPT = "from tests.comm.test_restart import one_attempt; import sys; one_attempt(sys.argv[1])"


def one_attempt(directory):
    """The first attempt dies while rank 0 waits in `attach`, the second after some calls, and the third ends well."""
    attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
    dist.init_process_group("gloo")
    store = dist.distributed_c10d._get_default_store()
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    if rank == 1:
        assert store.add("attempts", 1) == attempt + 1  # The store is the same one throughout.
        # Gloo would itself trip over the addresses of the dead, which is not what is tested here.
        for key in store.list_keys():
            if "cpu/" in key:
                store.delete_key(key)
    dist.barrier()
    if attempt == 0 and rank == 1:
        while not any("proposals" in key for key in store.list_keys()):
            time.sleep(0.01)
        os._exit(1)
    grads = gradtap.attach(model, torch.optim.SGD(model.parameters()), timeout=10)
    model(torch.tensor([10.0 * attempt + rank])).backward()
    norm = grads.norm()
    with open(f"{directory}/{attempt}-{rank}.json", "w") as file:  # noqa: PTH123
        json.dump(norm, file)
    dist.barrier()
    os._exit(1 if attempt == 1 else 0) if attempt == 1 else dist.destroy_process_group()


def test_restarts_by_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    options = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 2 --start-method fork --run-path"

    def launch():
        os.environ["RES_OPTIONS"] = "attempts:0"
        torchrun.main([*options.split(), str(tmp_path / "train.py"), str(tmp_path)])

    run_on_ranks(launch, 0)
    norms = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert norms == pytest.approx({"1-0": 10.5, "1-1": 10.5, "2-0": 20.5, "2-1": 20.5})


@on_ranks(0)
def test_ranks_killed_at_any_operation_and_restarted_in_any_number():
    agreement._GRACE = 0.01
    server, attempts = Server(), itertools.count()
    stores = [server.connect() for _ in range(4)]

    def attempt(prefix, lives, delays, timeout):
        """Each call that succeeds must have been made by this attempt's ranks alone. Returns how many did."""
        name, size = str(next(attempts)), len(lives)

        def body(rank):
            connection = Connection(dist.PrefixStore(prefix, stores[rank]), lives[rank])
            channel, done = Channel(connection, rank, range(size)), 0
            time.sleep(delays[rank])
            with contextlib.suppress(Killed, gradtap.RankMismatchError):
                for _ in range(3):
                    verdict = channel.agree(Proposal("norms()", "step 0", payloads=[name]), timeout)
                    assert list(map(list, verdict.payloads)) == [[name] * size]
                    done += 1
            return done

        return together(body, range(size))

    for seed in range(30):
        draw = random.Random(seed)
        for last in (False, False, True):
            size = draw.choice([2, 3, 3, 3, 4])
            delays = [draw.choice([0, 0.003]) for _ in range(size)]
            if last:
                agreement._GRACE = 0.2
                assert attempt(str(seed), [float("inf")] * size, delays, NEVER) == [3] * size, seed
                agreement._GRACE = 0.01
            else:
                attempt(
                    str(seed), [draw.choice([0, draw.randrange(8), draw.randrange(40)]) for _ in delays], delays, 0.01
                )
