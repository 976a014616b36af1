"""Trains on Fashion-MNIST while ranks die, leave and join.

rankmesh run -n 3 --min 2 --restart -- python examples/pytorch/train.py
"""

import sys

from torch import nn

import fashion
import rankmesh
from rankmesh.torch import Group, Sampler, Step


def main() -> None:
    args = fashion.arguments(__doc__).parse_args()
    images, labels = fashion.load(args.data, "train")
    model, optimizer, scheduler = fashion.build(args.seed, args.steps)
    sampler = Sampler(len(images), args.batch, args.seed)

    def compute(ddp_model: nn.Module, step: Step) -> float:
        mine = sampler.indices(step)
        loss = fashion.summed_loss(ddp_model, images[mine], labels[mine]) * sampler.scale(step)
        loss.backward()
        return loss.item()

    try:
        with Group(model, optimizer, scheduler, sampler) as group:
            while group.committed < args.steps:
                loss = group.step(compute, scheduler.step)
                if loss is not None and group.rank == 0 and group.committed % args.log_every == 0:
                    print(f"step {group.committed}, {group.size} ranks, loss {loss:.3f}", flush=True)
            group.finish()
        print(f"{group.committed} steps, {fashion.summary(model, args.data)}", flush=True)
    except rankmesh.Finished:
        print("the job has finished without this rank", flush=True)
    except rankmesh.Left as left:
        sys.exit(str(left))  # not 0, so that a Kubernetes Job replaces the pod
    rankmesh.idle()


if __name__ == "__main__":
    main()
