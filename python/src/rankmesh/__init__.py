"""MPI's collectives on numpy arrays and other buffers, without copies.

    with rankmesh.join() as world:
        world.allreduce(array)

rankmesh.torch has the parts for PyTorch. docs/python.md is the manual.
"""

from rankmesh._buffers import Layout
from rankmesh._comm import ANY_SOURCE, ANY_TAG, NO_RANK, Comm, Envelope, Member, dims_create, idle, join, wait_all
from rankmesh._errors import (
    Aborted,
    Closed,
    Error,
    Evicted,
    Finished,
    InvalidArgument,
    Left,
    Mismatch,
    PeerLost,
    StateLost,
    Timeout,
    Wiped,
)
from rankmesh._native import Request

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "NO_RANK",
    "Aborted",
    "Closed",
    "Comm",
    "Envelope",
    "Error",
    "Evicted",
    "Finished",
    "InvalidArgument",
    "Layout",
    "Left",
    "Member",
    "Mismatch",
    "PeerLost",
    "Request",
    "StateLost",
    "Timeout",
    "Wiped",
    "dims_create",
    "idle",
    "join",
    "wait_all",
]
