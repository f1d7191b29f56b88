"""Listening for other hosts of a job, on no more interfaces than need be."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys

LOOPBACK = "127.0.0.1"

_GET_ADDRESS = 0x8915  # SIOCGIFADDR


def listen(*, other_hosts: bool) -> tuple[socket.socket, list[str]]:
    """A socket on a free port, and the addresses at which to try it. GLOO_SOCKET_IFNAME chooses the interface."""
    interfaces = _interfaces()
    chosen = interfaces.get(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0])
    if chosen or not other_hosts:
        return socket.create_server((chosen or LOOPBACK, 0), backlog=socket.SOMAXCONN), [chosen or LOOPBACK]
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server(("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
    return listener, [address for address in interfaces.values() if address != LOOPBACK] or [socket.gethostname()]


def _interfaces() -> dict[str, str]:
    """The IPv4 address of each interface that has one."""
    found = {}
    if sys.platform == "linux":
        import fcntl

        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            for _, name in socket.if_nameindex():
                with contextlib.suppress(OSError):
                    answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("256s", name.encode()))
                    found[name] = socket.inet_ntoa(answer[20:24])
    return found
