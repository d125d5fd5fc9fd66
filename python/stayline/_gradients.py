"""Averages the gradients of a Manager's models while the backward pass runs.

PyTorch's reducer will not do: it rearranges its buckets by a broadcast that a restarted replica
would make alone, it cannot weigh replicas, and it needs a backward pass on a replica with no data.
"""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from stayline import _buckets, _core
from stayline._buckets import Bucket, Slot
from stayline._loop import Loop, Participant
from stayline._operands import all_reduce_of
from stayline._shards import Shards
from stayline.errors import BadArgumentError


class Gradients(Participant):
    """A round takes gradients from any number of backward passes, and ends with their average."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.parameters: list[Tensor] = []
        self.shards: Shards | None = None
        self._cap_bytes = 0
        self._layout: object = None
        self._buckets: list[Bucket] = []
        self._slots: list[Slot] = []
        self._hooks: list[RemovableHandle] = []
        # Autograd has a thread for each device.
        self._lock = threading.Lock()
        self._holds = 0
        self._reset()

    def _reset(self) -> None:
        self._weighted = False
        self._factor = self._uncounted = 1
        self._scale = 1.0
        self._weight = 0
        self._averaged = self._gathering = self._in_backward = False
        self._launched: list[_core.Work | None] = []
        for slot in self._slots:
            slot.use = _buckets.UNUSED
        for bucket in self._buckets:
            bucket.await_all()

    def add(self, module: nn.Module, cap_bytes: int, shards: Shards | None = None) -> None:
        if self.parameters and shards != self.shards:
            raise BadArgumentError(
                "the models of one Manager must all be under DistributedDataParallel, or all under "
                "hybrid_shard on one mesh"
            )
        self.shards = shards
        known = set(self.parameters)
        self.parameters += [p for p in module.parameters() if p not in known]
        self._cap_bytes = max(cap_bytes, 1)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Backward passes in here do not end the round."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    @contextlib.contextmanager
    def batch(self, count: int, own: int, last: bool) -> Iterator[None]:
        """The program is at work on a loader's batch of `count` samples, `own` on this shard."""
        self.weigh(count, own)
        with contextlib.nullcontext() if last else self.held():
            yield

    def weigh(self, count: int, own: int) -> None:
        """The next backward passes are over `count` samples, of which this shard has `own`."""
        if self._weight and not self._weighted:
            raise BadArgumentError("weigh must come before the step's first backward pass")
        self._weighted = True
        self._uncounted = count
        # FSDP may add up several passes before a gradient arrives here. So they share the first
        # one's factor, and the difference goes into the scale.
        if self.shards is None or not self._weight:
            self._factor = count
        if self.shards is not None:
            self._scale = own * self.shards.count / (self._factor or 1)

    def weigh_whole(self, gradient: Tensor) -> Tensor:
        """For a shard's gradient of a gathered parameter, before FSDP averages it."""
        if self._loop.training and not self._loop.vetoed:
            with self._lock:
                self._count()
        if self._scale == 1:
            return gradient
        return gradient * self._scale if self._scale else torch.zeros_like(gradient)

    def watch(self, outputs: object) -> None:
        """A reentrant checkpoint runs a backward pass of its own. The outputs see the outer one."""
        for output in [outputs] if isinstance(outputs, Tensor) else tree_leaves(outputs):
            if isinstance(output, Tensor) and output.grad_fn is not None:
                self._veto_if_interrupted()
                output.register_hook(self._expect_end)

    def flush(self) -> None:
        """Ends the round, if no backward pass has. The others are waiting for this replica's."""
        self._veto_if_interrupted()
        if not self._averaged and any(slot.parameter.grad is not None for slot in self._slots):
            self._count()  # The program has assigned them.
        if self._buckets and (self._gathering or not self._averaged):
            self._average()

    def begin(self) -> None:
        layout = [(p.requires_grad, p.dtype, p.device) for p in self.parameters]
        if layout != self._layout:
            self._layout = layout
            self._rebuild()
        self._clear()

    def before_vote(self) -> None:
        self.flush()
        if len(self._slots) < len(self.parameters):
            slotted = {slot.parameter for slot in self._slots}
            if any(p.requires_grad and p not in slotted for p in self.parameters):
                raise BadArgumentError(
                    "a parameter began to require gradients inside a step; unfreeze it before one"
                )

    def end(self, committed: bool) -> None:
        self._reset()
        if not committed:
            self._clear()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _rebuild(self) -> None:
        self.close()
        trained = [p for p in self.parameters if p.requires_grad]
        self._buckets = _buckets.plan(trained, self._cap_bytes, self._loop.info.keepable)
        self._slots = [slot for bucket in self._buckets for slot in bucket.slots]
        self._hooks = [
            slot.parameter.register_post_accumulate_grad_hook(partial(self._arrive, slot))
            for slot in self._slots
        ]

    def _clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _veto_if_interrupted(self) -> None:
        if self._in_backward and torch._C._current_graph_task_id() == -1:
            self._in_backward = False
            if self._loop.training:
                self._loop.veto("a backward pass was interrupted")

    def _expect_end(self, _: object = None) -> None:
        if not self._in_backward:
            self._in_backward = True
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    def _arrive(self, slot: Slot, _: Tensor) -> None:
        if not self._loop.training:
            if self._in_backward or self._loop.armed:
                self._in_backward = False
                raise BadArgumentError(
                    "backward was called outside a training step; call the DistributedDataParallel "
                    "wrapper inside `with step:`, or with a stayline.Optimizer"
                )
            return
        if self._loop.vetoed:
            return
        with self._lock:
            self._expect_end()
            self._count()
            if slot.arrived and self._buckets.index(slot.bucket) < len(self._launched):
                raise BadArgumentError(
                    "a parameter got a second gradient in one backward pass, after its first had "
                    "been sent; checkpoint with use_reentrant=False"
                )
            slot.fold(self._factor)
            if self._holds or slot.arrived:
                return
            slot.arrived = True
            slot.bucket.awaited -= 1
            # The last is left to the end, when this thread has nothing better to do than to run it.
            while (i := len(self._launched)) < len(self._buckets) - 1:
                if self._buckets[i].awaited:
                    break
                self._launch(self._buckets[i], blocking=False)

    def _count(self) -> None:
        if self._averaged and self._weighted:
            raise BadArgumentError(
                "this step's weighted gradients have been averaged already; take a loader's "
                "batches one at a time, and put all backward passes but the last inside no_sync()"
            )
        self._weight += self._uncounted
        self._uncounted = 0
        self._gathering = self._loop.touched = True

    def _end_backward(self) -> None:
        self._in_backward = False
        # torch.autograd.grad passes the outputs, and leaves the parameters alone.
        if not self._holds and any(slot.arrived for slot in self._slots):
            self._average()

    def _launch(self, bucket: Bucket, blocking: bool) -> None:
        if self._weight:
            bucket.complete(self._factor)
        operation = all_reduce_of(bucket.flat, _core.ReduceOp.AVG, bucket.mean)
        operation.weight = self._weight
        operation.blocking = blocking and bucket.flat.is_cpu
        self._launched.append(self._submit(operation))

    def _submit(self, operation: _core.Operation) -> _core.Work | None:
        if not self._loop.info.keepable:
            return self._loop.submit(operation)
        self._loop.touched = True
        self._loop.core.contribute(operation)
        return None

    def _succeeded(self, last: _core.Work | None) -> bool:
        """Waits for the round. On a GPU it is enough that the current stream does, unless the step
        may yet have to be kept."""
        if last is None:
            return self._loop.await_contributions()
        errors = [last.wait()]
        for bucket, work in zip(self._buckets, self._launched, strict=True):
            flat = bucket.flat
            stream = torch.cuda.current_stream(flat.device).cuda_stream if flat.is_cuda else None
            errors.append(None if work is None else work.wait(stream=stream))
        # A group that swallows errors shows them only in its status.
        return not any(errors) and self._loop.core.error() is None

    def _average(self) -> None:
        for bucket in self._buckets[len(self._launched) :]:
            self._launch(bucket, blocking=True)
        # A parameter that no replica has used gets no gradient, so that the optimizer leaves it.
        own = bytearray(slot.use for slot in self._slots)
        uses = bytearray(own)
        sent, received = (torch.frombuffer(part, dtype=torch.uint8) for part in (own, uses))
        operation = all_reduce_of(sent, _core.ReduceOp.MAX, received)
        operation.blocking = True
        if not self._succeeded(self._submit(operation)):
            # Clipping may come before the vote, and should not meet garbage. Among shards it is a
            # collective, for which all need the same gradients, though only some saw an error.
            uses = bytearray(_buckets.DENSE if self.shards else slot.use for slot in self._slots)
            for bucket in self._buckets:
                bucket.mean.zero_()
        for bucket in self._buckets:
            bucket.await_all()
        for slot, use in zip(self._slots, uses, strict=True):
            slot.publish(use)
        self._launched = []
        self._averaged, self._gathering = True, False
