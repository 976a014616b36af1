"""Sums numbers over a job's ranks with nothing but gRPC, as a driver in any language would.

usage: drive.py HOST:PORT NUMBER...

Python programs should use the package in python/ instead.
"""

import array
import queue
import sys
from collections.abc import Iterator

import collective_pb2 as pb
import collective_pb2_grpc as rpc
import grpc


class Session:
    """One Drive stream, with one call at a time."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._outbox: queue.Queue[pb.DriveRequest] = queue.Queue()
        self._heartbeat = 0.005  # seconds, until the rank has stated its terms
        stub = rpc.CollectiveServiceStub(channel)  # type: ignore[no-untyped-call]
        self._responses: Iterator[pb.DriveResponse] = stub.Drive(self._requests())

    def _requests(self) -> Iterator[pb.DriveRequest]:
        while True:
            try:
                yield self._outbox.get(timeout=self._heartbeat)
            except queue.Empty:
                yield pb.DriveRequest()  # a driver that falls silent counts as dead

    def call(self, request: pb.DriveRequest) -> tuple[pb.DriveResponse.Result, bytes]:
        request.id = 1  # it need differ only from those of other calls in flight
        self._outbox.put(request)
        while not (response := next(self._responses)).HasField("result"):
            if response.HasField("terms"):
                self._heartbeat = response.terms.failure_timeout_ms / 1000 / 8
        if response.result.HasField("failure"):
            sys.exit(f"the call failed:\n{response.result.failure}")
        data = response.data
        while len(data) < response.result.data_bytes:
            data += next(self._responses).data
        return response.result, data


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    data = array.array("d", map(float, sys.argv[2:])).tobytes()
    allreduce = pb.DriveRequest.Collective(
        kind=pb.COLLECTIVE_KIND_ALLREDUCE,
        type=pb.ElementType(name="float64"),
        op="sum",
        send_bytes=len(data),
        receive_bytes=len(data),
    )
    with grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]) as channel:
        session = Session(channel)
        world = session.call(pb.DriveRequest(attach=pb.DriveRequest.Attach()))[0].communicator
        _, sums = session.call(pb.DriveRequest(communicator=world.handle, collective=allreduce, data=data))
        session.call(pb.DriveRequest(communicator=world.handle, close=pb.DriveRequest.Close()))
    print(f"rank {world.rank} of {len(world.members)}:", *array.array("d", sums))


if __name__ == "__main__":
    main()
