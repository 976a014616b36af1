"""One Drive stream: requests out, results in, and heartbeats both ways."""

import itertools
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future

import grpc

from rankmesh.v1 import collective_pb2 as pb
from rankmesh.v1 import collective_pb2_grpc as rpc

PIECE_BYTES = 1 << 20
BEATS_PER_TIMEOUT = 8

Answer = tuple[pb.DriveResponse.Result, bytearray]


class RankError(Exception):
    """A failed call. `failure` has the reason, and the rank at fault."""

    def __init__(self, failure: pb.Failure) -> None:
        reason = pb.Failure.Reason.Name(failure.reason).removeprefix("REASON_")
        super().__init__(": ".join(filter(None, [failure.call, reason, failure.detail])))
        self.failure = failure


class Session:
    """Drives the served rank at the other end of a channel, which it owns."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._channel = channel
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._pending: dict[int, Future[Answer]] = {}
        self._outbox: queue.Queue[tuple[pb.DriveRequest, bytes]] = queue.Queue()
        self._beat = 0.005  # seconds, until the rank has stated its terms
        self._missed = 0
        self._lost: pb.Failure | None = None
        self._ended = threading.Event()
        stub = rpc.CollectiveServiceStub(channel)  # type: ignore[no-untyped-call]
        self._stream = stub.Drive(self._requests())
        threading.Thread(target=self._read, daemon=True).start()

    def start(self, request: pb.DriveRequest, data: bytes = b"") -> Future[Answer]:
        """Gives a call its place in the order, and returns at once."""
        future: Future[Answer] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._lost is not None:
                raise RankError(self._lost)
            request.id = next(self._ids)
            self._pending[request.id] = future
            self._outbox.put((request, data))
        return future

    def drop(self, reason: "pb.Failure.Reason.ValueType", detail: str) -> None:
        """Ends the stream. Unless the world was closed, that is a death."""
        self._fail(pb.Failure(reason=reason, detail=detail, rank=-1))
        self._stream.cancel()
        self._channel.close()

    def _fail(self, failure: pb.Failure) -> None:
        with self._lock:
            if self._lost is None:
                self._lost = failure
            pending, self._pending = self._pending, {}
        self._ended.set()
        for future in pending.values():
            future.set_exception(RankError(self._lost))

    def _requests(self) -> Iterator[pb.DriveRequest]:
        while not self._ended.is_set():
            try:
                request, data = self._outbox.get(timeout=self._beat)
            except queue.Empty:
                request, data = pb.DriveRequest(), b""
            request.data = data[:PIECE_BYTES]
            yield request
            for start in range(PIECE_BYTES, len(data), PIECE_BYTES):
                yield pb.DriveRequest(data=data[start : start + PIECE_BYTES])

    def _watch(self) -> None:
        # Counting beats, not seconds, accuses nobody of this process's own pause.
        while not self._ended.wait(self._beat):
            self._missed += 1
            if self._missed > BEATS_PER_TIMEOUT:
                self.drop(pb.Failure.REASON_PEER_LOST, "the served rank fell silent")

    def _responses(self) -> Iterator[pb.DriveResponse]:
        for response in self._stream:
            self._missed = 0
            if response.HasField("terms"):
                self._beat = response.terms.failure_timeout_ms / 1000 / BEATS_PER_TIMEOUT
                threading.Thread(target=self._watch, daemon=True).start()
            yield response

    def _read(self) -> None:
        detail = "the stream has ended"
        try:
            responses = self._responses()
            for response in responses:
                if response.HasField("result"):
                    data = bytearray(response.data)
                    while len(data) < response.result.data_bytes:
                        data += next(responses).data
                    self._complete(response.result, data)
        except grpc.RpcError as error:
            detail = f"{error.code().name}: {error.details()}"
        finally:
            self._fail(pb.Failure(reason=pb.Failure.REASON_CLOSED, detail=detail, rank=-1))

    def _complete(self, result: pb.DriveResponse.Result, data: bytearray) -> None:
        with self._lock:
            future = self._pending.pop(result.id, None)
        if future is None:  # the session was dropped meanwhile
            return
        if result.HasField("failure"):
            future.set_exception(RankError(result.failure))
        else:
            future.set_result((result, data))
