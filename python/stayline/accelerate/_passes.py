"""The job's steps, as passes of the program's own `for batch in loader` loop.

A step is voted on when the program first needs its outcome, after the backward pass of its last
batch. If it has not committed, the batch looks like one of an accumulation, and more follow.

The program's nth pass is the job's nth epoch. A replica that has healed into a later one has to get
through the passes before it. Each of those has one *idle* batch, so that the code after it finds
its variables, and all that they change is undone.
"""

import enum
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from stayline._state._rollback import Memento
from stayline._trainers._job import Job, StateReplaced
from stayline.accelerate import _counting, _variables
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


class _Counters:
    """What the program advances with each batch, as it is now."""

    def __init__(self, schedulers: list[LRScheduler]) -> None:
        self.variables, self._schedules = _variables.read(), Schedules(schedulers)

    def restore(self) -> None:
        _variables.write(self.variables)
        self._schedules.restore()


class Passes:
    """`on_outcome` is told whether the present batch ends with an update, as far as is known.
    `schedulers` are those that have not been prepared."""

    def __init__(
        self,
        job: Job,
        loader: TorchLoader,
        schedulers: list[LRScheduler],
        on_outcome: Callable[[bool], None],
    ) -> None:
        self._job, self.loader, self._on_outcome = job, loader, on_outcome
        self._schedulers = schedulers
        self.done = 0
        """The passes that the program has been through."""
        self.batch = Batch.NONE
        self.updates = False
        # What the program has logged in the open step. An extra batch may log the same again.
        self._entries: dict[object, tuple[int, int | None, dict[str, Any]]] = {}
        self.has_updated = False
        self._left_open_step = False
        # The program has ended with this state.
        self.ended = False
        self.has_committed = False
        # The program has called `backward`, and not just looked at a batch.
        self.has_begun = False
        self._first: _variables.Values | None = None
        self._variables: _variables.Values = {}
        # The state as it was healed, while the program catches up with it.
        self._healed: list[Memento] | None = None
        self._step: Step | None = None
        self._share: Iterator[Any] = iter(())
        self._next: Any = _END
        self._has_gradient = self._is_settled = self._has_trained = False
        self._has_checked_count = False
        # Where the program's own checkpoint has it begin.
        self._origin = loader.epoch, loader.rounds_done
        self._counts = _counting.Counts()
        # The rounds in each finished epoch of a stream that has no length.
        self._lengths: dict[int, int] = {}
        self._rounds_after_step = 0
        self._pass: Callable[[], Generator[Any, None, None] | None] = lambda: None
        # The program has its step's first batch, and has done nothing with it. It may have left.
        self._is_untouched = False

    @property
    def is_behind(self) -> bool:
        return self._healed is not None

    @property
    def is_open(self) -> bool:
        return self._step is not None

    @property
    def may_save(self) -> bool:
        """No part of an update is under way."""
        self.settle()
        return self.batch is Batch.NONE or self.updates or self._is_untouched

    def state_dict(self) -> dict[str, Any]:
        return {"variables": self._variables, "ended": self.ended, "lengths": self._lengths}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._variables, self.ended = state["variables"], state["ended"]
        self._lengths = dict(state["lengths"])

    def begin(self) -> Generator[Any, None, None]:
        self.close()
        self._pass = weakref.ref(batches := self._go_through())
        return batches

    def close(self) -> None:
        """A program that has left its loop may still hold the iterator, as in a progress bar."""
        if (batches := self._pass()) is not None:
            batches.close()
        if self._left_open_step:
            self._left_open_step = False
            raise BadArgumentError(
                "the loop was left in the middle of a step, whose update is missing; `break` at "
                "the top of the loop, or `if accelerator.sync_gradients`"
            )

    def _go_through(self) -> Generator[Any, None, None]:
        if not self.has_begun:
            self._first = _variables.read()
        self._has_trained = False
        epoch, rounds = self._origin
        self._counts.begin_pass(rounds if self.done == epoch else 0)
        try:
            yield from self._run()
            self._has_trained = True
        finally:
            self._leave_step()
            # A program may only look at the first batch.
            self.done += self._has_trained
            if not self.has_begun and self._job.loop.number and not self.is_behind:
                self.fall_behind()  # It has yet to set up the variables that have healed.
            if not self.is_behind:
                self._note_variables()
            self.batch = Batch.NONE
            self._set_outcome(False)

    def fall_behind(self) -> None:
        """The state has just been replaced."""
        self._healed = [Memento(piece, True) for piece in self._job.replica.undoable_pieces()]
        self._job.stand_back()

    def catch_up(self) -> None:
        if (mementos := self._healed) is not None:
            self._healed = None
            with self._job.loop.loading():
                for memento in mementos:
                    memento.undo()
            self._job.follow_leader()

    def between_steps(self, action: Callable[[], Any], otherwise: Any) -> Any:
        """The program's code cannot be unwound, so after a heal it runs on with no effect."""
        if self.is_behind:
            return otherwise
        try:
            return action()
        except StateReplaced:
            self.fall_behind()
            return otherwise

    def log(self, writer: int, step: int | None, values: dict[str, Any]) -> None:
        if self.batch in (Batch.OWN, Batch.STAND_IN):
            self._entries[(step, *values)] = writer, step, values
        elif self.batch is Batch.NONE and not self.is_behind:
            self._job.log.append(writer, step, values)

    def note_backward(self) -> bool:
        """Says whether the backward pass is wanted."""
        if self.batch is Batch.NONE:
            raise BadArgumentError(
                "backward was called outside the loop over the training loader, which is the first "
                "one that was prepared, or the first that shuffles"
            )
        if self._is_settled and self.batch is not Batch.IDLE:
            raise UnsupportedError(
                "backward follows the batch's update; run all backward passes first, or write the "
                "loop with stayline.Manager"
            )
        if not self._has_trained:
            self._counts.note_loop_body()
        self._has_gradient = self._has_trained = self.has_begun = True
        self._is_untouched = False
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

    def _run(self) -> Iterator[Any]:
        loader, steps = self.loader, 0
        while True:
            if self.is_behind and loader.epoch > self.done + self._ended_with_an_epoch:
                _variables.write(self._first or {})
                yield from self._idle()
                self._counts.number_next(self._rounds_in_pass)  # For one loop over all epochs.
                return
            if self.is_behind and not self.has_begun and _variables.generators():
                yield from self._idle()  # It shows which of those have the loop in them.
            if self.is_behind:
                self.catch_up()
                _variables.write(self._variables)
            if self.ended:
                # The program gets to the `break`, or to the epoch's end, at which it ended before.
                is_over = loader.epoch > self.done
                rounds = self._rounds_in_pass if is_over else loader.rounds_done
                yield from self._idle(max(rounds - 1, 0))
                self.ended = False
                if is_over:
                    return
            loader.seek(self.done)
            self._check_count(steps)
            self._note_variables()
            try:
                step = self._job.next_step()
            except StateReplaced:
                self.fall_behind()
                continue
            yield from self._take(step)
            steps += step.committed
            if step.committed and loader.ends_epoch and not self.is_behind:
                return

    @property
    def _ended_with_an_epoch(self) -> bool:
        return self.ended and not self.loader.rounds_done

    @property
    def _rounds_in_pass(self) -> int:
        return self.loader.rounds_per_epoch or self._lengths.get(self.done, 1)

    def _idle(self, number: int | None = None) -> Iterator[Any]:
        mementos = [] if self.is_behind else self._job.replica.undoable_pieces()
        before = [Memento(piece, True) for piece in mementos]
        self.batch = Batch.IDLE
        self._set_outcome(False)
        self._counts.number_next(number)
        try:
            yield self.loader.any_batch()
        finally:
            for memento in before:
                memento.undo()
            if not self.is_behind:
                _variables.write(self._variables)

    def _take(self, step: Step) -> Iterator[Any]:
        self._step, count = step.__enter__(), 0
        self._share = iter(self.loader)
        may_commit = self._job.loop.info.trial is None
        if self._fetch() is _END and self._step is not None and may_commit and not step.failed:
            self._next = self.loader.any_batch()
        is_stand_in = not self._job.loop.activity.among_samples
        before_last = self._at_start
        done, rounds = self.loader.rounds_done, self.loader.rounds_in_step
        self._rounds_after_step = done + rounds
        while self._next is not _END:
            batch, self._next = self._next, _END
            count += 1
            # A counter of the program's is to count what one process would go through.
            if count > rounds:
                before_last.restore()
            elif count == rounds > 1:
                before_last = _Counters(self._schedulers)
            self.batch = Batch.STAND_IN if is_stand_in else Batch.OWN
            self._has_gradient = self._is_settled = self.has_updated = False
            self._is_untouched = count == 1
            is_last = is_stand_in or self.loader._current.last
            self._set_outcome(is_last)
            self._counts.number_next(done + (rounds if is_last else min(count, rounds)) - 1)
            yield batch
            self._is_untouched = False
            self.settle(needs_outcome=True)
        if self._step is not None:
            self._vote(None)
        self._release_entries()
        if not step.committed:
            self._at_start.restore()
        elif not self.has_updated:
            raise BadArgumentError(
                "a step's batches are through, and no prepared optimizer has stepped. Call "
                "optimizer.step() for each batch, and to accumulate, give the Accelerator "
                "gradient_accumulation_steps. Use the training loader for nothing else"
            )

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
            if self.loader.ends_epoch and self.loader.rounds_per_epoch is None:
                self._lengths[self.done] = self._rounds_after_step
            self._job.follow_leader()
        return excused

    def _leave_step(self) -> None:
        """The program has left its loop, by `break` or by an exception."""
        if self.batch in (Batch.OWN, Batch.STAND_IN):
            self._left_open_step = self._has_gradient and (self.is_open or not self.updates)
        if self._step is not None:
            loop = self._job.loop
            loop.set_among_samples(False)
            if self._is_untouched and loop.is_open:
                self._job.meet()  # A veto now could keep the others from their own `break`.
            self._vote(AbortedError("the program has left its loop in the middle of a step"))
            loop.prepare_start()  # What the program changes from here on is not to be undone.
        self._share, self._next = iter(()), _END
        self._release_entries()
        self._is_untouched = False

    def _release_entries(self) -> None:
        entries, self._entries = self._entries, {}
        if (self.updates or self._is_untouched) and not self.is_behind:
            for entry in entries.values():
                self._job.log.append(*entry)

    def _check_count(self, steps_in_pass: int) -> None:
        """Once, between two steps of a pass, so that the loop over epochs stands still."""
        if self._has_checked_count or not steps_in_pass:
            return
        self._has_checked_count = True
        self._counts.refuse_others(self._at_start.variables)

    def _note_variables(self) -> None:
        self._at_start = _Counters(self._schedulers)
        # The loop's function may have returned by now, and its last values stand.
        changed = _variables.changed(self._at_start.variables, self._first or {})
        self._variables = self._variables | changed

    def _set_outcome(self, updates: bool) -> None:
        self.updates = updates
        self._on_outcome(updates)
