"""A communication hook of PyTorch's DDP, in place of the Reducer's own all-reduce of a bucket.

A hook takes the plain mean over the members, so each first scales its sums to what makes that the
mean over all samples. Its collectives block: one that a callback starts then has the same place in
the order on all members.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.futures import Future
from torch.utils._pytree import tree_leaves

from stayline import _core
from stayline._communication._group import ProcessGroup
from stayline._gradients._buckets import Bucket
from stayline._step._loop import Loop, Participant
from stayline.errors import BadArgumentError

Hook = Callable[[Any, Any], "Future[Tensor]"]

BUILT_IN_HOOKS: dict[Any, Hook] = {
    dist.BuiltinCommHookType.ALLREDUCE: default_hooks.allreduce_hook,
    dist.BuiltinCommHookType.FP16_COMPRESS: default_hooks.fp16_compress_hook,
}


class _Members(ProcessGroup):
    _IN_STEP = True

    def __init__(self, loop: Loop) -> None:
        super().__init__()
        self._loop = loop
        self.submitted = 0

    def rank(self) -> int:
        return self._loop.info.rank

    def size(self) -> int:
        return len(self._loop.info.members)

    def _submit(self, operation: _core.Operation) -> _core.Work:
        self.submitted += 1
        # The library would divide by the contributors alone.
        if operation.reduce_op is _core.ReduceOp.AVG:
            operation.reduce_op, operation.scale = _core.ReduceOp.PREMUL_SUM, 1 / self.size()
        work = self._loop.submit(operation)
        work.wait()
        return work


class _GradBucket:
    """As torch.distributed's, which only C++ can make."""

    def __init__(self, bucket: Bucket, index: int, is_last: bool, factor: float) -> None:
        self._slots, self._index, self._is_last = bucket.slots, index, is_last
        self._buffer = torch.cat([slot.view.reshape(-1) for slot in self._slots])
        # With no samples, the slots may hold anything.
        self._buffer.mul_(factor) if factor else self._buffer.zero_()

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def parameters(self) -> list[Tensor]:
        return [slot.parameter for slot in self._slots]

    def gradients(self) -> list[Tensor]:
        parts = self._buffer.split([slot.view.numel() for slot in self._slots])
        return [part.view(slot.view.shape) for part, slot in zip(parts, self._slots, strict=True)]


class CommHook(Participant):
    """The hook's state, such as PowerSGD's factors and error feedback, is not healed. It starts
    afresh on all members whenever they have changed or a step has failed."""

    def __init__(self, loop: Loop, state: Any, hook: Hook) -> None:
        self._loop, self._hook = loop, hook
        self._group = _Members(loop)
        self._state = (
            self._group if state is None or isinstance(state, dist.ProcessGroup) else state
        )
        self._initial = {} if self._state is self._group else _copied(_attributes(state))
        if hasattr(state, "process_group"):
            state.process_group = self._group
        self._is_intact = self._has_run = False

    def begin(self) -> None:
        if self._loop.info.membership_changed or not self._is_intact:
            for name, value in _copied(self._initial).items() if self._has_run else ():
                setattr(self._state, name, value)
            if isinstance(self._state, PowerSGDState):
                self._state.iter = self._loop.number

    def end(self, committed: bool) -> None:
        self._is_intact = committed

    def end_read_only(self) -> None:
        self._is_intact &= not self._loop.info.membership_changed

    def average(self, buckets: list[Bucket], bucket: Bucket, weight: int) -> None:
        """`bucket` has sums over `weight` samples, and is left with the hook's result."""
        self._has_run, weight = True, weight if self._loop.info.contributes else 0
        group, total = self._group, torch.tensor(weight, device="cpu")
        group.allreduce(total).wait()
        if self._loop.core.error() is not None:
            return
        index, before = buckets.index(bucket), group.submitted
        is_last = not any(later.slots for later in itertools.islice(buckets, index + 1, None))
        given = _GradBucket(bucket, index, is_last, group.size() / int(total) if weight else 0)
        result = self._hook(self._state, given).wait()
        if group.submitted == before:
            raise BadArgumentError(
                "the communication hook has averaged nothing among the replicas; it must use the "
                "group that it is given as its state, or as its state's `process_group`"
            )
        given.set_buffer(result if isinstance(result, Tensor) else result[0])
        for slot, gradient in zip(bucket.slots, given.gradients(), strict=True):
            slot.mean.copy_(gradient)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """The program's models, optimizers and parameters stay themselves."""
    kinds = torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer, dist.ProcessGroup
    shared = {id(leaf): leaf for leaf in tree_leaves(attributes) if isinstance(leaf, kinds)}
    return copy.deepcopy(attributes, shared)


def _attributes(state: object) -> dict[str, Any]:
    names = [*getattr(state, "__slots__", ()), *getattr(state, "__dict__", ())]
    return {n: getattr(state, n) for n in names if n != "process_group" and hasattr(state, n)}
