"""What Stayline raises. The classes follow the codes of stayline/errors.h."""

from torch.distributed import DistBackendError

from stayline import _core


class StaylineError(DistBackendError):
    """The base of all errors, and a RuntimeError."""


class PeerLostError(StaylineError):
    """A peer, a shard or the lighthouse has died or cannot be reached."""


class DeadlineError(StaylineError, TimeoutError):
    """A wait ran out of time."""


class AbortedError(StaylineError):
    """The group was aborted, the quorum was revoked, or the step was vetoed."""


class RanksDisagreeError(StaylineError):
    """Ranks issued different operations, or replicas hold different state or settings."""


class UnsupportedError(StaylineError, NotImplementedError):
    """The request is well formed, but has no meaning or no implementation."""


class BadArgumentError(StaylineError, ValueError):
    """An argument or a setting is wrong, or the call came out of turn."""


class CorruptError(StaylineError):
    """Bytes from a peer or a checkpoint fail their checksum or make no sense, or the audit has
    found damaged state."""


class NonFiniteError(StaylineError):
    """A step's gradient has a NaN or an infinity."""


class BadSampleError(StaylineError):
    """The job has stopped for a sample that fails on whichever replica it is tried. The program's
    own exception is the cause, on a replica that has seen it."""


class ExhaustedError(StaylineError):
    """The machine or the lighthouse is out of memory, disk, descriptors, ports or places."""


class GpuError(StaylineError):
    """CUDA or NCCL reported a fault of this process or its GPU."""


class NameTakenError(StaylineError):
    """Another live replica of the job has this name."""


class _Done(SystemExit):
    """Not a failure. Left alone, it ends the program quietly with the status that says why."""

    _STATUS = 0

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = self._STATUS


class JobFinished(_Done):
    """The job had finished before this replica came, so its state is not the job's."""


class LeftJob(_Done):
    """This replica has left the job, as a drain or Manager.leave asked."""

    _STATUS = _core.EXIT_DRAINED


class _Interrupted(LeftJob, KeyboardInterrupt):
    """The drain was for Ctrl-C, which the program may be prepared for."""
