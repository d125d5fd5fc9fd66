"""What PyTorch needs of a group that is written in Python, apart from the collectives."""

import itertools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stayline import _core
from stayline._communication import _monitored_barrier
from stayline._communication._collectives import Collectives
from stayline._tensors._operands import Operands
from stayline.errors import DeadlineError, StaylineError, UnsupportedError
from stayline.work import Work

DEVICES = ["cpu", "cuda"]

_registrations = itertools.count()


class ProcessGroup(Collectives, dist.ProcessGroup):  # type: ignore[misc]
    """The base of Stayline's groups. Any function of torch.distributed takes one as `group`."""

    _IN_STEP = False
    _timeout: float = _core.DEFAULT_TIMEOUT
    supports_coalescing = supports_shrinking = supports_splitting = False

    def __init__(self) -> None:
        dist.ProcessGroup.__init__(self, 0, 1)
        self._name = ""
        self._description = ""
        self._operation_timeout: float | None = None
        self._coalesced: list[Work] | None = None

    def configure(
        self, store_addr: str, replica_id: str, rank: int, world_size: int, *_: Any, **__: Any
    ) -> None:
        """Meets the other ranks in the TCPStore at "host:port/prefix"."""
        raise UnsupportedError(f"a {type(self).__name__} does not choose its own members")

    def errored(self) -> StaylineError | None:
        """The first error since the group was configured, or the step began."""
        raise NotImplementedError

    def flight_record(self) -> str:
        """The last operations and how each went, for people to read."""
        raise NotImplementedError

    def register(self, name: str) -> "ProcessGroup":
        """Makes the group known to torch.distributed, so that DeviceMesh and functional collectives
        can use it. The default group must exist. Returns this group."""
        backend = f"stayline_{next(_registrations)}"
        dist.Backend.register_backend(backend, lambda *_: self, devices=DEVICES)
        dist.new_group([dist.get_rank()], backend=backend, group_desc=name)
        return self

    def unregister(self) -> None:
        dist.destroy_process_group(self)

    def broadcast_one(self, tensor: Tensor, root: int) -> Work:
        return self.broadcast(tensor, root)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        if self.rank() > 0:
            return _monitored_barrier.follow(
                self, self.rank(), timeout + timedelta(seconds=min(self._timeout, 2**31))
            )
        try:
            _monitored_barrier.lead(self, self.size(), timeout, name_all=wait_all_ranks)
        except DeadlineError:
            self.abort()
            raise

    def _submit(self, operation: _core.Operation) -> _core.Work:
        raise NotImplementedError

    def _run(self, operation: _core.Operation, operands: Operands, opts: Any) -> Work:
        timeout = getattr(opts, "timeout", None)
        if timeout is not None and timeout.days >= 0 and timeout:
            operation.set_timeout(timeout.total_seconds())
        elif self._operation_timeout is not None:
            operation.set_timeout(self._operation_timeout)
        if operands.gpu is None and not getattr(opts, "asyncOp", True):
            operation.blocking = True
        work = Work(self._submit(operation), operands, in_step=self._IN_STEP)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    # A group is its own backend, for every device.
    def get_backend(self, device: torch.device) -> Any:
        return self

    _get_backend = get_backend

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def get_error(self) -> Any:
        kinds, error = torch._C._distributed_c10d.ErrorType, self.errored()
        if error is None:
            return kinds.SUCCESS
        return kinds.TIMEOUT if isinstance(error, DeadlineError) else kinds.COMM_ERROR

    @property
    def _device_types(self) -> list[torch.device]:
        # A group that has devices while it is being made is taken for one with backends in C++.
        known = self in dist.distributed_c10d._world.pg_map
        return [torch.device(device) for device in DEVICES] if known else []

    # Operations cannot deadlock on their order, so coalescing only has to wait for them together.
    def start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        for work in works:
            work.wait()
        return self._done()

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    def _done(self) -> Work:
        return self._run(_core.Operation.batch([]), Operands(), None)

    # The names by which C++ calls.
    def getRank(self) -> int:
        return self.rank()

    def getSize(self) -> int:
        return self.size()

    def getBackendName(self) -> str:
        return "stayline"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
