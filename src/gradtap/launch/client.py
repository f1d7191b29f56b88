"""A worker's side of the connection to the command that started it. `server` is the other side.

It imports the standard library alone, so that the start-up module can load it where gradtap cannot be imported.
"""

import contextlib
import functools
import http.client
import json
import os
import re
import socket
import time
from http import HTTPStatus
from typing import Any, BinaryIO

PREFIX = "PYTHON_GRADTAP_"
"""DeepSpeed's launcher takes the variables that begin with PYTHON along to other hosts."""

_TIMEOUT = 5.0


def is_ours(variable: str) -> bool:
    """Each command has a variable of its own, so that a stale copy in some file cannot take a new one's place."""
    return bool(re.fullmatch(PREFIX + "[0-9A-F]{8}", variable))


def encode(**fields: object) -> str:
    """Launchers pass variables through shells, which would take the quotes out of plain JSON."""
    return json.dumps(fields).encode().hex()


class Command:
    """The `gradtap run` or `gradtap check` that has set a variable."""

    def __init__(self, variable: str) -> None:
        fields = json.loads(bytes.fromhex(os.environ[variable]))
        self.variable = variable
        self.orders: dict[str, Any] = fields["orders"]
        self.host, self.addresses, self.port = fields["host"], fields["addresses"], fields["port"]
        self._token, self._expected_until = fields["token"], fields["expected_until"]
        self.address: str | None = None
        """The one at which it has answered."""

    def has_ended(self) -> bool:
        """Whether that is certain. A firewall may drop the question, or refuse it just as a closed port does.

        So on another host, a command that has never answered counts as running for as long as it expects workers.
        """
        is_here: bool = self.host == socket.gethostname()
        is_reachable = is_here or self.addresses != ["127.0.0.1"]
        is_certain = is_here or bool(self.address) or (is_reachable and time.time() > self._expected_until)
        for address in ([self.address] if self.address else self.addresses) if is_reachable else ():
            try:
                if self._request(address, "GET", "", b""):
                    self.address = address
                    return False
            except (ConnectionError, http.client.HTTPException):
                pass
            except OSError:
                is_certain = False
        return is_certain

    def send(self, name: str, body: bytes | BinaryIO) -> None:
        """If it does not arrive, the command says what it is missing."""
        if self.address:
            with contextlib.suppress(OSError, http.client.HTTPException):
                self._request(self.address, "PUT", name, body)

    def _request(self, address: str, method: str, name: str, body: bytes | BinaryIO) -> bool:
        length = len(body) if isinstance(body, bytes) else os.fstat(body.fileno()).st_size
        with contextlib.closing(http.client.HTTPConnection(address, self.port, _TIMEOUT, blocksize=1 << 20)) as link:
            link.request(method, f"/{name}", body, {"Authorization": self._token, "Content-Length": str(length)})
            return link.getresponse().status == HTTPStatus.NO_CONTENT


@functools.cache
def command() -> Command | None:
    """The command whose orders hold here. They end with it, wherever a launcher or a shell has kept a copy."""
    running = [one for one in map(Command, filter(is_ours, list(os.environ))) if not one.has_ended()]
    return max(running, key=lambda one: bool(one.address), default=None)
