"""Runs the ranks as a job, as `check --` runs a user's command, and waits for their outcome.

The command's own process never trains, so it outlives any crash or hang and can report it. It talks with the ranks
through a c10d store. Alone, it hosts that store on loopback and starts all ranks. Under torchrun there is one such
process for each rank: it joins torchrun's store and starts that one rank.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from gradtap import network
from gradtap.errors import BadValueError, GradtapError
from gradtap.findings.finding import Finding
from gradtap.launch import stacks, watchdog
from gradtap.launch.job import Job, new_files, running
from gradtap.launch.orders import Orders
from gradtap.sample.outcome import Outcome
from gradtap.sample.plan import Plan
from gradtap.text import printable

STARTING = "starting the ranks"
_START_LIMIT = 600.0  # imports from a cold network disk are slow, and are no hang
_GRACE = 1.0  # a rank's death reaches its peers as an exception, which must not be taken for the cause


class _Rank(NamedTuple):
    number: int
    process: subprocess.Popen[bytes]
    log: Path


def joined_ranks() -> int | None:
    """How many ranks there are, if this process is one that torchrun or its like has started."""
    if all(os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return int(os.environ["WORLD_SIZE"])
    return None


@contextlib.contextmanager
def launcher(ranks: int, timeout: float, logs: Path | None) -> Iterator[Launcher]:
    """Jobs run one after the other inside the block. Print the result before leaving it."""
    if logs:
        try:
            logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadValueError(f"--logs: cannot make the directory {logs}: {error.strerror}.") from error
    with watchdog.home() as home:
        found = Launcher(ranks, timeout, logs, home)
        try:
            yield found
        except GradtapError:
            found.wait_for_others()
            raise
        found.wait_for_others()


class Launcher:
    def __init__(self, ranks: int, timeout: float, logs: Path | None, home: Path) -> None:
        self._ranks, self._timeout, self._logs, self._home = ranks, timeout, logs, home
        self._joined = joined_ranks() is not None
        self._own = [int(os.environ["RANK"])] if self._joined else list(range(ranks))
        self.speaks = 0 in self._own
        """Whether this process is the one that prints."""
        self.new_files: list[str] = []
        """What the jobs have left on this host."""
        self._trials = itertools.count()
        limit = timedelta(seconds=max(timeout, _START_LIMIT))
        self._store = _join_store(limit) if self._joined else _host_store(limit)
        # torchrun's store serves all its attempts, and all the commands that a script runs in one.
        attempt = f"gradtap/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._prefix = f"{attempt}/{self._store.add(f'{attempt}/commands/{self._own[0]}', 1)}"
        # The ranks of several commands must see each other's writes to the user's files.
        self._files = self._store.compare_set(f"{self._prefix}/files", "", secrets.token_hex(4).upper()).decode()

    def wait_for_others(self) -> None:
        """torchrun ends all processes when one exits with a finding, so none leaves before the first has printed."""
        if self._joined:
            with contextlib.suppress(RuntimeError):  # the store's host may have left
                if self._store.add(f"{self._prefix}/leaving", 1) == self._ranks:
                    self._store.set(f"{self._prefix}/left", "1")
                self._store.wait([f"{self._prefix}/left"], timedelta(seconds=60))
                time.sleep(0 if self.speaks else _GRACE)  # an error is printed after this

    def run(self, plan: Plan) -> Outcome:
        prefix = f"{self._prefix}/{next(self._trials)}"
        store, folder = dist.PrefixStore(prefix, self._store), Path(tempfile.mkdtemp(dir=self._home))
        if self.speaks:
            store.set("plan", json.dumps(vars(plan)))
        command = [sys.executable, "-m", "gradtap.sample.worker", prefix, str(self._timeout), str(self._home)]
        with running(command, Orders(trial=True, attaches=False, files=self._files), folder, self._timeout) as job:
            ranks = [self._start(job, plan, rank, self._logs or folder) for rank in self._own]
            outcome = self._watch(plan, store, job, ranks)
        for rank in ranks:
            if stacks.place_in(dump := job.stacks.of(rank.process.pid)):
                with rank.log.open("a", encoding="utf-8") as log:
                    log.write(dump)
        self.new_files = new_files(folder)
        return outcome

    def _start(self, job: Job, plan: Plan, rank: int, logs: Path) -> _Rank:
        with tempfile.NamedTemporaryFile(
            prefix=f"{plan.engine}-rank{rank}-", suffix=".log", dir=logs, delete=False
        ) as log:
            return _Rank(rank, job.start(log, self._environment(plan, rank)), Path(log.name))

    def _environment(self, plan: Plan, rank: int) -> dict[str, str]:
        values = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"} if plan.device == "cpu" else {}
        if self._joined:
            return {**values, "LOCAL_SIZE": os.environ.get("LOCAL_WORLD_SIZE", "1")}
        defaults = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        values |= {name: os.environ.get(name, value) for name, value in defaults.items()}
        values |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(plan.ranks))
        values |= {"MASTER_ADDR": network.LOOPBACK, "MASTER_PORT": str(self._store.port)}
        return {**values, "RANK": str(rank), "LOCAL_RANK": str(rank)}

    def _watch(self, plan: Plan, store: dist.Store, job: Job, ranks: Sequence[_Rank]) -> Outcome:
        """Each watcher may propose the outcome, and the first proposal stands for all."""
        began = last_beat = time.monotonic()
        beats, shown, failed_at = 0, "", None
        while not store.check(["outcome"]):
            now, proposal = time.monotonic(), None
            stage = store.get("stage").decode() if store.check(["stage"]) else STARTING
            if (count := store.add("beats", 0)) != beats:
                beats, last_beat = count, now
            if stage != shown and self.speaks:
                print(f"[{now - began:3.0f} s] {plan.engine}: {(shown := stage)}", file=sys.stderr, flush=True)
            if failed_at is None and store.check(["failure"]):
                failed_at = now

            if store.add("done", 0) == self._ranks:
                proposal = Outcome()
            elif death := _death(job, ranks, stage):
                proposal = Outcome(findings=[death])
            elif failed_at is not None:
                proposal = Outcome.decode(store.get("failure")) if now - failed_at > _GRACE else None
            elif now - last_beat > max(self._timeout, _START_LIMIT * (stage == STARTING)):
                text = f"no progress for {now - last_beat:.0f} s, while {stage}: {self._whereabouts(store, job, ranks)}"
                proposal = Outcome(findings=[Finding("hang", text)])

            if proposal is None:
                time.sleep(0.1)
                continue
            outcome = Outcome.decode(store.get("so far")) if store.check(["so far"]) else Outcome()
            outcome.findings += proposal.findings
            outcome.refusal, outcome.bad_input = proposal.refusal, proposal.bad_input
            store.compare_set("outcome", "", outcome.encode())
        return Outcome.decode(store.get("outcome"))

    def _whereabouts(self, store: dist.Store, job: Job, ranks: Sequence[_Rank]) -> str:
        """The ranks of all commands, grouped by where they are."""
        job.stacks.request([rank.process.pid for rank in ranks])
        for rank in ranks:
            store.set(f"place/{rank.number}", stacks.place_in(job.stacks.of(rank.process.pid)))
        time.sleep(_GRACE * self._joined)
        told = {rank: store.get(key) for rank in range(self._ranks) if store.check([key := f"place/{rank}"])}
        return stacks.by_place({rank: told.get(rank, b"").decode() or "unknown" for rank in range(self._ranks)})


def _death(job: Job, ranks: Sequence[_Rank], stage: str) -> Finding | None:
    """Ranks never exit by themselves: they report, and wait to be ended."""
    for rank, process, log in ranks:
        if (code := process.poll()) is None:
            continue
        if code == -signal.SIGKILL:
            return Finding("memory", f"rank {rank} was killed while {stage}, as when the host runs out of memory")
        how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        output = log.read_text("utf-8", errors="replace")
        said = output.partition(stacks.FATAL)[0].strip().splitlines()[-1:]
        place = stacks.place_in(job.stacks.of(process.pid) + output)
        clues = [*filter(None, [place]), *(f"its last words: {line[:200]}" for line in said)]
        return Finding("crash", printable("; ".join([f"rank {rank} {how} while {stage}", *clues])))
    return None


def _join_store(limit: timedelta) -> Any:
    try:
        return next(dist.rendezvous("env://", timeout=limit))[0]
    except dist.DistError as error:
        raise GradtapError(f"cannot join the other ranks: {str(error).splitlines()[0]}") from error


def _host_store(limit: timedelta) -> dist.TCPStore:
    listener = socket.create_server((network.LOOPBACK, 0))  # on its own, the store would listen on every interface
    port = listener.getsockname()[1]
    hosting: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    try:
        return dist.TCPStore(network.LOOPBACK, port, None, True, limit, **hosting)
    except NotImplementedError:  # in older torch, only the former server takes a socket
        return dist.TCPStore(network.LOOPBACK, port, None, True, limit, use_libuv=False, **hosting)
