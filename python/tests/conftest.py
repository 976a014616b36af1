import socket
import subprocess
import uuid
from collections.abc import Iterator

import pytest

from jobs import Job, free_port, until


@pytest.fixture(scope="session")
def etcd(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """A real etcd, from the command that the package installs."""
    port = free_port()
    client, peer = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{free_port()}"
    flags = {
        "data-dir": tmp_path_factory.mktemp("etcd"),
        "listen-client-urls": client,
        "advertise-client-urls": client,
        "listen-peer-urls": peer,
        "unsafe-no-fsync": "true",
        "log-level": "error",
    }

    def listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(["rankmesh", "etcd", *(f"--{name}={value}" for name, value in flags.items())]) as server:
        try:
            until(listening)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def job(etcd: str) -> Iterator[Job]:
    """Ranks that meet in etcd."""
    with Job(RANKMESH_ETCD=etcd, RANKMESH_JOB=uuid.uuid4().hex) as ranks:
        yield ranks


@pytest.fixture
def launch() -> Iterator[Job]:
    """Ranks with torchrun's variables, and none of ours."""
    with Job(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), GLOO_SOCKET_IFNAME="lo") as ranks:
        yield ranks
