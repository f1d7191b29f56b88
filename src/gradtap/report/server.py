"""The server of `gradtap report --follow`. It has two addresses, the page and its data, and opens no file by name."""

from __future__ import annotations

import contextlib
import hashlib
import re
import socketserver
import sys
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from gradtap.errors import BadValueError
from gradtap.report.following import Follower
from gradtap.report.page import build_page

REST = 4
"""After a look at the logs it rests for this many times as long, to leave the processor to the job."""

_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
"""Any port, since a tunnel may have another. Another name would be a web site's that was pointed at this machine."""


class ReportServer(socketserver.ThreadingTCPServer):
    """It looks at the logs only when a page asks."""

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # There it would let two servers share the port.

    def __init__(self, follower: Follower, port: int) -> None:
        if not 0 <= port < 2**16:
            raise BadValueError(f"there is no port {port}. Pass --port with one from 1 to 65535.")
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise BadValueError(f"cannot listen on port {port}: {error.strerror}. Pass another --port.") from error
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"
        self._follower, self._lock, self._rests_until = follower, threading.Lock(), 0.0
        self._data = self._version = ""

    def current(self) -> tuple[str, str]:
        """The page's data, and its version. That is a hash, so it holds for a page that an earlier server sent."""
        with self._lock:
            if (start := time.monotonic()) >= self._rests_until:
                self._follower.refresh()
                if self._data is not self._follower.data:
                    self._data = self._follower.data
                    self._version = hashlib.sha256(self._data.encode()).hexdigest()
                self._rests_until = start + (1 + REST) * (time.monotonic() - start)
            return self._data, self._version


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer
    timeout = 60

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The reader has closed the tab.
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not _LOOPBACK.fullmatch(self.headers.get("Host", "")):
            self._send(HTTPStatus.FORBIDDEN, "text/plain", "Open the report as 127.0.0.1 or localhost.\n")
        elif path not in ("/", "/data"):
            self._send(HTTPStatus.NOT_FOUND, "text/plain", "The report is at /.\n")
        else:
            data, version = self.server.current()
            if path == "/":
                self._send(HTTPStatus.OK, "text/html", build_page(data, version))
            elif query == f"after={version}":
                self._send(HTTPStatus.NO_CONTENT, "application/json", "")
            else:
                self._send(HTTPStatus.OK, "application/json", f'{{"version":"{version}","data":{data}}}')

    def _send(self, status: HTTPStatus, content_type: str, text: str) -> None:
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """A line for each request would be one a second."""
