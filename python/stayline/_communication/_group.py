"""What PyTorch needs of a group that is written in Python, apart from the collectives."""

import itertools
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stayline import _core
from stayline._communication._collectives import Collectives
from stayline._tensors._operands import Operands
from stayline.errors import StaylineError
from stayline.work import Work

DEVICES = ["cpu", "cuda"]

# PyTorch asks a group for its backend only to learn what that can do.
_ABILITIES = SimpleNamespace(
    supports_coalescing=False, supports_splitting=False, supports_tensor_alloc=lambda _: False
)
_registrations = itertools.count()


class ProcessGroup(Collectives, dist.ProcessGroup):  # type: ignore[misc]
    """The base of Stayline's groups. Any function of torch.distributed takes one as `group`."""

    _IN_STEP = False

    def __init__(self) -> None:
        dist.ProcessGroup.__init__(self, 0, 1)
        self._name = ""
        self._description = ""
        self._operation_timeout: float | None = None
        self._coalesced: list[Work] | None = None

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

    def _get_backend(self, device: torch.device) -> Any:
        return _ABILITIES

    get_backend = _get_backend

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
