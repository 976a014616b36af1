"""Joins the ranks that torchrun, or another launcher, has fixed. They meet in PyTorch's Store, which is trusted."""

import base64
import contextlib
import ipaddress
import json
import os
import secrets
import socket
import time
from typing import Any

import torch.distributed as dist

from rankmesh import _native
from rankmesh._comm import Comm, Settings, join_with
from rankmesh._errors import Timeout, invalid


def base_store(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def join_fixed(store: dist.Store, rank: int, size: int, global_rank: int, timeout: float, first: bool) -> Comm:
    """Returns the world of one process group. Only the process's first gets the ports that the variables name."""
    settings: Settings = {
        "job": _variable("RANKMESH_JOB") or _variable("TORCHELASTIC_RUN_ID") or "torch",
        "name": f"rank-{global_rank}@{socket.gethostname()}",
        "size": size,
        "min_size": size,
        "advertise": _address("ADVERTISE", first) or _host(base_store(store), size),
        "listen": _address("LISTEN", first),
        "health_listen": _address("HEALTH_LISTEN", first),
        "metrics_listen": _address("METRICS_LISTEN", first),
    }
    meeting = _Meeting(store, rank, size, timeout)
    world = join_with(settings, None, {"exchange": meeting.lead if rank == 0 else meeting.follow})
    try:
        # An address that cannot be reached shows now, and the Store's host outlives everyone's reading.
        world.ibarrier(label="process group").wait(timeout)
    except BaseException as error:
        world.__exit__(type(error), error, None)
        raise
    return world


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _address(name: str, first: bool) -> str:
    """Reads a variable that all of a machine's ranks share, and gives each a port of its own."""
    value = _variable("RANKMESH_" + name)
    host, colon, port = value.rpartition(":")
    if not port.isdecimal() or int(port) == 0 or ":" in host.rpartition("]")[2]:  # the last is a bare IPv6 address
        return value
    local_rank = _variable("LOCAL_RANK")
    own = int(port) + (int(local_rank) if local_rank.isdecimal() else 0)
    return f"{host}:{own if first else 0}"


def _host(store: dist.Store, size: int) -> str:
    """Returns the address at which the other ranks can reach this machine."""
    if _variable("RANKMESH_LISTEN").rpartition(":")[0] not in ("", "0.0.0.0", "[::]"):
        return ""  # the rank advertises where it listens
    if interface := _variable("GLOO_SOCKET_IFNAME").partition(",")[0].strip():
        return str(_native.command("interface_address", text=interface))
    if size == 1 or _variable("LOCAL_WORLD_SIZE") == _variable("WORLD_SIZE") != "":
        return "127.0.0.1"
    via = store.host if isinstance(store, dist.TCPStore) else socket.gethostname()
    try:
        routes = sorted(socket.getaddrinfo(via, 1, type=socket.SOCK_DGRAM), key=lambda route: route[0])
    except OSError as error:
        raise invalid(
            f"cannot look up {via!r} to find this machine's address ({error}); set RANKMESH_ADVERTISE"
        ) from None
    for family, kind, _, _, address in routes:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)  # it sends nothing, and only chooses a route
            local: str = probe.getsockname()[0]
            # A name that leads to loopback here is this machine's, and the others reach it by that name.
            return via if ipaddress.ip_address(local).is_loopback and via not in ("0.0.0.0", "::") else local
    raise invalid(f"there is no route to {via!r}, from which to find this machine's address; set RANKMESH_ADVERTISE")


class _Meeting:
    """One exchange of entries.

    The Store may hold keys of earlier attempts, some of them cut short, and ranks need not agree on how many there
    were. So rank 0 draws a name for the run, and the others write their entries under the latest name that they see
    until a roster has them in it.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size = dist.PrefixStore("rankmesh", store), rank, size
        self._timeout, self._start = timeout, time.monotonic()

    def _pause(self, awaited: int) -> None:
        """Sleeps between two looks at the Store, whose own waits could not be interrupted."""
        waited = time.monotonic() - self._start
        if waited > self._timeout:
            raise Timeout(
                f"rankmesh: timed out after {self._timeout:g} s, waiting for rank {awaited} to join the group"
            )
        time.sleep(min(0.001 + waited / 10, 0.25))

    def _read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def lead(self, own: object) -> object:
        run = secrets.token_hex(8)
        self._store.set("run", json.dumps(run))
        entries = [own]
        for rank in range(1, self._size):
            while (entry := self._read(f"{run}/{rank}")) is None:
                self._pause(rank)
            entries.append(entry)
        roster = {"run": run, "secret": base64.b64encode(secrets.token_bytes(32)).decode(), "entries": entries}
        self._store.set(f"{run}/roster", json.dumps(roster))
        return roster

    def follow(self, own: object) -> object:
        run = None
        while True:
            # In this order, a roster is not missed even if rank 0 has gone on to another run.
            latest = self._read("run")
            roster = run and self._read(f"{run}/roster")
            if roster and own in roster["entries"]:
                return roster
            if latest != run:
                run = latest
                self._store.set(f"{run}/{self._rank}", json.dumps(own))
            self._pause(0)
