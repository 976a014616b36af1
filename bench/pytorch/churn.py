"""Trains examples/pytorch/train.py while ranks are killed in mid-backward and replaced, and ddp.py on Gloo beside it.

Every rank notes each step that it applies, with its samples. It exits with 1 unless each step's samples were trained on
once, and all ranks end with the same model.
"""

import argparse
import collections
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

EXAMPLE = Path(__file__).parents[2] / "examples" / "pytorch"
RANKS = 3


def run_rank(folder: Path, kill_every: int, arguments: list[str]) -> None:
    """Runs the example as it is, with a Group that keeps notes and sometimes kills its process."""
    from rankmesh.torch import Group, Step

    notes, plain_step = (folder / f"{os.getpid()}.notes").open("w", buffering=1), Group.step

    def step(group: Group, compute: Any, apply: Any) -> Any:
        note = {}

        def watched(model: Any, attempt: Step) -> Any:
            turn, rest = divmod(attempt.number, kill_every)
            if attempt.size < RANKS and rest > kill_every // 2:
                time.sleep(0.1)  # a replacement takes seconds to import torch
            elif turn and not rest and attempt.size == RANKS and attempt.rank == turn % RANKS:
                marker = folder / f"{turn}.killed"
                next(model.parameters()).register_hook(lambda _: (marker.touch(), os.kill(os.getpid(), signal.SIGKILL)))
            sampler = group._state._extras[-1]
            note.update(number=attempt.number, rank=attempt.rank, size=attempt.size)
            note.update(samples=sampler.indices(attempt).tolist())
            return compute(model, attempt)

        return plain_step(group, watched, lambda: (apply(), print(json.dumps(note), file=notes)))

    Group.step = step
    sys.argv, sys.path[0] = ["train.py", *arguments], str(EXAMPLE)
    runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")


def final_models(*command: object) -> set[tuple[str, str]]:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    if done.returncode != 0:
        sys.exit(done.stdout + done.stderr)
    return set(re.findall(r"accuracy (\S+), model (\S+)", done.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=938, help="by default two passes")
    parser.add_argument("--kill-every", type=int, default=150, help="steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rank", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    arguments = [f"--steps={args.steps}", f"--seed={args.seed}"]
    if args.rank:
        return run_rank(args.rank, args.kill_every, arguments)

    with tempfile.TemporaryDirectory() as folder:
        launcher = ["rankmesh", "run", "-n", RANKS, "--min=2", "--restart", "--"]
        models = final_models(*launcher, sys.executable, *sys.argv, "--rank", folder)
        notes = [json.loads(line) for file in Path(folder).glob("*.notes") for line in file.read_text().splitlines()]
        kills, processes = (len(list(Path(folder).glob(pattern))) for pattern in ("*.killed", "*.notes"))
    shares, passes = collections.defaultdict(list), collections.defaultdict(list)
    for note in notes:
        shares[note["number"]].append((note["rank"], note["size"]))
        passes[note["number"] // 469] += note["samples"]  # 60,000 samples, 128 to a step
    wrong = [
        n
        for n in range(args.steps)
        if not shares[n] or sorted(shares[n]) != [(r, shares[n][0][1]) for r in range(shares[n][0][1])]
    ]
    whole = [sorted(passes[n]) == list(range(60_000)) for n in range(args.steps // 469)]
    print(f"rankmesh: {kills} ranks killed and {processes - RANKS} added; final (accuracy, model): {sorted(models)}")
    print(f"steps lost or repeated: {len(wrong)} of {args.steps}; whole passes: {sum(whole)} of {len(whole)}")

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]
    print(f"Gloo, undisturbed: {final_models(*torchrun, EXAMPLE / 'ddp.py', '--backend=gloo', *arguments)}")
    sys.exit(bool(wrong) or not all(whole) or len(models) != 1)


if __name__ == "__main__":
    main()
