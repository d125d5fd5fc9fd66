"""The collectives that average gradients, on behalf of Gradients, which says when.

A round reduces every bucket, and ends with one small all-reduce that tells which parameters were
used and which replicas took part. A parameter that was frozen when the step began has no place in
those buckets. If it gets a gradient all the same, it is reduced by itself after them.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from stayline import _core
from stayline._gradients import _buckets
from stayline._gradients._buckets import DENSE, UNUSED, Bucket, Slot
from stayline._step._loop import Loop
from stayline._tensors._cuda import Writers
from stayline._tensors._operands import all_reduce_of, buffer_of

# How a member takes part in a round. Reductions ignore one without samples, which so reads as 0.
_WAITING, _IN_BACKWARD = 1, 2


class Round(NamedTuple):
    """What all members know after a round."""

    flags: bytearray
    """The greatest of each over the members with samples."""
    counted: bool
    """This member is one of those."""
    with_samples: int
    in_backward: int
    """Those among them whose backward pass has ended in this round."""


class Reducer:
    def __init__(self, loop: Loop, parameters: list[Tensor]) -> None:
        self._loop = loop
        self._parameters = parameters
        self._buckets: list[Bucket] = []
        # By position among the parameters.
        self.slots: dict[int, Slot] = {}
        self._planned: set[int] = set()
        # How many of the buckets, from the first, this round has sent.
        self._sent = 0
        self._works: list[tuple[Bucket, _core.Work | None]] = []
        self._gpu: torch.device | None = None
        # The buckets of the last round, and the gradients that it left, by position.
        self.reduced: list[Bucket] = []
        self.published: dict[int, Tensor] = {}
        self.inspect: Callable[[Tensor], None] | None = None
        self.launch_stream: torch.cuda.Stream | None = None
        """An idle one. If set, each bucket is launched before the backward pass goes on."""
        self.writers = Writers()
        """Of the slots, in the running backward pass."""

    def plan(self, cap_bytes: int) -> None:
        """Lays out the parameters that require gradients now."""
        trained = {p: i for i, p in enumerate(self._parameters) if p.requires_grad}
        self._gpu = _buckets.gpu_of(self._parameters)
        self._buckets = self._plan(list(trained), cap_bytes)
        self.slots = {trained[s.parameter]: s for bucket in self._buckets for s in bucket.slots}
        self._planned = set(self.slots)

    def slot(self, index: int) -> Slot:
        if (slot := self.slots.get(index)) is None:
            slot = self.slots[index] = self._plan([self._parameters[index]], 1)[0].slots[0]
        return slot

    def reset(self) -> None:
        """Forgets all that was added or sent."""
        for slot in self.slots.values():
            slot.empty()
        self.reduced = []
        self._await_all()

    def was_sent(self, slot: Slot) -> bool:
        return slot.bucket in self._buckets[: self._sent]

    def send_ready(self, slot: Slot, weight: int) -> None:
        """`slot` has its last gradient of the round. Starts on the buckets that are now full."""
        slot.arrived = True
        slot.settle()
        slot.bucket.awaited -= 1
        # The last is left to the end, when this thread has nothing better to do than to run it.
        while self._sent < len(self._buckets) - 1 and not self._buckets[self._sent].awaited:
            self._launch(self._buckets[self._sent], weight, blocking=False)
            self._sent += 1

    def average(self, weight: int, in_backward: bool, flags: bytes, sharded: bool) -> Round | None:
        """Ends a round, in which this replica's slots are sums over `weight` samples, and publishes
        the averages. If it fails, they are zeros and the result is None."""
        self.reduced = list(self._buckets)
        for bucket in self._buckets[self._sent :]:
            self._launch(bucket, weight, blocking=True)
        count, assigned = len(self._parameters), self._loop.assigned
        own = bytearray(count + len(assigned.members)) + flags
        for index, slot in self.slots.items():
            own[index] = slot.use
        own[count + assigned.rank] = _IN_BACKWARD if in_backward else _WAITING
        found = self._greatest(own)
        if found is not None and len(self._planned) < count:
            unplanned = (i for i in range(count) if found[i] and i not in self._planned)
            self.reduced += [self.slot(index).bucket for index in unplanned]
            for bucket in self.reduced[len(self._buckets) :]:
                self._launch(bucket, weight, blocking=True)
        if found is not None and self._works and not self._succeeded(None):
            found = None
        if found is None:
            self._publish_zeros(sharded)
            return None
        # A parameter that no replica has used gets no gradient, so that the optimizer leaves it.
        self._publish(found)
        parts = found[count : count + len(assigned.members)]
        return Round(
            found[count + len(parts) :],
            counted=parts[assigned.rank] > 0,
            with_samples=len(parts) - parts.count(0),
            in_backward=parts.count(_IN_BACKWARD),
        )

    def gather(self, own: list[int]) -> list[list[int]] | None:
        """Each member's list, also from those without samples. None if the step has failed."""
        if self._loop.core.error() is not None:
            return None
        sent = torch.tensor(own, dtype=torch.int64, device="cpu")
        received = sent.new_empty(len(self._loop.info.members), len(own))
        operation = _core.Operation(
            _core.Kind.all_gather, buffer_of(sent), outputs=[buffer_of(received)]
        )
        operation.blocking = True
        failed = self._loop.submit(operation).wait() or self._loop.core.error()
        return None if failed else received.tolist()

    def _plan(self, parameters: list[Tensor], cap_bytes: int) -> list[Bucket]:
        apart = self._loop.info.keepable
        return _buckets.plan(parameters, cap_bytes, apart, _buckets.accumulation_dtype, self._gpu)

    def _launch(self, bucket: Bucket, weight: int, blocking: bool) -> None:
        """Every bucket leaves through here. With no weight, its contents are ignored."""
        self.writers.join()
        if weight:
            bucket.complete()
            if self.inspect is not None:
                self.inspect(bucket.flat)
        operation = all_reduce_of(bucket.flat, _core.ReduceOp.AVG, bucket.mean)
        operation.weight = weight
        operation.blocking = blocking and bucket.flat.is_cpu
        self._works.append((bucket, work := self._submit(operation)))
        if self.launch_stream is not None and work is not None and bucket.flat.is_cuda:
            work.wait(stream=self.launch_stream.cuda_stream)

    def _greatest(self, own: bytearray) -> bytearray | None:
        """Also waits for the buckets."""
        found = bytearray(own)
        sent, received = (torch.frombuffer(part, dtype=torch.uint8) for part in (own, found))
        operation = all_reduce_of(sent, _core.ReduceOp.MAX, received)
        operation.blocking = True
        return found if self._succeeded(self._submit(operation)) else None

    def _submit(self, operation: _core.Operation) -> _core.Work | None:
        if not self._loop.info.keepable:
            return self._loop.submit(operation)
        self._loop.touch()
        self._loop.core.contribute(operation)
        return None

    def _succeeded(self, last: _core.Work | None) -> bool:
        """Waits for what was sent. On a GPU it is enough that the current stream does, unless the
        step may yet have to be kept."""
        works, self._works = self._works, []
        if last is None and all(work is None for _, work in works):
            return self._loop.await_contributions()
        errors = [None if last is None else last.wait()]
        for bucket, work in works:
            flat = bucket.flat
            stream = torch.cuda.current_stream(flat.device).cuda_stream if flat.is_cuda else None
            errors.append(None if work is None else work.wait(stream=stream))
        # A group that swallows errors shows them only in its status.
        return not any(errors) and self._loop.core.error() is None

    def _publish_zeros(self, sharded: bool) -> None:
        """Clipping may come before the vote, and should not meet garbage. Among shards it is a
        collective, for which all need the same gradients, though only some saw an error."""
        uses = bytearray(len(self._parameters))
        for index, slot in self.slots.items():
            uses[index] = DENSE if sharded else slot.use
        for bucket in {slot.bucket for slot in self.slots.values()}:
            bucket.mean.zero_()
        self._publish(uses)

    def _publish(self, uses: bytearray) -> None:
        self.published = {}
        for index, slot in self.slots.items():
            if uses[index] == UNUSED:
                slot.empty()
            elif (gradient := slot.publish(uses[index])) is not None:
                self.published[index] = gradient
        self._await_all()

    def _await_all(self) -> None:
        self._sent, self._works = 0, []
        for bucket in self._buckets:
            bucket.awaited = len(bucket.slots)
