"""The process groups, under torchft's names. See docs/reference/collectives.md."""

import os
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stayline import _core, _runtime
from stayline._communication import _rendezvous
from stayline._communication._between_steps import BetweenSteps
from stayline._communication._group import ProcessGroup
from stayline._replica import HasReplica, replica_of
from stayline._runtime import Duration, setting
from stayline._tensors._operands import Operands
from stayline.errors import BadArgumentError, StaylineError, UnsupportedError
from stayline.work import Work

__all__ = [
    "ErrorSwallowingProcessGroupWrapper",
    "FakeProcessGroupWrapper",
    "ManagedProcessGroup",
    "ProcessGroup",
    "ProcessGroupBaby",
    "ProcessGroupBabyGloo",
    "ProcessGroupBabyNCCL",
    "ProcessGroupBabyXCCL",
    "ProcessGroupDummy",
    "ProcessGroupGloo",
    "ProcessGroupNCCL",
    "ProcessGroupWrapper",
    "ProcessGroupXCCL",
    "create_store_client",
]

_TIMEOUT = timedelta(minutes=10)


def _uses_nccl(backend: str | None) -> bool:
    chosen = (backend or os.environ.get("STAYLINE_BACKEND", "")).strip().lower()
    if chosen not in ("", "host", "nccl"):
        source = "backend" if backend else "STAYLINE_BACKEND"
        raise BadArgumentError(f"{source} is {chosen!r}; expected host or nccl")
    return chosen == "nccl" if chosen else _core.HAS_NCCL and torch.cuda.is_available()


def create_store_client(store_addr: str, timeout: Duration) -> dist.Store:
    """Connects to the TCPStore at "host:port/prefix"."""
    address, _slash, prefix = store_addr.strip().partition("/")
    host, _colon, port = address.rpartition(":")
    if not host or not port.isdigit():
        raise BadArgumentError(f"store_addr is {store_addr!r}; expected host:port/prefix")
    limit = timedelta(seconds=_runtime.seconds(timeout))
    store = dist.TCPStore(host.strip("[]"), int(port), timeout=limit, wait_for_workers=False)
    return dist.PrefixStore(prefix, store)


class ProcessGroupWrapper(ProcessGroup):
    """A group that can be rebuilt with other members. Until then it is alone.

    `backend` is "host" or "nccl", the same on all ranks; by default $STAYLINE_BACKEND, else NCCL
    where there is a GPU. Both take CPU and CUDA tensors. Peers reach this process on the interface
    that routes to the host:port `route_to`. Under a Manager, the Manager's timeout counts. With
    `pg`, this is another name for that group.
    """

    _BACKEND: str | None = None
    supports_reconfigure = True
    # NCCL runs in this process.
    _launches_nccl = False

    def __init__(
        self,
        timeout: Duration = _TIMEOUT,
        pg: "ProcessGroupWrapper | None" = None,
        *,
        backend: str | None = None,
        route_to: str = "",
    ) -> None:
        if pg is not None and not isinstance(pg, ProcessGroupWrapper):
            raise BadArgumentError(f"pg is a {type(pg).__name__}, and not one of Stayline's groups")
        super().__init__()
        self._inner = pg
        self._timeout = _runtime.seconds(timeout) if pg is None else pg._timeout
        self._settings = (backend or self._BACKEND, route_to)
        self._opened: _core.Group | None = None
        self._used_uuids: set[int] = set()

    @property
    def parent(self) -> "ProcessGroupWrapper":
        """The group that runs the operations."""
        return self if self._inner is None else self._inner

    def rank(self) -> int:
        return self._group().rank()

    def size(self) -> int:
        return self._group().size()

    def configure(
        self, store_addr: str, replica_id: str, rank: int, world_size: int, *_: Any, **__: Any
    ) -> None:
        address, _slash, prefix = store_addr.strip().partition("/")
        store = create_store_client(store_addr, self._timeout)
        self._connect(store, f"group {prefix}", rank, world_size, address)

    def get_reconfigure_handle(self) -> str:
        """Tells peers how to reach this group, for all its life. It holds a secret."""
        return self._group().handle()

    def reconfigure(self, opts: Any) -> Work:
        """Builds the group anew from `opts.handles`: a list in rank order, or a set. `opts.uuid` is
        the same on all ranks and never used before. Returns when all have joined."""
        if opts.uuid in self._used_uuids:
            raise BadArgumentError(
                f"the uuid {opts.uuid} is already used; pass a new one each time"
            )
        self._used_uuids.add(opts.uuid)
        handles = opts.handles if isinstance(opts.handles, list | tuple) else sorted(opts.handles)
        timeout = getattr(opts, "timeout", None)
        limit = self._timeout if timeout is None else _runtime.seconds(timeout)
        self._group().configure(f"group {opts.uuid}", handles, limit)
        if limit != self._timeout:
            self._operation_timeout = self._timeout
        return self._done()

    def set_timeout(self, timeout: Duration) -> None:
        self._timeout = self._operation_timeout = _runtime.seconds(timeout)

    def abort(self, errored: bool = True) -> None:
        """Fails all operations until the group is configured again. Any thread may call it."""
        self._group().abort("the program asked for it")

    def errored(self) -> StaylineError | None:
        return self._group().error()

    def flight_record(self) -> str:
        return self._group().flight_record()

    def shutdown(self) -> None:
        """Aborts what is in flight, and closes the group for good. Messages whose sends have
        ended are still delivered, for which it waits 10 seconds at most."""
        if self._opened is not None:
            self._opened.close()

    def _connect(self, store: dist.Store, name: str, rank: int, size: int, route_to: str) -> None:
        _rendezvous.connect(self._group(route_to), store, name, rank, size, self._timeout)

    def _group(self, route_to: str = "") -> _core.Group:
        """Opens the group at its first use, when it is known which network its peers are on."""
        if self._opened is None:
            _runtime.start()
            backend, chosen_route = self._settings
            group = self._open(backend, chosen_route or route_to)
            self._opened = _runtime.close_at_exit(self, group)
        return self._opened

    def _open(self, backend: str | None, route_to: str) -> _core.Group:
        if self._inner is not None:
            group = self._inner._group(route_to)
            self._launches_nccl = self._inner._launches_nccl
            return group
        self._launches_nccl = _uses_nccl(backend)
        return _core.Group.open(self._launches_nccl, route_to, "")

    def _submit(self, operation: _core.Operation) -> _core.Work:
        return self._group().submit(operation)


class ProcessGroupGloo(ProcessGroupWrapper):
    """Stayline's host backend, over shared memory and TCP. Gloo itself is not used."""

    _BACKEND = "host"


class ProcessGroupNCCL(ProcessGroupWrapper):
    """Uses NCCL for CUDA tensors, and the host backend for the rest."""

    _BACKEND = "nccl"


class ProcessGroupBaby(ProcessGroupWrapper):
    """Runs its backend in a child process, and so survives one that crashes or hangs for good."""

    def _open(self, backend: str | None, route_to: str) -> _core.Group:
        packaged = Path(_core.__file__).with_name("_bin") / "stayline-baby"
        helper = setting("STAYLINE_BABY") or str(packaged)
        return _core.Group.open(_uses_nccl(backend), route_to, helper)


class ProcessGroupBabyGloo(ProcessGroupBaby):
    """Runs the host backend in a child process."""

    _BACKEND = "host"


class ProcessGroupBabyNCCL(ProcessGroupBaby):
    """Runs NCCL in a child process."""

    _BACKEND = "nccl"


class ProcessGroupXCCL(ProcessGroupWrapper):
    """Can be imported, as torchft's programs do, and not made."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise UnsupportedError("Stayline has no backend for Intel's GPUs")


class ProcessGroupBabyXCCL(ProcessGroupXCCL):
    """Can be imported, as torchft's programs do, and not made."""


class ProcessGroupDummy(ProcessGroupWrapper):
    """A group with no peers. It is rank 0 of 1, however it is configured."""

    def __init__(self, rank: int = 0, world: int = 1) -> None:
        if (rank, world) != (0, 1):
            raise BadArgumentError(f"a dummy group is rank 0 of 1, not {rank} of {world}")
        super().__init__()

    def configure(self, *_: Any, **__: Any) -> None:
        self._group().configure("", [], self._timeout)

    def _open(self, backend: str | None, route_to: str) -> _core.Group:
        return _core.Group.dummy()


class ErrorSwallowingProcessGroupWrapper(ProcessGroupWrapper):
    """Operations that fail report success, and later ones do nothing until the group is configured
    again. Check `error()` before trusting any output."""

    def __init__(self, pg: ProcessGroupWrapper) -> None:
        super().__init__(pg=pg)

    def error(self) -> StaylineError | None:
        return self.errored()

    def report_error(self, e: Exception) -> None:
        self._group().abort(str(e))

    def _open(self, backend: str | None, route_to: str) -> _core.Group:
        return super()._open(backend, route_to).swallowing_errors()


class FakeProcessGroupWrapper(ProcessGroupWrapper):
    """For tests of a program's own handling of failures."""

    def __init__(self, pg: ProcessGroupWrapper) -> None:
        super().__init__(pg=pg)

    def report_future_error(self, e: Exception) -> None:
        """Operations fail with its text, until the group is configured again."""
        self._group().abort(str(e))


class ManagedProcessGroup(ProcessGroup):
    """The members of a Manager's open step. An operation that fails raises nothing, and the step
    does not commit. In a reduction, a member that does not contribute adds nothing.

    Once registered it also takes all-reduces between steps, for logging. Each is a read-only step
    of its own. If that fails it is repeated among the replicas that are left."""

    _IN_STEP = True

    def __init__(self, manager: HasReplica) -> None:
        super().__init__()
        self._loop = replica_of(manager).loop
        self._between_steps: BetweenSteps | None = None

    def register(self, name: str) -> ProcessGroup:
        self._between_steps = BetweenSteps.of(self._loop)
        return super().register(name)

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        loop = self._loop
        loop.open_if_armed()
        reduce = super().allreduce_coalesced
        if loop.is_open or loop.healing or not loop.started or self._between_steps is None:
            return reduce(tensors, opts)
        self._between_steps.all_reduce(tensors, lambda copies: reduce(copies, opts))
        nothing = _core.Group.dummy().submit(_core.Operation.batch([]))
        return Work(nothing, Operands(), in_step=True, value=list(tensors))

    def rank(self) -> int:
        return self._loop.info.rank

    def size(self) -> int:
        return len(self._loop.info.members)

    def abort(self) -> None:
        """Vetoes the open step."""
        self._loop.veto("its managed group was aborted")

    def errored(self) -> StaylineError | None:
        return self._loop.core.error()

    def flight_record(self) -> str:
        return self._loop.core.flight_record()

    def shutdown(self) -> None:
        """Does nothing: the Manager owns the connections."""

    def _submit(self, operation: _core.Operation) -> _core.Work:
        return self._loop.submit(operation, by_user=True)
