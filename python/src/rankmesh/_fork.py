"""Takes a rank's sockets from a child that it has forked, such as a DataLoader's worker.

Peers learn of a death when the rank's connections close, and the child's copies would keep them open.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence


def drop_sockets(addresses: Sequence[str], rank: int) -> None:
    """Closes the sockets on the rank's own port, and those that are connected to another member's address."""
    members = [_parse(address) for address in addresses]
    # Under a default timeout, wrapping a socket would make it nonblocking for the parent too.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    null = os.open(os.devnull, os.O_RDONLY)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # it is no socket, or not connected
            if _is_ranks(descriptor, members, members[rank][1]):
                os.dup2(null, descriptor, inheritable=False)
    os.close(null)
    socket.setdefaulttimeout(timeout)


def _parse(address: str) -> tuple[str | None, int]:
    """Returns an IP address and a port. For a name it gives None, since looking it up could take seconds."""
    host, _, port = address.rpartition(":")
    try:
        return str(ipaddress.ip_address(host.strip("[]"))), int(port)
    except ValueError:
        return None, int(port) if port.isdecimal() else -1


def _is_ranks(descriptor: int, members: Sequence[tuple[str | None, int]], own_port: int) -> bool:
    candidate = socket.socket(fileno=descriptor)
    try:
        if candidate.family not in (socket.AF_INET, socket.AF_INET6) or candidate.type != socket.SOCK_STREAM:
            return False
        if candidate.getsockname()[1] == own_port:
            return True
        host, port = candidate.getpeername()[:2]
        return (host, port) in members or (None, port) in members
    finally:
        candidate.detach()
