"""Ranks as threads, each with a connection of its own to a real TCP store."""

import collections
import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from gradtap.comm.agreement import Channel
from gradtap.comm.clock import Time
from gradtap.comm.proposals import Proposal
from gradtap.errors import RankMismatchError

NEVER = 1000.0
"""A time-out that no test waits for. A call that did would be reported as a hang."""


def at(step, request="norms()", missed=0, **more):
    """A call just before a step, in a loop with one collective a step, on a rank that has left `missed` steps out."""
    return Proposal(request, "attachment 1", time=Time("attachment 1", step - missed, step + 1, 0), **more)


def watch(step, missed=0):
    return at(step, "watch()", missed, optional=True)


class Killed(BaseException):
    pass


class Connection(dist.Store):
    """Counts what goes to the store and back. After `life` operations it is dead, as if its process had been killed."""

    def __init__(self, store, life=float("inf")):
        super().__init__()
        self.store, self.life = store, life
        self.operations, self.nbytes = collections.Counter(), collections.Counter()

    def forward(self, name, *arguments):
        if self.operations.total() >= self.life:
            raise Killed
        self.operations[name] += 1
        answer = getattr(self.store, name)(*arguments)
        self.nbytes[name] += sum(len(part) for part in (*arguments, answer) if isinstance(part, str | bytes))
        return answer


for _name in ("add", "append", "check", "compare_set", "delete_key", "get", "set", "wait"):
    setattr(Connection, _name, lambda self, *arguments, name=_name: self.forward(name, *arguments))
Connection.deleteKey = Connection.delete_key  # This is the name by which torch calls it in a store written in Python.


class Server:
    def __init__(self):
        os.environ["RES_OPTIONS"] = "attempts:0"  # Otherwise the store would ask a name server who 127.0.0.1 is.
        with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
            self.port = listener.getsockname()[1]
            self.store = dist.TCPStore(
                "127.0.0.1", self.port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )

    def connect(self, prefix=""):
        return dist.PrefixStore(prefix, dist.TCPStore("127.0.0.1", self.port))


class World:
    """Ranks that have made one call together, as after `attach`."""

    def __init__(self, size):
        self.server = Server()
        self.connections = [Connection(self.server.connect()) for _ in range(size)]
        self.channels = [Channel(connection, rank, range(size)) for rank, connection in enumerate(self.connections)]
        assert self.call(dict.fromkeys(range(size), Proposal("attach()", "attaching"))) == [""] * size
        for connection in self.connections:
            connection.operations.clear()
            connection.nbytes.clear()

    def failure(self, rank, proposal, timeout=NEVER):
        """Why the call fails, or "" if it does not."""
        try:
            return self.channels[rank].agree(proposal, timeout).mismatch
        except RankMismatchError as error:
            return str(error)

    def call(self, proposals, timeout=NEVER):
        """The failure of each rank that `proposals` has one for."""
        return together(lambda rank: self.failure(rank, proposals[rank], timeout), proposals)

    @contextlib.contextmanager
    def waiting(self, rank, proposal):
        """Begins the block once the rank has voted. After it, the list holds the rank's failure."""
        pool, outcome, operations = ThreadPoolExecutor(), [], self.connections[rank].operations
        waits = operations["wait"]
        future = pool.submit(self.failure, rank, proposal)
        while operations["wait"] == waits and not future.done():
            os.sched_yield()
        yield outcome
        outcome.append(future.result())


def together(body, ranks):
    pool = ThreadPoolExecutor(len(ranks))  # No `with`: after a failure it would wait for the ranks that are left.
    return list(pool.map(body, ranks))
