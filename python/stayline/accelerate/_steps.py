"""One step of the job after another, as batches for the body of the program's own loop.

A step is voted on when the program first needs its outcome, after the backward pass of its last
batch. If it has not committed, the batch looks like one of an accumulation, and more follow.

The program may leave its loop after any batch, and only shows that by not asking for the next.
"""

import enum
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from stayline._trainers._job import Job
from stayline.accelerate import _variables
from stayline.accelerate._counting import Counts
from stayline.accelerate._schedulers import Schedules
from stayline.errors import AbortedError, BadArgumentError, UnsupportedError
from stayline.step import Step
from stayline.torch_loader import TorchLoader

_END = object()


class Batch(enum.Enum):
    """What the program is at work on."""

    NONE = "it is outside the loop"
    OWN = "a batch of this replica's share"
    STAND_IN = "a batch that counts for nothing, so that a replica with none runs the update too"
    IDLE = "a batch that belongs to no step"
    REPLAY = "an idle one in a resumed job, after which the program may find that it is at its end"


class Counters:
    """What the program advances with each batch, as it is now."""

    def __init__(self, schedulers: list[LRScheduler]) -> None:
        self._schedulers = schedulers
        self.variables, self._schedules = _variables.read(), Schedules(schedulers)

    def now(self) -> "Counters":
        return Counters(self._schedulers)

    def restore(self) -> None:
        _variables.write(self.variables)
        self._schedules.restore()


class Steps:
    """`on_outcome` is told whether the present batch ends with an update, as far as is known."""

    def __init__(
        self, job: Job, loader: TorchLoader, counts: Counts, on_outcome: Callable[[bool], None]
    ) -> None:
        self._job, self._loader, self._counts, self._on_outcome = job, loader, counts, on_outcome
        self.batch = Batch.NONE
        self.updates = self.has_updated = False
        self.has_committed = False
        """Any step so far."""
        self.has_cut_off_update = False
        """The program has left its loop before the update for a batch that it had computed."""
        self.lengths: dict[int, int] = {}
        """The rounds in each finished epoch of a stream that has no length."""
        self._place_after = 0, 0  # The epoch, and its rounds that are done if the step commits.
        self._step: Step | None = None
        self._share: Iterator[Any] = iter(())
        self._next: Any = _END
        self._is_first = self._has_gradient = self._is_settled = False
        # What the program has logged in the step, which may yet fail.
        self._entries: dict[object, tuple[int, int | None, dict[str, Any]]] = {}

    @property
    def is_open(self) -> bool:
        return self._step is not None

    @property
    def may_save(self) -> bool:
        """No part of an update is under way."""
        self.settle()
        return self.batch is Batch.NONE or self.updates or self._may_have_left

    def take(self, step: Step, at_start: Counters) -> Iterator[Any]:
        loader = self._loader
        self._step, count = step.__enter__(), 0
        self._share = iter(loader)
        may_commit = self._job.loop.info.trial is None
        if self._fetch() is _END and self._step is not None and may_commit and not step.failed:
            self._next = loader.any_batch()
        is_stand_in = not self._job.loop.activity.among_samples
        before_last = at_start
        done, rounds = loader.rounds_done, loader.rounds_in_step
        self._place_after = loader.epoch, done + rounds
        while self._next is not _END:
            batch, self._next = self._next, _END
            count += 1
            if count == 2:
                self._counts.check_within_step(at_start.variables)
            # A counter of the program's is to count what one process would go through.
            if count > rounds:
                before_last.restore()
            elif count == rounds > 1:
                before_last = at_start.now()
            is_last = is_stand_in or loader._current.last
            self.begin(Batch.STAND_IN if is_stand_in else Batch.OWN, is_last)
            self._is_first = count == 1
            self._counts.number_next(done + (rounds if is_last else min(count, rounds)) - 1)
            yield batch
            if is_last and not (self._has_gradient or self._is_settled):
                raise BadArgumentError(
                    "the loop has skipped a step's last batch. Each needs `accelerator.backward`; "
                    "to leave one out, multiply its loss by 0"
                )
            self.settle(needs_outcome=True)
        self._has_gradient = False
        self._vote(None)
        self.end_entries(keep=step.committed)
        if not step.committed:
            at_start.restore()
        elif not self.has_updated:
            raise BadArgumentError(
                "a step's batches are through, and no prepared optimizer has stepped. Call "
                "optimizer.step() for each batch, and to accumulate, give the Accelerator "
                "gradient_accumulation_steps. Use the training loader for nothing else"
            )

    def begin(self, batch: Batch, updates: bool = False) -> None:
        self.batch = batch
        self._is_first = self._has_gradient = self._is_settled = self.has_updated = False
        self._set_outcome(updates)

    def note_backward(self) -> bool:
        """Says whether the backward pass is wanted."""
        if self.batch is Batch.NONE:
            raise BadArgumentError(
                "backward was called outside the loop over the training loader, which is the first "
                "one that was prepared, or the first that shuffles"
            )
        if self._is_settled:
            raise UnsupportedError(
                "backward follows the batch's update; run all backward passes first, or write the "
                "loop with stayline.Manager"
            )
        self._has_gradient = True
        return self.batch is Batch.OWN

    def settle(self, needs_outcome: bool = False) -> None:
        """Goes on to the share's next batch, or else to the vote."""
        step = self._step
        if step is None or self._is_settled or not (self._has_gradient or needs_outcome):
            return
        self._is_settled = True
        if self._fetch() is _END:
            self._vote(None)
        self._set_outcome(self._step is None and step.committed)

    def log(self, writer: int, step: int | None, values: dict[str, Any]) -> None:
        if self.batch is Batch.NONE:
            self._job.log.append(writer, step, values)
        elif self.batch is not Batch.IDLE:
            # An extra batch logs the same again. The code after the last runs once.
            key: object = step, *values
            self._entries.pop(key, None)
            self._entries[key if self.is_open else object()] = writer, step, values

    def end_entries(self, keep: bool) -> None:
        entries, self._entries = self._entries, {}
        for entry in entries.values() if keep else ():
            self._job.log.append(*entry)

    def leave(self) -> None:
        """The pass is over: by its end, by `break`, by an exception, or long after one of those."""
        has_left_cleanly = self._may_have_left or (self.updates and not self.is_open)
        if self.batch in (Batch.OWN, Batch.STAND_IN):
            self.has_cut_off_update = self._has_gradient and not has_left_cleanly
        if self.is_open:
            loop = self._job.loop
            loop.set_among_samples(False)
            if has_left_cleanly and loop.is_open:
                self._job.meet()  # A veto now could keep the others from their own `break`.
            self._vote(AbortedError("the program has left its loop in the middle of a step"))
            loop.prepare_start()  # What the program changes from here on is not to be undone.
        self._share, self._next = iter(()), _END
        self.end_entries(keep=has_left_cleanly)

    @property
    def _may_have_left(self) -> bool:
        """With no update begun, as by a `break` at the top of the loop."""
        is_untouched = self._is_first and not (self._has_gradient or self._is_settled)
        return is_untouched or self.batch is Batch.REPLAY

    def _fetch(self) -> Any:
        try:
            self._next = next(self._share, _END)
        except Exception as error:
            self._next = _END
            if not self._vote(error):
                raise
        return self._next

    def _vote(self, error: Exception | None) -> bool:
        """Says whether the job has taken care of the error."""
        step, self._step = self._step, None
        if step is None:
            return False
        excused = step.__exit__(type(error), error, None)
        if step.committed:
            self.has_committed = True
            if self._loader.ends_epoch and self._loader.rounds_per_epoch is None:
                self.lengths.update([self._place_after])
            self._job.follow_leader()
        return excused

    def _set_outcome(self, updates: bool) -> None:
        self.updates = updates
        self._on_outcome(updates)
