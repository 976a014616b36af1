"""Rank 1 of three. python_test.go makes the same calls on ranks 0 and 2."""

import numpy as np
from numpy.testing import assert_array_equal

from comm import Comm, dial
from rankmesh.v1 import collective_pb2 as pb
from session import RankError


def collectives(world: Comm) -> None:
    ramp = np.arange(1_000_000, dtype=np.float32).reshape(1000, 1000)
    wait = world.iallreduce(ramp + 1, label="big")
    assert_array_equal(world.allgather(np.array([10], np.int16)), [[0], [10], [20]])
    assert_array_equal(wait(), 3 * ramp + 3)
    assert_array_equal(world.bcast(np.array([7.5]), 1), [7.5])
    assert_array_equal(world.bcast(np.zeros(1), 2), [2.5])
    assert_array_equal(world.alltoallv(np.ones(6, np.int64), [1, 2, 3], [2, 2, 2]), [0, 0, 1, 1, 2, 2])
    ring = world.cart([3], [True])
    assert_array_equal(ring.neighbor_alltoall(np.array([[10], [11]], np.uint8)), [[1], [20]])
    ring.close()
    assert world.split(-1) is None
    world.send(world.recv(np.zeros(9, np.int32), 0) * 2, 0)


def main() -> None:
    with dial() as world:
        assert (world.rank, world.size) == (1, 3)
        try:
            world.allreduce(np.zeros(1), "median")
            raise AssertionError("an unknown operator was accepted")
        except RankError as refusal:
            assert refusal.failure.reason == pb.Failure.REASON_INVALID_ARGUMENT, refusal
        collectives(world)
        try:
            world.barrier()
            raise AssertionError("rank 2 has left, and nobody noticed")
        except RankError as loss:
            assert (loss.failure.reason, loss.failure.name) == (pb.Failure.REASON_PEER_LOST, "rank-2"), loss
        world = world.reform()
        assert_array_equal(world.allreduce(np.ones(1, np.int32)), [2])


if __name__ == "__main__":
    main()
