"""Collectives on numpy arrays, through a rank that `rankmesh serve` runs."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import grpc
import numpy as np
from numpy.typing import NDArray

from rankmesh.v1 import collective_pb2 as pb
from session import Session

T = TypeVar("T", bound=np.generic)
Request = pb.DriveRequest


def _element(array: NDArray[T]) -> pb.ElementType:
    if not array.dtype.isnative:
        raise ValueError(f"{array.dtype} has another byte order; convert it with astype")
    return pb.ElementType(name=array.dtype.name)


class Comm:
    """A communicator. Calls return new arrays, and raise RankError if they fail."""

    def __init__(self, session: Session, described: pb.DriveResponse.Communicator) -> None:
        self._session = session
        self._handle = described.handle
        self._latest = self  # the world that has replaced this one, if any
        self.rank: int = described.rank
        self.size: int = len(described.members)
        self.epoch: int = described.epoch
        self.sources: list[int] = list(described.neighbors.sources)

    def _ask(self, request: Request, data: bytes = b"") -> tuple[pb.DriveResponse.Result, bytearray]:
        request.communicator = self._handle
        return self._session.start(request, data).result()

    def _start(
        self, call: Request.Collective, send: NDArray[T], shape: Sequence[int], sends: bool = True
    ) -> Callable[[], NDArray[T]]:
        data = send.tobytes() if sends else b""
        call.type.CopyFrom(_element(send))
        call.send_bytes = len(data)
        call.receive_bytes = int(np.prod(shape, dtype=np.int64)) * send.itemsize
        future = self._session.start(Request(communicator=self._handle, collective=call), data)
        return lambda: np.frombuffer(future.result()[1], send.dtype).reshape(shape)

    def barrier(self) -> None:
        self._ask(Request(collective=Request.Collective(kind=pb.COLLECTIVE_KIND_BARRIER)))

    def iallreduce(self, array: NDArray[T], op: str = "sum", label: str = "") -> Callable[[], NDArray[T]]:
        """Starts an allreduce, and returns a function that waits for its result."""
        call = Request.Collective(kind=pb.COLLECTIVE_KIND_ALLREDUCE, op=op, label=label)
        return self._start(call, array, array.shape)

    def allreduce(self, array: NDArray[T], op: str = "sum", label: str = "") -> NDArray[T]:
        return self.iallreduce(array, op, label)()

    def bcast(self, array: NDArray[T], root: int) -> NDArray[T]:
        """Returns the root's array. The other ranks pass one of its shape and type."""
        call = Request.Collective(kind=pb.COLLECTIVE_KIND_BCAST, root=root)
        if self.rank != root:
            return self._start(call, array, array.shape, sends=False)()
        self._start(call, array, [0])()
        return array.copy()

    def allgather(self, array: NDArray[T]) -> NDArray[T]:
        """Returns the ranks' arrays, stacked along a new first axis."""
        call = Request.Collective(kind=pb.COLLECTIVE_KIND_ALLGATHER)
        return self._start(call, array, [self.size, *array.shape])()

    def alltoallv(self, array: NDArray[T], send_counts: Sequence[int], receive_counts: Sequence[int]) -> NDArray[T]:
        call = Request.Collective(
            kind=pb.COLLECTIVE_KIND_ALLTOALLV, send_counts=send_counts, receive_counts=receive_counts
        )
        return self._start(call, array, [sum(receive_counts)])()

    def neighbor_alltoall(self, blocks: NDArray[T]) -> NDArray[T]:
        """Sends blocks[i] to destination i, and returns a block from each source."""
        call = Request.Collective(kind=pb.COLLECTIVE_KIND_NEIGHBOR_ALLTOALL)
        return self._start(call, blocks, [len(self.sources), *blocks.shape[1:]])()

    def send(self, array: NDArray[T], destination: int, tag: int = 0) -> None:
        call = Request.Send(destination=destination, tag=tag, type=_element(array), send_bytes=array.nbytes)
        self._ask(Request(send=call), array.tobytes())

    def recv(self, like: NDArray[T], source: int = -1, tag: int = -1) -> NDArray[T]:
        """Returns a flat message of like's type and at most its size. -1 matches any."""
        call = Request.Receive(source=source, tag=tag, type=_element(like), receive_bytes=like.nbytes)
        return np.frombuffer(self._ask(Request(receive=call))[1], like.dtype)

    def split(self, color: int, key: int = 0) -> "Comm | None":
        result, _ = self._ask(Request(derive=Request.Derive(split=Request.Split(color=color, key=key))))
        return Comm(self._session, result.communicator) if result.HasField("communicator") else None

    def cart(self, dims: Sequence[int], periods: Sequence[bool]) -> "Comm":
        result, _ = self._ask(Request(derive=Request.Derive(cart=pb.Grid(dims=dims, periods=periods))))
        return Comm(self._session, result.communicator)

    def reform(self) -> "Comm":
        """Returns the next epoch's world, with the survivors and any newcomers."""
        result, _ = self._ask(Request(reform=Request.Reform()))
        self._latest = Comm(self._session, result.communicator)
        return self._latest

    def close(self) -> None:
        """Frees a communicator from split or cart. The world is closed by dial."""
        latest = self
        while latest._latest is not latest:
            latest = latest._latest
        latest._ask(Request(close=Request.Close()))


@contextmanager
def dial(target: str = "", credentials: grpc.ChannelCredentials | None = None) -> Iterator[Comm]:
    """Drives the rank at host:port or unix:///path, by default $RANKMESH_TARGET.

    Leaving the block by an exception tells the other ranks that this one is lost.
    """
    target = (target or os.environ.get("RANKMESH_TARGET", "")).strip()
    if not target:
        raise ValueError("there is no target: pass one, or set RANKMESH_TARGET")
    options = [("grpc.enable_http_proxy", 0)]
    if credentials is None:
        channel = grpc.insecure_channel(target, options)
    else:
        channel = grpc.secure_channel(target, credentials, options)
    try:
        grpc.channel_ready_future(channel).result(timeout=30)
    except grpc.FutureTimeoutError:
        channel.close()
        raise ConnectionError(f"no served rank answers at {target!r}; check the address and TLS") from None
    session = Session(channel)
    try:
        result, _ = session.start(Request(attach=Request.Attach())).result()
        world = Comm(session, result.communicator)
        yield world
        world.close()
    finally:
        session.drop(pb.Failure.REASON_CLOSED, "the rank is closed")
