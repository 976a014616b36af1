"""Fits a line by gradient descent, each rank on points of its own."""

import sys

import numpy as np

from comm import dial


def main() -> None:
    with dial(sys.argv[1] if len(sys.argv) > 1 else "") as world:
        random = np.random.default_rng(world.rank)
        x = random.uniform(-1, 1, 1000)
        y = 3 * x + 0.5 + random.normal(0, 0.01, x.size)
        line = np.zeros(2)
        for _ in range(100):
            error = line[0] * x + line[1] - y
            gradient = np.array([np.mean(error * x), np.mean(error)])
            line -= world.allreduce(gradient, "avg", label="gradient")
        print(f"rank {world.rank} of {world.size}: y = {line[0]:.2f} x + {line[1]:.2f}")


if __name__ == "__main__":
    main()
