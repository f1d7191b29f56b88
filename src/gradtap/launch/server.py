"""The command's side of the connection to its workers, whose hosts need share no folder with it.

A worker asks with GET whether the command still runs, and sends a note with PUT. Notes become files in a folder.
"""

from __future__ import annotations

import contextlib
import hmac
import re
import secrets
import socket
import socketserver
import tempfile
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

from gradtap import network
from gradtap.launch.orders import BATCHES

_NOTE = re.compile(rf"/(((recording-\w*|{BATCHES})/)?\w[\w.-]*)")


@contextlib.contextmanager
def serving(folder: Path, *, other_hosts: bool) -> Iterator[dict[str, Any]]:
    """Yields what a `client.Command` needs to get here."""
    listener, addresses = network.listen(other_hosts=other_hosts)
    with _Server(listener, folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="gradtap notes", daemon=True).start()
        try:
            port = listener.getsockname()[1]
            yield {"host": socket.gethostname(), "addresses": addresses, "port": port, "token": server.token}
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, folder: Path) -> None:
        super().__init__(("", 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.folder, self.token = listener, folder, secrets.token_hex(16)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 30

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError, EOFError):  # Workers are killed at any moment.
            super().handle()

    def log_message(self, *_: object, **__: object) -> None:
        """The job's output stays its own."""

    def do_GET(self) -> None:
        self._answer(HTTPStatus.NO_CONTENT if self._has_token() else HTTPStatus.FORBIDDEN)

    def do_PUT(self) -> None:
        if not self._has_token() or not (name := _NOTE.fullmatch(self.path)):
            self._answer(HTTPStatus.FORBIDDEN)
            return
        (path := self.server.folder / name[1]).parent.mkdir(exist_ok=True)
        left = int(self.headers["Content-Length"])
        with tempfile.NamedTemporaryFile(dir=self.server.folder, prefix=".", delete=False) as partial:
            while left:
                if not (data := self.rfile.read(min(left, 1 << 20))):
                    raise EOFError
                left -= partial.write(data)
        Path(partial.name).replace(path)  # The note appears whole, or not at all.
        self._answer(HTTPStatus.NO_CONTENT)

    def _has_token(self) -> bool:
        return hmac.compare_digest(self.headers.get("Authorization", "").encode(), self.server.token.encode())

    def _answer(self, status: HTTPStatus) -> None:
        self.send_response_only(status)
        self.end_headers()
