"""Runs PyTorch's own distributed tests, as its package ships them, against Gloo and rankmesh.

Both get the tests that PyTorch selects for Gloo, on three ranks. Each test has processes of its own, forked from this
one so that torch is imported once. It exits with 1 if a test that passes under Gloo does not under rankmesh.
"""

import argparse
import collections
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import time
import traceback
import types
import unittest
from datetime import timedelta
from pathlib import Path

RANKS = 3
SECONDS_PER_TEST = 90

os.environ |= {
    "BACKEND": "gloo",
    "WORLD_SIZE": str(RANKS),
    "LOCAL_WORLD_SIZE": str(RANKS),
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTORCH_PRINT_REPRO_ON_FAILURE": "0",
}
# PyTorch's base class imports this package, which conda-forge lacks and none of these tests calls.
sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase, ACCEPT=False)

import torch._dynamo  # noqa: E402, F401 (DDP imports it late, which would be once for each process)
import torch.distributed as dist  # noqa: E402
from torch.testing._internal.common_distributed import TEST_SKIPS  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402


class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


class TakenForGloo(str):
    """A backend's name that also equals "gloo", for the tests that choose their steps by comparing names."""

    def __eq__(self, other: object) -> bool:
        return other in ("gloo", str(self))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def run_rank(backend: str, name: str, rank: int, folder: Path) -> None:
    log = os.open(folder / f"log-{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ |= {"BACKEND": backend, "RANK": str(rank)}
    if backend != "gloo":
        suite.BACKEND = TakenForGloo(backend)
    case = Case(name)
    case.rank, case.file_name = rank, str(folder / "store")
    timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout))
    try:
        dist.init_process_group(backend, case.init_method, timeout, RANKS, rank)
        case._barrier()
        getattr(case, name)()
        case._barrier()
        dist.destroy_process_group()
    except unittest.SkipTest:
        sys.exit(TEST_SKIPS["generic"].exit_code)
    except Exception:
        traceback.print_exc()
        sys.exit(1)


def run(backend: str, name: str) -> tuple[str, str]:
    """Returns "passed", "skipped" or "failed", and the failing rank's output."""
    with tempfile.TemporaryDirectory() as temporary, socket.create_server(("127.0.0.1", 0)) as free:
        folder = Path(temporary)
        os.environ |= {"TEMP_DIR": temporary, "MASTER_PORT": str(free.getsockname()[1])}
        free.close()
        for part in ("barrier", "test_dir", "init_dir"):
            (folder / part).mkdir()
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(backend, name, rank, folder)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + SECONDS_PER_TEST
        while time.monotonic() < deadline and None in (codes := [p.exitcode for p in ranks]) and not any(codes):
            time.sleep(0.02)
        for process in ranks:
            process.kill()
            process.join()
        if codes == [0] * RANKS:
            return "passed", ""
        rank = next((rank for rank, code in enumerate(codes) if code), None)
        if rank is None:
            return "failed", "it hangs"
        if codes[rank] in {skip.exit_code for skip in TEST_SKIPS.values()}:
            return "skipped", ""
        return "failed", f"rank {rank} exited with {codes[rank]}\n" + (folder / f"log-{rank}").read_text()[-1000:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the tests whose names match")
    pattern = parser.parse_args().pattern
    counts = {backend: collections.Counter() for backend in ("gloo", "rankmesh")}
    worse = False
    for name in unittest.TestLoader().getTestCaseNames(Case):
        if not re.search(pattern, name):
            continue
        outcomes = dict.fromkeys(counts, ("skipped", ""))
        if not getattr(getattr(Case, name), "__unittest_skip__", False):
            outcomes["gloo"] = run("gloo", name)
        if outcomes["gloo"][0] != "skipped":
            outcomes["rankmesh"] = run("rankmesh", name)
        for backend, (outcome, output) in outcomes.items():
            counts[backend][outcome] += 1
            if outcome == "failed":
                print(f"== {name} failed under {backend}: {output}", flush=True)
        worse |= outcomes["gloo"][0] == "passed" != outcomes["rankmesh"][0]
    for backend, count in counts.items():
        print(f"{backend}: {count['passed']} passed, {count['failed']} failed, {count['skipped']} skipped")
    sys.exit(worse)


if __name__ == "__main__":
    main()
