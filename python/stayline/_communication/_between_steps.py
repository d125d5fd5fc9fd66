"""The all-reduces that a registered ManagedProcessGroup takes between steps.

Each is a read-only step, repeated until it commits. Its label says which it is since which training
step, whatever came of that: after a death, replicas may differ on whether a vote passed.

For that reason some may have gone on with a result while others repeat the step without them. All
of the latter then hold that result too, and they keep it.
"""

import secrets
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stayline import _core
from stayline._state._rollback import Rollback
from stayline._step._loop import Loop, Participant
from stayline._tensors._operands import all_reduce_of
from stayline.errors import AbortedError
from stayline.work import Work


class BetweenSteps(Participant):
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        # The number of the last training step that was begun, and the all-reduces since.
        self._step = -1
        self._count = 0

    @staticmethod
    def of(loop: Loop) -> "BetweenSteps":
        """The groups of one Manager share the count."""
        for participant in loop.participants:
            if isinstance(participant, BetweenSteps):
                return participant
        loop.participants.append(made := BetweenSteps(loop))
        return made

    def begin(self) -> None:
        self._step, self._count = self._loop.number, 0

    def all_reduce(self, tensors: Sequence[Tensor], reduce: Callable[[list[Tensor]], Work]) -> None:
        """`reduce` starts the operation, in place and in the open step."""
        loop = self._loop
        if loop.number - self._step not in (0, 1):
            self._step, self._count = loop.number - 1, 0
        self._count += 1
        label = f"all-reduce {self._count} after step {self._step}"
        with loop.keeping_outcome():
            for tensor, result in zip(tensors, self._repeat(label, tensors, reduce), strict=True):
                tensor.detach().copy_(result)
        # What the program goes on to change after a failed step has to be undone as well.
        for participant in loop.participants if loop.reason is not None else ():
            if isinstance(participant, Rollback):
                participant.end(committed=False)

    def _repeat(
        self, label: str, tensors: Sequence[Tensor], reduce: Callable[[list[Tensor]], Work]
    ) -> list[Tensor]:
        loop = self._loop
        # The last result that came whole, and the id of its attempt.
        held: list[Tensor] = []
        held_id = 0
        behind = False
        while True:
            info = loop.start(label)
            behind |= info.healed and not info.resumed
            loop.begin()
            results = [tensor.detach().clone() for tensor in tensors]
            notes = torch.tensor(
                [1 + secrets.randbits(62), held_id, -held_id, int(not behind)], device="cpu"
            )
            work = reduce(results)
            loop.submit(all_reduce_of(notes, _core.ReduceOp.MAX)).wait()
            work.wait()
            for device in {result.device for result in results if result.is_cuda}:
                torch.cuda.current_stream(device).synchronize()
            attempt_id, highest, minus_lowest, anybody_in_time = notes.tolist()
            if loop.core.error() is None and not highest == -minus_lowest != 0:
                held, held_id = results, attempt_id
            if not loop.vote():
                continue
            if not anybody_in_time:
                raise AbortedError(
                    f"the other replicas have done {label} without this one, and have trained on; "
                    "restart it, or do the all-reduce inside the step"
                )
            return held
