"""Connections between the ranks in the shape of a tree, so that each rank needs a few, however many there are.

A child reaches its parent over a socket. Where it cannot, as at the limit of open files or behind a firewall, that one
link goes through the c10d store. The child decides, and its parent reads the decision there, so both ends agree.
Nothing here makes a blocking request of the store, whose client the training thread shares.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from gradtap import network
from gradtap.errors import RankMismatchError
from gradtap.text import name_ranks

CHILDREN = 8
CONNECTING = 60.0
"""Seconds for which the first exchange waits for the neighbours. Later ones look once more, and do not wait."""

_HANDSHAKE = 5.0
_CHUNK = 1 << 20
"""The store refuses a value of more than 8 MB."""
_NUMBER = struct.Struct("<Q")


class _Link(Protocol):
    def send(self, data: bytes) -> None: ...

    def receive(self) -> bytes:
        """Raises `ConnectionError` once the other end has closed."""

    def close(self) -> None: ...


class Tree:
    """One thread alone uses it. `store` holds no keys but this tree's."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._parent = (rank - 1) // CHILDREN if rank else None
        self._children = range(rank * CHILDREN + 1, min((rank + 1) * CHILDREN + 1, size))
        self._links: dict[int, _Link] = {}
        self._accepted: dict[int, _SocketLink] = {}
        self._listener: socket.socket | None = None
        self._secret = secrets.token_bytes(16)
        self._deadline: float | None = None
        self._is_closed = False

    def combine(self, data: bytes, merge: Callable[[Sequence[bytes]], bytes]) -> bytes:
        """Collective: what `merge` makes of all ranks' data, a few at a time and always in the same order."""
        if self._is_closed:
            raise RankMismatchError("another rank has ended its watch, or has died.")
        try:
            self._connect()
            if self._children:
                data = merge([data, *(self._links[child].receive() for child in self._children)])
            if self._parent is not None:
                self._links[self._parent].send(data)
                data = self._links[self._parent].receive()
            for child in self._children:
                self._links[child].send(data)
        except (OSError, RuntimeError) as error:
            self.close()  # That passes the failure on to the ranks that wait for this one.
            raise RankMismatchError(f"another rank has ended its watch, or has died ({error}).") from error
        return data

    def close(self) -> None:
        self._is_closed = True
        self._stop_listening()
        while self._links:
            self._links.popitem()[1].close()

    def _connect(self) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + CONNECTING
            self._listen()
        neighbours = [*self._children, *([] if self._parent is None else [self._parent])]
        for _ in _polling() if len(self._links) < len(neighbours) else ():
            self._meet_children()
            if self._parent is not None and self._parent not in self._links:
                self._meet_parent(self._parent)
            if not (missing := [rank for rank in neighbours if rank not in self._links]):
                return
            if time.monotonic() > self._deadline:
                raise RankMismatchError(f"{name_ranks(missing)} did not begin this watch within {CONNECTING:g} s.")

    def _listen(self) -> None:
        if not self._children:
            return
        places = []
        with contextlib.suppress(OSError):  # Without a place to go to, the children use the store.
            on_one_host = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
            self._listener, addresses = network.listen(other_hosts=not on_one_host)
            self._listener.setblocking(False)
            places = [(address, self._listener.getsockname()[1]) for address in addresses]
        self._store.set(f"{self._rank}/listens", json.dumps([places, self._secret.hex()]))

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
        self._listener = None

    def _meet_children(self) -> None:
        try:
            while self._listener:
                self._greet(self._listener.accept()[0])
        except BlockingIOError:
            pass
        except OSError:
            self._stop_listening()
        for child in self._children:
            if child not in self._links and self._store.check([key := f"{child}/uses"]):
                uses_socket = self._store.get(key) == b"socket"
                self._links[child] = (
                    self._accepted[child] if uses_socket else _StoreLink(self._store, self._rank, child)
                )
        if all(child in self._links for child in self._children):
            self._stop_listening()

    def _greet(self, connection: socket.socket) -> None:
        link = _SocketLink(connection)
        with contextlib.suppress(OSError):
            if secrets.compare_digest(link.read(len(self._secret)), self._secret):
                (child,) = _NUMBER.unpack(link.read(_NUMBER.size))
                connection.sendall(b"!")
                self._accepted[child] = link.without_timeout()
                return
        link.close()

    def _meet_parent(self, parent: int) -> None:
        if not self._store.check([key := f"{parent}/listens"]):
            return
        places, secret = json.loads(self._store.get(key))
        for address, port in places:
            with contextlib.suppress(OSError), contextlib.ExitStack() as unless_greeted:
                connection = unless_greeted.enter_context(socket.create_connection((address, port), _HANDSHAKE))
                connection.sendall(bytes.fromhex(secret) + _NUMBER.pack(self._rank))
                if (link := _SocketLink(connection)).read(1) == b"!":
                    unless_greeted.pop_all()
                    self._links[parent] = link.without_timeout()
                    break
        self._store.set(f"{self._rank}/uses", "socket" if parent in self._links else "store")
        self._links.setdefault(parent, _StoreLink(self._store, self._rank, parent))


class _SocketLink:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.settimeout(_HANDSHAKE)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def without_timeout(self) -> _SocketLink:
        """A rank that dies closes its connections, and a living one may be busy for hours."""
        self._socket.settimeout(None)
        return self

    def send(self, data: bytes) -> None:
        self._socket.sendall(_NUMBER.pack(len(data)) + data, getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self) -> bytes:
        return self.read(*_NUMBER.unpack(self.read(_NUMBER.size)))

    def read(self, count: int) -> bytes:
        parts = []
        while count:
            if not (part := self._socket.recv(min(count, _CHUNK))):
                raise ConnectionError("its connection is closed")
            parts.append(part)
            count -= len(part)
        return b"".join(parts)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # A forked data loader keeps the descriptor open.
        self._socket.close()


class _StoreLink:
    """Each chunk has a key of its own, and a first byte that says what follows it."""

    _MORE, _LAST, _CLOSED = b"+", b".", b"x"

    def __init__(self, store: Any, rank: int, peer: int) -> None:
        self._store, self._out, self._in = store, f"{rank}-{peer}", f"{peer}-{rank}"
        self._sent = self._received = 0

    def send(self, data: bytes) -> None:
        for start in range(0, len(data) or 1, _CHUNK):
            self._put((self._MORE if start + _CHUNK < len(data) else self._LAST) + data[start : start + _CHUNK])

    def receive(self) -> bytes:
        parts, kind = [], self._MORE
        while kind == self._MORE:
            key, self._received = f"{self._in}/{self._received}", self._received + 1
            next(None for _ in _polling() if self._store.check([key]))
            chunk = self._store.get(key)
            self._store.delete_key(key)
            kind = chunk[:1]
            parts.append(chunk[1:])
        if kind == self._CLOSED:
            raise ConnectionError("its connection is closed")
        return b"".join(parts)

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # The store's host has gone first.
            self._put(self._CLOSED)

    def _put(self, chunk: bytes) -> None:
        self._store.set(f"{self._out}/{self._sent}", chunk)
        self._sent += 1


def _polling() -> Iterator[None]:
    pause = 0.0005
    while True:
        yield
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
