"""Loads the Go library and makes requests of it. python/internal/bridge is the other side."""

import collections
import ctypes
import functools
import itertools
import json
import os
import struct
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from rankmesh import _errors

T = TypeVar("T", covariant=True)

Memory = tuple[int, int]
"""An address and a length in bytes."""
NO_MEMORY: Memory = (0, 0)

Upcalls = Mapping[str, Callable[[Any], object]]

_DONE, _PENDING, _ANSWERED, _CALLING = range(4)
# Python's signal handlers run between two slices of a wait.
_SLICE_MICROSECONDS = 20_000

_pack = struct.Struct("<6q").pack
_ids = itertools.count(1)
_forked = False
# Requests that were dropped while they ran, with the buffers that they still use.
_orphans: collections.deque[tuple[int, object]] = collections.deque()


@functools.cache
def _library() -> ctypes.CDLL:
    """Loads the library at its first use, so that a process may fork until then."""
    if _forked:
        raise _errors.Closed(
            "rankmesh: this process was forked from a rank, whose threads it has not got; "
            'make calls in the parent, or start processes by the method "spawn"'
        )
    library = ctypes.CDLL(str(Path(__file__).with_name("librankmesh.so")))
    number, address, text = ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p
    library.rankmesh_call.argtypes = [text, number, address, number, address, number]
    library.rankmesh_command.argtypes = [number, text, address, number]
    library.rankmesh_wait.argtypes = [number, number]
    library.rankmesh_message.argtypes, library.rankmesh_message.restype = [number, text, number], number
    library.rankmesh_reply.argtypes = library.rankmesh_cancel.argtypes = [number, text]
    library.rankmesh_release.argtypes = [number]
    os.register_at_fork(after_in_child=_after_fork)
    return library


def _after_fork() -> None:
    global _forked
    _forked = True
    _library.cache_clear()


def forked() -> bool:
    """Reports whether this process is the child of one that had loaded the library."""
    return _forked


def release(handle: int, buffers: object = None) -> None:
    """Lets the library forget a handle, and keeps the buffers for as long as it uses them."""
    if not _forked and _library().rankmesh_release(handle) == _PENDING:
        _orphans.append((handle, buffers))


def _release_an_orphan() -> None:
    try:
        release(*_orphans.popleft())
    except IndexError:
        pass  # another thread took the last


class Request(Generic[T]):
    """A nonblocking call. It goes on whether or not anyone waits, and owns its buffers until it is complete."""

    __slots__ = ("_id", "_buffers", "_convert", "_upcalls", "_raised", "_expired")

    def __init__(self, number: int, buffers: object = None, convert: Callable[[Any], T] | None = None) -> None:
        self._id, self._buffers, self._convert = number, buffers, convert
        self._upcalls: Upcalls = {}
        self._raised: Exception | None = None
        self._expired: float | None = None

    def __del__(self) -> None:
        if release is not None:  # it is None late in the interpreter's exit
            release(self._id, self._buffers)

    def wait(self, timeout: float | None = None) -> T:
        """Blocks until the call is complete, and returns or raises what its blocking twin would.

        After `timeout` seconds, or at an exception such as KeyboardInterrupt, it gives the call up, which ends the
        epoch. Either way the buffers are then the caller's again.
        """
        try:
            status = self._poll(timeout)
            if status == _PENDING:
                self._expired = timeout
                status = self._give_up(f"its timeout of {timeout:g} s has passed")
        except BaseException as interruption:
            self._give_up(type(interruption).__name__)
            raise
        return self._result(status)

    def test(self, timeout: float = 0) -> bool:
        """Reports whether the call is complete, or becomes so in `timeout` seconds. It leaves the call running."""
        return self._poll(timeout) != _PENDING

    def cancel(self) -> None:
        """Gives the call up unless it is complete, which ends the epoch, and waits until the buffers are free."""
        self._give_up("it was cancelled")

    def _poll(self, timeout: float | None) -> int:
        wait = _library().rankmesh_wait
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            left = _SLICE_MICROSECONDS if deadline is None else (deadline - time.monotonic()) * 1e6
            status: int = wait(self._id, int(min(left, _SLICE_MICROSECONDS)))
            if status == _CALLING:
                self._serve()
            elif status != _PENDING or left <= 0:
                return status

    def _give_up(self, reason: str) -> int:
        _library().rankmesh_cancel(self._id, reason.encode())
        return self._poll(None)

    def _message(self) -> Any:
        buffer = ctypes.create_string_buffer(512)
        while (length := _library().rankmesh_message(self._id, buffer, len(buffer))) > len(buffer):
            buffer = ctypes.create_string_buffer(length)
        return json.loads(buffer.raw[:length])

    def _serve(self) -> None:
        """Does the work that the library has asked for, and answers whatever happens."""
        reply: dict[str, object] = {"error": "interrupted"}
        try:
            upcall = self._message()["upcall"]
            reply = {"value": self._upcalls[upcall["name"]](upcall["value"])}
        except Exception as error:
            self._raised = error
            reply = {"error": f"{type(error).__name__}: {error}"[:1000], "callFailed": _is_failed_call(error)}
        finally:
            _library().rankmesh_reply(self._id, json.dumps(reply).encode())

    def _result(self, status: int) -> T:
        value = None
        if status != _DONE:
            message = self._message()
            if "error" in message:
                raise self._exception(message["error"])
            value = message["value"]
        return value if self._convert is None else self._convert(value)  # type: ignore[return-value]

    def _exception(self, failure: dict[str, Any]) -> Exception:
        if failure["class"] == "Raised" and self._raised is not None:
            return self._raised
        kind, text = getattr(_errors, failure["class"], _errors.Error), failure["message"]
        if self._expired is not None and kind is _errors.Aborted:
            kind, text = (
                _errors.Timeout,
                text.replace("context canceled", f"its timeout of {self._expired:g} s has passed"),
            )
        error: _errors.Error = kind(text)
        error.call, error.epoch, error.name = failure["call"], failure["epoch"], failure["name"]
        error.rank = failure["rank"] if failure["rank"] >= 0 else None
        error.__cause__ = self._raised
        return error


def _is_failed_call(error: BaseException | None) -> bool:
    """Reports whether one of our errors is behind an exception. PyTorch's futures keep only their text."""
    while error is not None and not (isinstance(error, RuntimeError) and "rankmesh: " in str(error)):
        error = error.__cause__ or error.__context__
    return error is not None


def describe(
    kind: str, element: str = "", op: str = "", layouts: str = "", algorithm: str = "", label: str = ""
) -> bytes:
    """Packs the texts among a call's arguments."""
    return f"{kind}\0{element}\0{op}\0{layouts}\0{algorithm}\0{label}".encode(errors="surrogatepass")


class Call:
    """The arguments of a collective, a send or a receive. `buffers` is whatever keeps the memory alive."""

    __slots__ = ("texts", "element_size", "send", "recv", "buffers", "peer", "tag")

    def __init__(
        self, texts: bytes, element_size: int, send: Memory, recv: Memory, buffers: object, peer: int = 0, tag: int = 0
    ) -> None:
        self.texts, self.element_size, self.send, self.recv = texts, element_size, send, recv
        self.buffers, self.peer, self.tag = buffers, peer, tag

    def _begin(self, number: int, comm: int, microseconds: int) -> int:
        try:
            packed = _pack(number, comm, microseconds, self.peer, self.tag, self.element_size) + self.texts
        except struct.error:
            raise _errors.invalid(f"rank {self.peer!r} and tag {self.tag!r} must be 64-bit integers") from None
        status: int = _library().rankmesh_call(packed, len(packed), *self.send, *self.recv)
        return status

    def start(self, comm: int, convert: Callable[[Any], T] | None = None) -> Request[T]:
        """Gives the call its place in the order, or raises if its arguments are refused."""
        if _orphans:
            _release_an_orphan()
            _release_an_orphan()
        request = Request(next(_ids), self.buffers, convert)
        if self._begin(request._id, comm, 0) == _ANSWERED:
            failure = request._message().get("error")
            if failure and failure["class"] == "InvalidArgument":
                raise request._exception(failure)
        return request

    def run(self, comm: int, timeout: float | None = None) -> None:
        """Makes a call that has no value. One that succeeds within a slice needs no Request."""
        number = next(_ids)
        try:
            if self._begin(number, comm, _SLICE_MICROSECONDS) == _DONE:
                return
        except BaseException as interruption:
            if not _forked:
                Request(number, self.buffers)._give_up(type(interruption).__name__)
            raise
        Request(number, self.buffers).wait(timeout)


def command(
    name: str,
    handle: int = 0,
    *,
    timeout: float | None = None,
    upcalls: Upcalls | None = None,
    data: Memory = NO_MEMORY,
    buffers: object = None,
    **arguments: object,
) -> Any:
    """Runs a command to its end, and returns its value. The bridge's type `command` lists the arguments."""
    text = json.dumps({"name": name, "handle": handle, **arguments}, default=_plain).encode()
    request: Request[Any] = Request(next(_ids), buffers)
    request._upcalls = upcalls or {}
    _library().rankmesh_command(request._id, text, *data)
    return request.wait(timeout)


def _plain(value: Any) -> object:
    """Converts numpy's numbers and arrays, ranges and paths for JSON."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise _errors.invalid(f"an argument has the wrong type: {value!r:.100}")


def layouts(send: object, recv: object) -> str:
    return json.dumps([send, recv], default=_plain)
