"""The extension that python/bindings builds. Durations are seconds."""

import enum
from collections.abc import Callable, Sequence
from typing import Protocol

from stayline.errors import StaylineError

VERSION: str
HAS_NCCL: bool

def serve_inbox() -> None: ...
def close_inbox() -> None: ...

class Buffer:
    @staticmethod
    def from_dlpack(capsule: object, stream: int, /) -> Buffer: ...

class ReduceOp(enum.Enum):
    SUM = 0
    AVG = 1
    PRODUCT = 2
    MIN = 3
    MAX = 4
    BAND = 5
    BOR = 6
    BXOR = 7
    PREMUL_SUM = 8

class Kind(enum.Enum):
    barrier = 0
    all_reduce = 1
    broadcast = 2
    all_gather = 3
    reduce = 4
    gather = 5
    scatter = 6
    reduce_scatter = 7
    all_to_all = 8
    send = 9
    recv = 10
    batch = 11

class Operation:
    reduce_op: ReduceOp
    scale: float
    weight: int
    blocking: bool
    quantized: bool
    def __init__(
        self,
        kind: Kind,
        input: Buffer | None = None,
        output: Buffer | None = None,
        inputs: Sequence[Buffer] = (),
        outputs: Sequence[Buffer] = (),
        input_counts: Sequence[int] = (),
        output_counts: Sequence[int] = (),
        root: int = 0,
        tag: int = 0,
    ) -> None: ...
    @staticmethod
    def batch(operations: Sequence[Operation], /) -> Operation: ...
    def set_timeout(self, timeout: float, /) -> None: ...

class Work:
    def done(self) -> bool: ...
    def wait(
        self, timeout: float | None = None, stream: int | None = None
    ) -> StaylineError | None: ...
    def on_done(self, callback: Callable[[], object], /) -> None: ...

class Group:
    @staticmethod
    def open(nccl: bool, route_to: str, helper: str, /) -> Group: ...
    @staticmethod
    def dummy() -> Group: ...
    def swallowing_errors(self) -> Group: ...
    def handle(self) -> str: ...
    def configure(self, id: str, handles: Sequence[str], timeout: float, /) -> None: ...
    def submit(self, operation: Operation, /) -> Work: ...
    def abort(self, reason: str, /) -> None: ...
    def error(self) -> StaylineError | None: ...
    def flight_record(self) -> str: ...
    def rank(self) -> int: ...
    def size(self) -> int: ...
    def close(self) -> None: ...

class StepInfo:
    number: int
    rank: int
    members: list[str]
    contributors: list[int]
    contributes: bool
    membership_changed: bool
    healed: bool
    resumed: bool
    is_leader: bool
    read_only: bool
    keepable: bool
    shard: int
    shard_count: int

class ManagerOptions:
    def __init__(
        self,
        *,
        lighthouse: str,
        job: str,
        replica: str,
        shard: int,
        shard_count: int,
        min_replicas: int,
        max_replicas: int,
        init_sync: bool,
        timeout: float | None,
        connect_timeout: float | None,
        audit_steps: int,
        checkpoint_dir: str,
        checkpoint_every: float | None,
        checkpoint_steps: int,
        checkpoint_keep: int,
        drain_on_sigterm: bool | None,
        watchdog: float | None,
        keep_steps: bool | None,
    ) -> None: ...

class _StateHooks(Protocol):
    def save(self) -> tuple[str, list[tuple[str, Buffer, bool]]]: ...
    def allocate(self, metadata: str, /) -> tuple[str, list[tuple[str, Buffer, bool]]]: ...
    def load(self, metadata: str, /) -> None: ...

class Manager:
    @staticmethod
    def create(group: Group, options: ManagerOptions, /) -> Manager: ...
    def register_state(self, name: str, signature: str, hooks: _StateHooks, /) -> None: ...
    def set_initial_step(self, step: int, /) -> None: ...
    def start_step(self) -> StepInfo: ...
    def start_read_only_step(self, label: str, /) -> StepInfo: ...
    def submit(self, operation: Operation, /) -> Work: ...
    def contribute(self, operation: Operation, /) -> None: ...
    def await_contributions(self) -> StepInfo | None: ...
    def veto(self, reason: str, /) -> None: ...
    def error(self) -> StaylineError | None: ...
    def flight_record(self) -> str: ...
    def step(self) -> StepInfo: ...
    def commit(self) -> tuple[StaylineError | None, int]: ...
    def await_change(self, timeout: float, /) -> None: ...
    def leave(self) -> None: ...
    def set_shrink_only(self, on: bool, /) -> None: ...
    def set_slack(self, slack: float, /) -> None: ...
    def finish(self) -> None: ...
    def cancel(self) -> None: ...
    def close(self) -> None: ...

class SampleShare:
    indices: list[int]
    seed: int
    epoch: int

class Sampler:
    def __init__(
        self,
        manager: Manager,
        name: str,
        size: int,
        global_batch: int,
        replica_batch: int,
        shuffle: bool,
        seed: int,
        fixed_batch: int,
        /,
    ) -> None: ...
    def share(self, step: StepInfo, /) -> SampleShare: ...
    def forecast(self, step: StepInfo, ahead: int, /) -> SampleShare: ...
    def epoch(self) -> int: ...
    def save(self) -> bytes: ...
    def restore(self, saved: bytes, /) -> None: ...

def split_evenly(count: int, step: StepInfo, /) -> tuple[int, int]: ...
