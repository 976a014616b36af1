"""Times all_reduce and a DDP step under Gloo and rankmesh, in turns, in the same processes.

torchrun --nproc-per-node 2 bench/pytorch/speed.py

A round's time is the median of its calls on the slowest rank. The table has the median of the rounds, and the range of
their ratios.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

Case = Callable[[dist.ProcessGroup], Callable[[], object]]


def all_reduce(size: int) -> Case:
    tensor = torch.zeros(size // 4)
    return lambda group: functools.partial(dist.all_reduce, tensor, group=group)


def ddp_step(width: int, batch: int) -> Case:
    def prepare(group: dist.ProcessGroup) -> Callable[[], None]:
        layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh())]
        model = DistributedDataParallel(nn.Sequential(*layers), process_group=group)
        optimizer, inputs = torch.optim.SGD(model.parameters(), 0.01), torch.randn(batch, width)

        def step() -> None:
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

        return step

    return prepare


def median_seconds(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    slowest = torch.tensor(statistics.median(times))
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    dist.init_process_group("rankmesh")
    groups = [dist.new_group(backend="gloo"), dist.group.WORLD]
    cases = [
        ("all_reduce, 256 B", all_reduce(256), 300),
        ("all_reduce, 1 MiB", all_reduce(1 << 20), 100),
        ("all_reduce, 64 MiB", all_reduce(64 << 20), 5),
        ("DDP step, 1 MiB of gradients", ddp_step(256, 32), 50),
        ("DDP step, 16 MiB of gradients", ddp_step(1024, 32), 9),
    ]
    rows = ["| | Gloo, µs | rankmesh, µs | Ratio |", "|---|---|---|---|"]
    for name, case, repeats in cases:
        calls = [case(group) for group in groups]
        pairs = [[median_seconds(call, repeats) for call in calls] for _ in range(1 + rounds)][1:]  # one warms up
        gloo, ours = (statistics.median(side) * 1e6 for side in zip(*pairs, strict=True))
        ratios = sorted(theirs / own for theirs, own in pairs)
        rows.append(f"| {name} | {gloo:,.0f} | {ours:,.0f} | {gloo / ours:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) |")
    if dist.get_rank() == 0:
        print("\n".join(rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
