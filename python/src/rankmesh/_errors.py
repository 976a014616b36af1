"""The SDK's classes of error, as exceptions."""


class Error(RuntimeError):
    """A failure in rankmesh. Unless a subclass says otherwise, it has ended the epoch."""

    call: str = ""
    """The failed call, such as `allreduce #12 "grads"`, if any."""
    epoch: int = 0
    rank: int | None = None
    """The rank at fault in that epoch's world, if any."""
    name: str = ""
    """That rank's name."""


class InvalidArgument(Error, ValueError):
    """A call was refused for its arguments. Nothing was sent, and nothing broke."""


class Mismatch(Error):
    """Ranks differed in collective, type, operator, root, count, label or algorithm."""


class PeerLost(Error):
    """A rank died, fell silent or cannot be reached."""


class Aborted(Error):
    """A rank ended the epoch, for instance by giving up a call."""


class Timeout(Aborted):
    """This rank gave up a call, because its time had run out."""


class Evicted(Error):
    """The job carried on without this rank."""


class Closed(Error):
    """The communicator is closed, or of an earlier epoch, or of the process that forked this one."""


class Finished(Error):
    """The job is over, and this process has not got its final state. It is no failure."""


class Wiped(Error):
    """etcd has lost the job's records, so that it cannot reform."""


class Left(Error):
    """The rank was asked to leave its elastic job, and has. The job is not complete."""


class StateLost(Error):
    """No rank and no checkpoint holds the elastic job's state."""


def invalid(cause: str) -> InvalidArgument:
    return InvalidArgument(f"rankmesh: invalid argument: {cause}")
