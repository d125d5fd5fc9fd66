"""The collectives that average gradients, on behalf of Gradients, which says when.

A round reduces every bucket. With the last go flags that tell which parameters were used and which
replicas took part. A parameter that was frozen when the step began has no place in those buckets.
If it gets a gradient all the same, it is reduced by itself after them.

The first round of a step that can be kept goes as contributions, from memory that is apart from
the averages. If it loses a member it is incomplete: the buckets are then local again, or reduced
for good, and further gradients are added before it is sent once more.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from stayline import _core
from stayline._gradients import _buckets
from stayline._gradients._buckets import DENSE, Bucket, Slot, Spare, State
from stayline._gradients._comm_hook import CommHook
from stayline._gradients._flags import Flags, room_for
from stayline._step._loop import Loop
from stayline._tensors._cuda import Writers
from stayline._tensors._operands import all_reduce_of, buffer_of

# How a member takes part in a round. Reductions ignore one without samples, which so reads as 0.
_WAITING, _IN_BACKWARD = 1, 2
_MOST_FLAGS = 16


class Round(NamedTuple):
    """What all members know after a round."""

    flags: bytes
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
        self._works: list[tuple[Bucket, _core.Work]] = []
        self._gpu: torch.device | None = None
        self._contributes = False
        # By their number, and by whether the last bucket is apart.
        self._flags: dict[tuple[int, bool], Flags] = {}
        # The buckets of the last round, and the gradients that it left, by position.
        self.reduced: list[Bucket] = []
        self.published: dict[int, Tensor] = {}
        self.first_with_samples: str | None = None
        """The name of that member, in the last round."""
        self.incomplete = False
        """The round has lost a member, and goes on after `resume`."""
        self.inspect: Callable[[Tensor], None] | None = None
        self.comm_hook: CommHook | None = None
        self.launch_stream: torch.cuda.Stream | None = None
        """An idle one. If set, each bucket is launched before the backward pass goes on."""
        self.writers = Writers()
        """Of the slots, in the running backward pass."""

    def plan(self, cap_bytes: int) -> None:
        """Lays out the parameters that require gradients now."""
        trained = {p: i for i, p in enumerate(self._parameters) if p.requires_grad}
        self._gpu = _buckets.gpu_of(self._parameters)
        spare = Spare.NONE if self._loop.on_loss is _core.LossPolicy.RETRY else Spare.TWO_BUCKETS
        self._buckets = _buckets.plan(
            list(trained),
            cap_bytes,
            _buckets.accumulation_dtype,
            self._gpu,
            Spare.ALL if self._loop.keeps_steps else spare,
            room_for(len(self._parameters) + _core.MAX_REPLICAS + _MOST_FLAGS),
        )
        self.slots = {trained[s.parameter]: s for bucket in self._buckets for s in bucket.slots}
        self._planned = set(self.slots)
        self._flags = {}

    def slot(self, index: int) -> Slot:
        if (slot := self.slots.get(index)) is None:
            alone = [self._parameters[index]]
            [bucket] = _buckets.plan(alone, 1, _buckets.accumulation_dtype, self._gpu)
            slot = self.slots[index] = bucket.slots[0]
        return slot

    def begin_step(self) -> None:
        self._set_contributing(self._loop.info.keepable)

    def reset(self) -> None:
        """Forgets all that was added or sent."""
        for slot in self.slots.values():
            slot.empty()
            slot.bucket.state = State.LOCAL
        self.reduced, self.first_with_samples = [], None
        self.resume(0)

    def resume(self, finished: int) -> None:
        """Begins a round, of which that many buckets have their averages already."""
        self._sent, self._works, self.incomplete = 0, [], False
        for i, bucket in enumerate(self._buckets):
            bucket.awaited = len(bucket.slots)
            bucket.state = State.REDUCED if i < finished else State.LOCAL

    def reallocate(self) -> None:
        """Leaves the published gradients to whoever still refers to them."""
        for bucket in self.reduced:
            bucket.reallocate(keep_sums=self._loop.keeps_steps)
        self._flags = {}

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
        the averages. The result is None if it is `incomplete`, or has failed: then they are zeros.
        """
        for bucket in self._buckets[self._sent : -1]:
            self._launch(bucket, weight, blocking=True)
        count, assigned = len(self._parameters), self._loop.assigned
        members = assigned.members
        own = bytearray(count + len(members)) + flags
        for index, slot in self.slots.items():
            own[index] = slot.use
        own[count + assigned.rank] = _IN_BACKWARD if in_backward else _WAITING
        found = self._end_with_flags(own, weight)
        if self.incomplete:
            for slot in self.slots.values():
                slot.arrived = False
            return None
        self._contributes, self.reduced = False, list(self._buckets)
        if found is not None and len(self._planned) < count:
            unplanned = (i for i in range(count) if found[i] and i not in self._planned)
            self.reduced += [self.slot(index).bucket for index in unplanned]
            for bucket in self.reduced[len(self._buckets) :]:
                self._launch(bucket, weight, blocking=True)
        if found is None or (self._works and not self._succeeded()):
            self._publish_zeros(sharded)
            return None
        # A parameter that no replica has used gets no gradient, so that the optimizer leaves it.
        self._publish(found)
        parts = found[count : count + len(members)]
        self.first_with_samples = next(itertools.compress(members, parts), None)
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

    def _set_contributing(self, contributes: bool) -> None:
        self._contributes = contributes
        for bucket in self._buckets:
            bucket.set_apart(contributes)

    def _end_with_flags(self, own: bytearray, weight: int) -> bytes | None:
        """Sends the last bucket, waits for all, and returns the greatest of each flag."""
        last = self._buckets[-1]
        key = len(own), last.flat is not last.mean
        if (flags := self._flags.get(key)) is None:
            flags = self._flags[key] = Flags(len(own), *last.operands(room_for(len(own))))
        flags.write(own)
        self._launch(last, weight, blocking=True, operands=(flags.sent, flags.received))
        return flags.greatest() if self._succeeded() else None

    def _launch(
        self,
        bucket: Bucket,
        weight: int,
        blocking: bool,
        operands: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """Every bucket leaves through here. With no weight, its contents are ignored."""
        self.writers.join()
        if weight:
            bucket.complete()
        if bucket.state is State.LOCAL:
            bucket.state = State.IN_FLIGHT
            if weight and self.inspect is not None:
                self.inspect(bucket.flat)
        flat, mean = operands or (bucket.flat, bucket.mean)
        if self.comm_hook is not None and bucket.slots and bucket in self._buckets:
            self.comm_hook.average(self._buckets, bucket, weight)
            if operands is None:
                return
            flat, mean = flat[len(bucket.flat) :], mean[len(bucket.flat) :]
        operation = all_reduce_of(flat, _core.ReduceOp.AVG, mean)
        operation.weight = weight
        operation.blocking = blocking and flat.is_cpu
        work = (self._loop.contribute if self._contributes else self._loop.submit)(operation)
        self._works.append((bucket, work))
        if self.launch_stream is not None and flat.is_cuda:
            work.wait(stream=self.launch_stream.cuda_stream)

    def _succeeded(self) -> bool:
        """Waits for what was sent. On a GPU it is enough that the current stream does, unless the
        step may yet have to be kept."""
        works, self._works = self._works, []
        if self._contributes:
            step = self._loop.await_contributions()
            self.incomplete = step is not None and step.incomplete
            return step is not None and not self.incomplete
        errors = []
        for bucket, work in works:
            flat = bucket.flat
            stream = torch.cuda.current_stream(flat.device).cuda_stream if flat.is_cuda else None
            errors.append(work.wait(stream=stream))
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

    def _publish(self, uses: bytes | bytearray) -> None:
        """Any further round of the step is in place, where the averages are."""
        self.published = {}
        for index, slot in self.slots.items():
            slot.bucket.state = State.LOCAL
            if (gradient := slot.publish(uses[index])) is not None:
                self.published[index] = gradient
        self._set_contributing(False)
        self.resume(0)
