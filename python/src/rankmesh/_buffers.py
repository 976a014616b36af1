"""Finds the memory and the element type of a caller's buffers, without copying them."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from rankmesh import _native
from rankmesh._errors import invalid

Buffer = Any
"""A C-contiguous numpy array, or any such object with the buffer protocol or DLPack."""


class Layout(NamedTuple):
    """Block i of a buffer has counts[i] elements and begins at displs[i]. Without displs the blocks are packed."""

    counts: Sequence[int]
    displs: Sequence[int] | None = None


Blocks = Layout | Sequence[int]
"""A layout, or only its counts."""


class Options(TypedDict, total=False):
    """What every collective takes. All ranks must pass the same."""

    algorithm: str
    label: str


def as_array(buffer: Buffer, written: bool = False) -> NDArray[Any]:
    array: NDArray[Any]
    if isinstance(buffer, np.ndarray):
        array = buffer
    else:
        try:
            array = np.from_dlpack(buffer) if hasattr(buffer, "__dlpack__") else np.asarray(memoryview(buffer))
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise invalid(
                f"a {type(buffer).__name__} is no buffer in host memory ({error}); pass a numpy array"
            ) from None
    flags = array.flags
    if not flags.c_contiguous or not flags.aligned:
        raise invalid("the buffer is not contiguous in C order, or not aligned; pass a copy, such as array.copy()")
    if written and not flags.writeable:
        raise invalid("the call would write to a buffer that is read-only")
    return array


@functools.lru_cache(maxsize=256)
def _element(dtype: np.dtype[Any]) -> str:
    if dtype.hasobject:
        raise invalid(f"{dtype} holds Python objects, which mean nothing to another process; encode them as bytes")
    if not dtype.isnative:
        raise invalid(f"{dtype} has another byte order; convert it with astype")
    if dtype.names is None:
        return dtype.name
    return "record " + hashlib.sha256(str(dtype.descr).encode()).hexdigest()[:16]


def _layout(blocks: Blocks | None) -> dict[str, object]:
    return blocks._asdict() if isinstance(blocks, Layout) else {"counts": blocks}


def call(
    kind: str,
    send: Buffer,
    recv: Buffer,
    options: Options,
    op: str = "",
    peer: int = 0,
    tag: int = 0,
    blocks: tuple[Blocks | None, Blocks | None] | None = None,
) -> _native.Call:
    """Collects a call's arguments. Either buffer may be None, where the call does not use it."""
    algorithm = label = layouts = ""
    if options:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"{kind}() got an unexpected keyword argument {unknown.pop()!r}")
        algorithm, label = options.get("algorithm", ""), options.get("label", "")
    if not isinstance(op, str):
        raise invalid(f'the operator is a {type(op).__name__}; give its name, such as "sum", and a result as out=')
    if blocks is not None:
        layouts = _native.layouts(_layout(blocks[0]), _layout(blocks[1]))

    dtype, source, target = None, _native.NO_MEMORY, _native.NO_MEMORY
    in_place = send is recv
    if recv is not None:
        recv = as_array(recv, written=True)
        dtype, target = recv.dtype, (recv.ctypes.data, recv.nbytes)
    if in_place:
        source = target
    elif send is not None:
        send = as_array(send)
        if dtype is not None and send.dtype != dtype:
            raise invalid(f"one buffer holds {send.dtype} and the other {dtype}; give both one type")
        dtype, source = send.dtype, (send.ctypes.data, send.nbytes)
    if dtype is None:
        if kind != "barrier":
            raise invalid(f"{kind} needs a buffer, and got None")
        return _native.Call(_native.describe(kind, algorithm=algorithm, label=label), 0, source, target, None)
    texts = _native.describe(kind, _element(dtype), op, layouts, algorithm, label)
    return _native.Call(texts, dtype.itemsize, source, target, (send, recv), peer, tag)
