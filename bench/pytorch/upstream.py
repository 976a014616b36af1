"""Runs PyTorch's own distributed tests, as its package ships them, against Gloo and rankmesh.

Both get the tests that PyTorch selects for Gloo, on three ranks, or on eight if they ask for more. Each test has
processes of its own, forked from this one so that torch is imported once. It exits with 1 if a test that passes under
Gloo does not under rankmesh.
"""

import argparse
import collections
import itertools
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

BACKENDS = ("gloo", "rankmesh")
RANKS, MANY_RANKS = 3, 8
SECONDS_PER_TEST = 90

os.environ |= {
    "BACKEND": "gloo",
    "WORLD_SIZE": str(RANKS),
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


def run_rank(backend: str, name: str, rank: int, size: int, folder: Path) -> None:
    log = os.open(folder / f"log-{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ |= {"BACKEND": backend, "RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    if backend != "gloo":
        suite.BACKEND = TakenForGloo(backend)
    case = Case(name)
    case.rank, case.file_name = rank, str(folder / "store")
    timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout))
    try:
        dist.init_process_group(backend, case.init_method, timeout, size, rank)
        case._barrier()
        getattr(case, name)()
        case._barrier()
        dist.destroy_process_group()
    except unittest.SkipTest:
        sys.exit(TEST_SKIPS["generic"].exit_code)
    except Exception:
        traceback.print_exc()
        sys.exit(1)


def run(backend: str, name: str, size: int = RANKS) -> tuple[str, str]:
    """Returns "passed", "skipped" or "failed", and the failing rank's output."""
    with tempfile.TemporaryDirectory() as temporary, socket.create_server(("127.0.0.1", 0)) as free:
        folder = Path(temporary)
        os.environ |= {"TEMP_DIR": temporary, "MASTER_PORT": str(free.getsockname()[1])}
        free.close()
        for part in ("barrier", "test_dir", "init_dir"):
            (folder / part).mkdir()
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(backend, name, rank, size, folder)) for rank in range(size)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + SECONDS_PER_TEST
        while time.monotonic() < deadline and None in (codes := [p.exitcode for p in ranks]) and not any(codes):
            time.sleep(0.02)
        for process in ranks:
            process.kill()
            process.join()
        if codes == [0] * size:
            return "passed", ""
        rank = next((rank for rank, code in enumerate(codes) if code), None)
        if rank is None:
            return "failed", "it hangs"
        if codes[rank] == TEST_SKIPS["small_worldsize"].exit_code and size < MANY_RANKS:
            return run(backend, name, MANY_RANKS)
        if codes[rank] in {skip.exit_code for skip in TEST_SKIPS.values()}:
            return "skipped", ""
        return "failed", f"rank {rank} exited with {codes[rank]}\n" + (folder / f"log-{rank}").read_text()[-1000:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the tests whose names match")
    parser.add_argument("--only", choices=BACKENDS, help="run no test under the other backend")
    parser.add_argument("--results", type=Path, default=os.devnull, help="a line for each outcome; a rerun resumes it")
    args = parser.parse_args()
    names = [name for name in unittest.TestLoader().getTestCaseNames(Case) if re.search(args.pattern, name)]
    with args.results.open("a+", buffering=1) as results:
        results.seek(0)
        outcomes = {(backend, name): outcome for backend, name, outcome in map(str.split, results)}
        for name, backend in itertools.product(names, [args.only] if args.only else BACKENDS):
            if (backend, name) in outcomes:
                continue
            skip = getattr(getattr(Case, name), "__unittest_skip__", False) or outcomes.get(("gloo", name)) == "skipped"
            outcomes[backend, name], output = ("skipped", "") if skip else run(backend, name)
            print(backend, name, outcomes[backend, name], file=results)
            if output:
                print(f"== {name} failed under {backend}: {output}", flush=True)
    for backend in BACKENDS:
        count = collections.Counter(outcomes.get((backend, name)) for name in names)
        print(f"{backend}: {count['passed']} passed, {count['failed']} failed, {count['skipped']} skipped")
    worse = [n for n in names if outcomes.get(("gloo", n)) == "passed" != outcomes.get(("rankmesh", n), "passed")]
    sys.exit(f"only Gloo passes {', '.join(worse)}" if worse else 0)


if __name__ == "__main__":
    main()
