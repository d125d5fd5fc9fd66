"""The life of a step, which both styles of training loop and all that takes part in one share."""

import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from stayline import _core
from stayline._step import _signals
from stayline._step._failure import Failure, is_lasting, summary_of
from stayline.errors import (
    AbortedError,
    BadArgumentError,
    LeftJob,
    RanksDisagreeError,
    StaylineError,
)

_T = TypeVar("_T")
_MOST_DISAGREEMENTS = 3


class Participant:
    """Is told of each training step. All members have the same ones, in the same order."""

    def before_start(self) -> None:
        """The state may be read or replaced next. Read-only steps and the finish count too."""

    def begin(self) -> None:
        """The step is open, and the state is the job's."""

    def before_vote(self) -> None:
        """The last chance to issue operations, unless the step has failed. Raising vetoes it."""

    def end(self, committed: bool) -> None:
        """Follows every `begin`."""

    def begin_read_only(self) -> None:
        """As `begin`, for a step that is to change no state."""

    def end_read_only(self) -> None:
        """Follows every `begin_read_only`."""


_loops: "weakref.WeakSet[Loop]" = weakref.WeakSet()


def vote_is_coming() -> bool:
    """Some step is open, and will fail if an operation does that a stream now waits for."""
    return any(loop.is_open and not (loop.healing or loop.finished) for loop in _loops)


class Loop:
    def __init__(
        self, core: _core.Manager, max_retries: int | None, before_first_step: Callable[[], None]
    ) -> None:
        self.core = core
        self.participants: list[Participant] = []
        # The step as it is now, and as it began. They differ once it has been kept through a loss.
        self.info = self.assigned = core.step()
        self.number = 0
        self.batches = 0
        # Counts the steps that this process has begun, whatever came of them.
        self.serial = 0
        self.started = False
        self.finished = False
        self.is_open = False
        # Manager.steps opens the steps, so an Optimizer need not.
        self.driven_by_steps = False
        # Replicas train by themselves, also while a step is open, and the steps are their syncs.
        self.local = False
        # A `with` block is going to vote on the open step.
        self.scoped = False
        # A step is to be opened as soon as one is needed.
        self.armed = False
        # The library is in a call that may read or load the state.
        self.healing = False
        # That call opens a training step, and no read-only one or the finish.
        self.starts_training = False
        # The state is as the start of a training step has found it, and so may be saved.
        self.whole = False
        # The program is in a loader's loop, or has left it by an exception.
        self.among_samples = False
        self.failure = Failure()
        self.signals = _signals.StopSignals()
        # The one that drives the steps.
        self.thread = threading.current_thread()
        # Dropping the open step would lose something.
        self.touched = False
        self.vetoed = False
        self.user_communicated = False
        self._user_operations: list[_core.Work] = []
        # The step's number as the program was told it, before any had been opened.
        self.number_told: int | None = None
        # Why the last vote failed.
        self.reason: StaylineError | None = None
        self._max_retries = max_retries
        self._before_first_step: Callable[[], None] | None = before_first_step
        self._failures_in_a_row = 0
        self._disagreements = 0
        _loops.add(self)

    @property
    def training(self) -> bool:
        return self.is_open and not self.info.read_only

    @property
    def may_stop_early(self) -> bool:
        """The open step has failed. Shards learn that at different times, and so have to go on
        with the collectives among themselves."""
        return self.info.shard_count == 1 and self.core.error() is not None

    def start(self, read_only_label: str | None = None) -> _core.StepInfo:
        """Gets a quorum, and heals. Without `begin`, the step is dropped by the next call."""
        if self.finished:
            raise BadArgumentError("there are no more steps: the Manager has finished or shut down")
        if read_only_label is None:
            self.info = self._between_steps(self.core.start_step, training=True)
        else:
            self.info = self._between_steps(lambda: self.core.start_read_only_step(read_only_label))
        self.assigned = self.info
        self.number = self.info.number
        self.whole = read_only_label is None and not self.local
        self.signals.follow()
        return self.info

    def begin(self) -> None:
        self.serial += 1
        self.is_open = True
        self.touched = self.vetoed = self.user_communicated = self.among_samples = False
        self.reason = None
        if not self.info.read_only:
            self.armed = False
            for participant in self.participants:
                participant.begin()
            # Its loop may already be over, or it may have chosen its batch by that number.
            if self.info.resumed and self.number_told not in (None, self.number):
                self.veto("the program had read the step's number before it resumed")
            self.number_told = None
        else:
            for participant in self.participants:
                participant.begin_read_only()

    def open(self) -> None:
        self.start()
        self.begin()

    def open_if_armed(self) -> None:
        if self.armed and not self.is_open and not self.healing:
            self.open()

    def require_open(self, what: str) -> None:
        self.open_if_armed()
        if not self.is_open:
            raise BadArgumentError(
                f"{what} needs an open step: do it inside `with step:`, or between an Optimizer's "
                "zero_grad and step"
            )

    def submit(self, operation: _core.Operation, by_user: bool = False) -> _core.Work:
        if by_user:
            self.require_open("a collective")
            self.user_communicated = True
        self.touched = True
        work = self.core.submit(operation)
        if by_user:
            self._user_operations.append(work)
        return work

    def await_user_operations(self) -> None:
        for work in self._user_operations:
            work.wait()

    def await_contributions(self) -> bool:
        """Returns whether they are in."""
        info = self.core.await_contributions()
        self.info = info or self.info
        return info is not None

    def veto(self, reason: str, lasting: bool = False) -> None:
        self.require_open("a veto")
        self.touched = self.vetoed = True
        self.core.veto(reason.encode(errors="replace").decode(), lasting)

    def vote(self) -> bool:
        self.require_open("a vote")
        try:
            for participant in self.participants if self.training else ():
                if self.core.error() is None:
                    participant.before_vote()
        except Exception as error:
            self.abandon(summary_of(error), is_lasting(error))
            raise
        if self._commit():
            self._disagreements = 0
            return True
        self._disagreements += isinstance(self.reason, RanksDisagreeError)
        if self._disagreements >= _MOST_DISAGREEMENTS:
            raise RanksDisagreeError(
                f"step {self.number} keeps failing: {self.reason}. All replicas must issue the "
                "same collectives, so none belongs inside `for batch in loader:`"
            )
        if self._max_retries is not None and self._failures_in_a_row > self._max_retries:
            raise AbortedError(
                f"{self._failures_in_a_row} steps in a row failed, and max_retries is "
                f"{self._max_retries}"
            ) from self.reason
        return False

    def abandon(self, reason: str, lasting: bool = False) -> None:
        self.veto(reason, lasting)
        self._commit()

    def give_up(self, error: BaseException | None, whole: bool) -> None:
        """Leaves the job at once, having saved a state that is `whole` if nobody else has it."""
        reason = "its program ended" if error is None else summary_of(error)
        lasting = error is not None and is_lasting(error)
        self.healing, restored = True, False
        try:
            if self.is_open:
                self.core.veto(reason, lasting)
                self._end(committed=False)
            for participant in self.participants if whole else ():
                participant.before_start()
            restored = True
        finally:
            self.whole = False
            try:
                self.core.abandon(reason, lasting, whole and restored)
            finally:
                self.healing = False

    def stop_job(self, error: Exception) -> None:
        """The next training step, or the finish, saves the state and raises `error`."""
        self.failure.keep(error)
        self.core.stop_job(f"the job stops at step {self.number}: {summary_of(error)}")

    def finish(self, audit: bool) -> None:
        self._between_steps(lambda: self.core.finish(audit))
        self.armed, self.finished = False, True
        self.signals.release()
        self.info = self.assigned = self.core.step()
        self.number = self.info.number

    def _between_steps(self, call: Callable[[], _T], training: bool = False) -> _T:
        if self.scoped:
            raise BadArgumentError("steps do not nest: leave the `with step:` block first")
        if self.is_open and self.touched:
            self.abandon("the program began another step before it had voted on this one")
        elif self.is_open:
            self._end(committed=False)
        self.healing, self.starts_training, self.whole = True, training, False
        self.thread = threading.current_thread()
        try:
            if self._before_first_step is not None:
                self._before_first_step()
                self._before_first_step = None
            for participant in self.participants:
                participant.before_start()
            self.started = True
            return call()
        except LeftJob as left:
            raise _signals.in_place_of(left) from None
        except StaylineError as error:
            self.failure.explain(error)
            raise
        finally:
            self.healing = self.starts_training = False

    def _commit(self) -> bool:
        committed, self.healing = False, True
        try:
            self.reason, contributors = self.core.commit()
            committed = self.reason is None
            if self.info.trial is None:
                self._failures_in_a_row = 0 if committed else self._failures_in_a_row + 1
            if committed and self.training:
                self.whole = False
                self.failure.end_of_step(self.number)
                self.number += 1
                self.batches += contributors
        finally:
            self.healing = False
            self._end(committed)
        return committed

    def _end(self, committed: bool) -> None:
        was_open, self.is_open, self._user_operations = self.is_open, False, []
        for participant in self.participants if was_open else ():
            if self.info.read_only:
                participant.end_read_only()
            else:
                participant.end(committed)
