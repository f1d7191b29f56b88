"""Starts the ranks, watches them, and ends them.

The command's own process never trains, so it outlives any crash or hang and can report it. It talks with the ranks
through a c10d store. Alone, it hosts that store on loopback and starts all ranks. Under torchrun there is one such
process for each rank: it joins torchrun's store and starts that one rank.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, Std, start_processes

from gradtap.errors import BadValueError, GradtapError
from gradtap.findings.finding import Finding
from gradtap.launch import stacks
from gradtap.sample.plan import Plan
from gradtap.text import printable

STARTING = "starting the ranks"
_START_LIMIT = 600.0  # imports from a cold network disk are slow, and are no hang
_GRACE = 1.0  # a rank's death reaches its peers as an exception, which must not be taken for the cause
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@dataclass(frozen=True)
class Step:
    """The worst relative errors of one step."""

    number: int
    gradient: float
    update: float
    clipped: bool
    overflows: int
    small_gradients: Sequence[str] = ()
    """The parameters whose gradient could not be told from rounding."""
    small_updates: Sequence[str] = ()


@dataclass
class Outcome:
    ran: str | None = None
    """The engine and its version, as gradtap found it on the ranks."""
    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    seconds: float | None = None
    peak_bytes: list[int] = field(default_factory=list)
    refusal: str | None = None
    """Why the job could not run, where that is no fault of the engine."""
    bad_input: bool = False
    """Whether the refusal is about the user's model or config, which no other engine would take either."""

    def encode(self) -> str:
        return json.dumps(self, default=vars)

    @classmethod
    def decode(cls, text: str | bytes) -> Outcome:
        outcome = cls(**(fields := json.loads(text)))
        outcome.steps = [Step(**step) for step in fields["steps"]]
        outcome.findings = [Finding(**finding) for finding in fields["findings"]]
        return outcome


def joined_ranks() -> int | None:
    """How many ranks there are, if this process is one that torchrun or its like has started."""
    if all(os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return int(os.environ["WORLD_SIZE"])
    return None


class Launcher:
    """A `with` block, inside which jobs run one after the other. Print the result before leaving it."""

    def __init__(self, ranks: int, timeout: float, logs: Path | None) -> None:
        self._ranks, self._timeout, self._logs = ranks, timeout, logs
        self._joined = joined_ranks() is not None
        self._own = [int(os.environ["RANK"])] if self._joined else list(range(ranks))
        self.speaks = 0 in self._own
        """Whether this process is the one that prints."""
        self._prefix = f"gradtap/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._trials = itertools.count()

    def __enter__(self) -> Launcher:
        limit = timedelta(seconds=max(self._timeout, _START_LIMIT))
        if self._logs:
            try:
                self._logs.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise BadValueError(f"--logs: cannot make the directory {self._logs}: {error.strerror}.") from error
        if self._joined:
            try:
                self._store, self._address = next(dist.rendezvous("env://", timeout=limit))[0], {}
            except dist.DistError as error:
                raise GradtapError(f"cannot join the other ranks: {str(error).splitlines()[0]}") from error
        else:
            listener = socket.create_server(("127.0.0.1", 0))  # on its own, the store would listen on every interface
            port = listener.getsockname()[1]
            hosting: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
            try:
                self._store = dist.TCPStore("127.0.0.1", port, None, True, limit, **hosting)
            except NotImplementedError:  # in older torch, only the former server takes a socket
                self._store = dist.TCPStore("127.0.0.1", port, None, True, limit, use_libuv=False, **hosting)
            self._address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """torchrun ends all processes when one exits with a finding, so none leaves before the first has printed."""
        if self._joined and (error is None or isinstance(error, GradtapError)):
            with contextlib.suppress(RuntimeError):  # the store's host may have left
                if self._store.add(f"{self._prefix}/leaving", 1) == self._ranks:
                    self._store.set(f"{self._prefix}/left", "1")
                self._store.wait([f"{self._prefix}/left"], timedelta(seconds=60))
                time.sleep(0 if self.speaks else _GRACE)  # an error is printed after this block

    def run(self, plan: Plan) -> Outcome:
        prefix = f"{self._prefix}/{next(self._trials)}"
        store = dist.PrefixStore(prefix, self._store)
        if self.speaks:
            store.set("plan", json.dumps(vars(plan)))
        with tempfile.TemporaryDirectory(prefix="gradtap-") as scratch, self._started(plan, prefix, scratch) as ranks:
            return self._watch(plan, store, ranks)

    @contextlib.contextmanager
    def _started(self, plan: Plan, prefix: str, scratch: str) -> Iterator[Any]:
        handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        command = ("-u", "-m", "gradtap.sample.worker", prefix, str(os.getpid()), str(self._timeout), scratch)
        ranks = None
        try:
            ranks = start_processes(
                plan.engine,
                sys.executable,
                dict.fromkeys(range(len(self._own)), command),
                {index: self._environment(plan, rank) for index, rank in enumerate(self._own)},
                DefaultLogsSpecs(str(self._logs or scratch), redirects=Std.ALL),
            )
            for number in (number for number, handler in handlers.items() if handler is signal.SIG_IGN):
                signal.signal(number, signal.SIG_IGN)  # Torch has put its own handler there, even under nohup.
            yield ranks
        except SignalException as error:
            raise (KeyboardInterrupt if error.sigval == signal.SIGINT else SystemExit(128 + error.sigval)) from None
        finally:
            for number in _SIGNALS:  # a second Ctrl-C must not cut this short
                signal.signal(number, signal.SIG_IGN)
            if ranks is not None:
                ranks.close(signal.SIGKILL)
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _environment(self, plan: Plan, rank: int) -> dict[str, str]:
        values = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"} if plan.device == "cpu" else {}
        if self._joined:
            return {**values, "LOCAL_SIZE": os.environ.get("LOCAL_WORLD_SIZE", "1")}
        defaults = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        values |= {name: os.environ.get(name, value) for name, value in defaults.items()}
        values |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(plan.ranks))
        return {**values, **self._address, "RANK": str(rank), "LOCAL_RANK": str(rank)}

    def _watch(self, plan: Plan, store: dist.Store, ranks: Any) -> Outcome:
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
            elif death := self._death(ranks, stage):
                proposal = Outcome(findings=[death])
            elif failed_at is not None:
                proposal = Outcome.decode(store.get("failure")) if now - failed_at > _GRACE else None
            elif now - last_beat > max(self._timeout, _START_LIMIT * (stage == STARTING)):
                text = f"no progress for {now - last_beat:.0f} s, while {stage}: {self._whereabouts(store, ranks)}"
                proposal = Outcome(findings=[Finding("hang", text)])

            if proposal is None:
                time.sleep(0.1)
                continue
            outcome = Outcome.decode(store.get("so far")) if store.check(["so far"]) else Outcome()
            outcome.findings += proposal.findings
            outcome.refusal, outcome.bad_input = proposal.refusal, proposal.bad_input
            store.compare_set("outcome", "", outcome.encode())
        return Outcome.decode(store.get("outcome"))

    def _death(self, ranks: Any, stage: str) -> Finding | None:
        """Ranks never exit by themselves: they report, and wait to be ended."""
        for index, rank in enumerate(self._own):
            if (code := ranks.subprocess_handlers[index].proc.poll()) is None:
                continue
            if code == -signal.SIGKILL:
                return Finding("memory", f"rank {rank} was killed while {stage}, as when the host runs out of memory")
            how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            output = Path(ranks.stderrs[index]).read_text(errors="replace")
            said = output.partition(stacks.FATAL)[0].strip().splitlines()[-1:]
            clues = [*filter(None, [stacks.place_in(output)]), *(f"its last words: {line[:200]}" for line in said)]
            return Finding("crash", printable("; ".join([f"rank {rank} {how} while {stage}", *clues])))
        return None

    def _whereabouts(self, store: dist.Store, ranks: Any) -> str:
        """Have each rank print its stack, and group the ranks by where they are."""
        stacks.request(ranks.pids().values())
        for index, rank in enumerate(self._own):
            store.set(f"place/{rank}", stacks.place_in(Path(ranks.stderrs[index]).read_text(errors="replace")))
        time.sleep(_GRACE * self._joined)
        told = {rank: store.get(key) for rank in range(self._ranks) if store.check([key := f"place/{rank}"])}
        return stacks.by_place({rank: told.get(rank, b"").decode() or "unknown" for rank in range(self._ranks)})
