"""Elastic DDP. Go's package elastic decides when to compute, apply, save and load; this does the work."""

import atexit
import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankmesh import _native
from rankmesh._comm import Comm, Settings, configure, nanoseconds
from rankmesh._errors import Error, invalid
from rankmesh.torch._setup import make_default_group
from rankmesh.torch._state import State, Stateful

T = TypeVar("T")

_BROADCAST_BYTES = 64 << 20

_taken_signals: set[signal.Signals] = set()  # those that Go handles for a group


def _restore_handlers(signals: set[signal.Signals]) -> None:
    """Installs Python's handlers again. In a forked child, Go's would swallow the signal."""
    for number in _taken_signals & signals:
        _taken_signals.remove(number)
        if threading.current_thread() is threading.main_thread():
            signal.signal(number, signal.getsignal(number) or signal.SIG_DFL)


os.register_at_fork(after_in_child=lambda: _restore_handlers(_taken_signals))


@dataclass(frozen=True)
class Step:
    """One attempt at a step. Its rank and size can change between attempts."""

    number: int
    """Counts from 0: it is the number of steps committed before."""
    rank: int
    size: int
    comm: Comm
    """The world, which is also the default process group."""


class _Buffers:
    """A copy of a model's buffers, such as BatchNorm's statistics, which change in the forward pass."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._slots = [
            (module, name, buffer)
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]
        self.values = [buffer.detach().clone() for _, _, buffer in self._slots]

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name, buffer), value in zip(self._slots, self.values, strict=True):
            module._buffers[name] = buffer  # the module may have replaced it, or resized it
            if buffer.shape == value.shape:
                buffer.copy_(value)
            else:
                buffer.data = value


class Group:
    """One rank's part in a job whose ranks may die, leave and join. Each step is applied by all survivors or by none.

    It joins the job, with the settings of rankmesh.join, and returns once it has the job's state: from a running rank,
    else from a checkpoint, else rank 0's. The state is the model, the optimizer and the extras. The group makes the
    default process group itself, anew in each epoch. Durations are in seconds.

    ddp has further arguments for DistributedDataParallel, and on_reform is called on every rank with each epoch's new
    wrapper, for instance to register a hook. The signals in leave_on make the rank leave after a step, in place of
    their handlers.
    """

    committed: int
    """The number of steps in the state."""
    rank: int
    size: int

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *extras: Stateful,
        ddp: Mapping[str, Any] | None = None,
        on_reform: Callable[[DistributedDataParallel], object] | None = None,
        checkpoint_dir: str | os.PathLike[str] = "",
        checkpoint_every: int = 0,
        checkpoint_interval: float = 0,
        checkpoint_blocking: bool = False,
        step_timeout: float = 0,
        verify_every: int = 0,
        call_timeout: float | None = None,
        leave_on: Sequence[signal.Signals] = (signal.SIGTERM,),
        **settings: Unpack[Settings],
    ) -> None:
        _check_setup(model, settings)
        self._model, self._optimizer, self._state = model, optimizer, State(model, optimizer, extras)
        self._ddp_options, self._on_reform = dict(ddp or {}), on_reform
        self._call_timeout = None if call_timeout is None else timedelta(seconds=call_timeout)
        self._world: Comm | None = None
        self._wrapper: DistributedDataParallel | None = None
        # What commits the latest attempt. It outlasts a step that was interrupted, which the next may still commit.
        self._held: Callable[[], Any] = lambda: None
        self._result: Any = None
        self._handle, self._busy, self._closed = 0, False, False
        options = {
            "checkpointDir": checkpoint_dir,
            "checkpointEvery": checkpoint_every,
            "checkpointInterval": nanoseconds(checkpoint_interval),
            "checkpointBlocking": checkpoint_blocking,
            "stepTimeout": nanoseconds(step_timeout),
            "verifyEvery": verify_every,
            "leaveOn": list(leave_on),
        }
        self._signals = set(leave_on)
        self._handle = self._run("group", {}, group=options, **configure(settings))["handle"]
        _taken_signals.update(self._signals)
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with contextlib.suppress(Error) if error else contextlib.nullcontext():
            self.close()

    def _run(self, name: str, upcalls: _native.Upcalls, **arguments: Any) -> Any:
        if self._busy:
            raise invalid(f"{name} cannot be called from inside a step")
        self._busy = True
        upcalls = {"save": self._state.save, "load": self._state.load, "apply": self._apply, **upcalls}
        progress = None
        try:
            progress = _native.command(name, self._handle, upcalls=upcalls, **arguments)
            return progress
        finally:
            self._busy = False
            if progress is None and self._handle and not self._closed:  # a step can commit and then fail
                progress = _native.command("progress", self._handle, upcalls=upcalls)
            if progress is not None:
                self.committed, self.rank, self.size = progress["committed"], progress["rank"], progress["size"]

    def step(
        self, compute: Callable[[DistributedDataParallel, Step], T], apply: Callable[[], object] | None = None
    ) -> T | None:
        """Commits one step, and returns what compute returned in the attempt that counted.

        compute runs the forward and backward passes through the wrapper that it is given. It runs again if another
        rank fails, so it must change nothing but gradients and buffers. Then the optimizer steps, once, and apply
        runs: the place to step a scheduler, or to change any other extra. It must not communicate.

        If all ranks had to go back to a checkpoint it returns None without a step, so count by committed. It raises
        Left once the rank has left, and whatever compute or apply raise.
        """
        self._run("step", {"compute": functools.partial(self._compute, compute, apply)})
        result: T | None
        result, self._result = self._result, None
        return result

    def _apply(self, _: None) -> None:
        self._result, self._held = self._held(), lambda: None

    def _compute(
        self, compute: Callable[[DistributedDataParallel, Step], T], apply: Callable[[], object] | None, attempt: Any
    ) -> None:
        if attempt["world"]:
            self._drop_wrapper()
            self._world = Comm(attempt["world"])
        world = self._world
        assert world is not None
        self._model.zero_grad()
        self._optimizer.zero_grad()
        # The state changes only in a commit, so the buffers go back to what they were even after a success.
        before = _Buffers(self._model)
        try:
            result = compute(self._wrapper or self._wrap(world), Step(attempt["number"], world.rank, world.size, world))
            after = _Buffers(self._model)
            if after.values and world.size > 1:
                dist._broadcast_coalesced(dist.group.WORLD, after.values, _BROADCAST_BYTES, 0)  # type: ignore[arg-type]
        finally:
            before.restore()

        def commit() -> T:
            after.restore()
            self._optimizer.step()
            if apply is not None:
                apply()
            return result

        self._held = commit

    def _wrap(self, world: Comm) -> DistributedDataParallel:
        """Wraps the model anew on all ranks: an old wrapper has re-ordered its buckets, and a newcomer's has not."""
        make_default_group(world, self._call_timeout)
        options: dict[str, Any] = {**self._ddp_options, "init_sync": False, "forward_sync_buffers": False}
        self._wrapper = DistributedDataParallel(self._model, **options)
        if self._on_reform is not None:
            self._on_reform(self._wrapper)
        return self._wrapper

    def _drop_wrapper(self) -> None:
        if self._wrapper is not None:
            self._wrapper._remove_autograd_hooks()  # a traceback may keep it alive
            self._wrapper = None

    def leave(self) -> None:
        """Does what SIGTERM does, from any thread: the rank takes part in one more step, and the next raises Left."""
        if not self._closed:
            _native.command("leave", self._handle)

    def finish(self) -> None:
        """Writes a last checkpoint and records that the job is complete. Every rank calls it, after the same step."""
        self._run("finish", {})

    def close(self) -> None:
        """Leaves the job, and destroys the default process group. It is idempotent."""
        if self._closed or _native.forked():
            return
        if self._busy:
            raise invalid("close cannot be called from inside a step")
        self._closed = True
        atexit.unregister(self.close)
        try:
            self._run("close", {})
        finally:
            _restore_handlers(self._signals)
            self._drop_wrapper()
            if self._world is not None and dist.is_initialized():
                dist.destroy_process_group()
            self._world = None
            _native.release(self._handle)


def _check_setup(model: torch.nn.Module, settings: Settings) -> None:
    """Refuses what would let ranks train each by itself, or apart from the group."""
    launched = os.environ.get("WORLD_SIZE", "").strip()
    size = dist.get_world_size() if dist.is_initialized() else int(launched) if launched.isdecimal() else 1
    if size > 1 and not (
        settings.get("etcd") or any(os.environ.get(f"RANKMESH_{n}", "").strip() for n in ("ETCD", "TARGET"))
    ):
        raise invalid(
            f"an elastic Group of {size} ranks needs etcd: set RANKMESH_ETCD, or start it with `rankmesh run`"
        )
    if dist.is_initialized():
        raise invalid("a Group makes the default process group itself, in each epoch; do not call init_process_group")
    if isinstance(model, DistributedDataParallel):
        raise invalid("a Group wraps the model itself, in each epoch; pass the bare model, and DDP's arguments as ddp=")
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
            raise invalid(f"a Group trains on the CPU, and the model's {name} is on {tensor.device}")
