"""The life of a step, which both styles of training loop and all that takes part in one share."""

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

from stayline import _core
from stayline._step import _signals
from stayline._step._failure import Failure, is_lasting, summary_of
from stayline._step._phase import Activity, Phase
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

    def has_changed_state(self) -> bool:
        """Whether the open step has changed something that `end` would undo."""
        return False

    def begin_read_only(self) -> None:
        """As `begin`, for a step that is to change no state."""

    def end_read_only(self) -> None:
        """Follows every `begin_read_only`."""


_loops: "weakref.WeakKeyDictionary[Loop, None]" = weakref.WeakKeyDictionary()


def vote_is_coming() -> bool:
    """Some step is open, and will fail if an operation does that a stream now waits for."""
    loops = filter(None, (reference() for reference in _loops.keyrefs()))  # A copy, for threads.
    return any(loop.phase is Phase.OPEN and not loop.healing for loop in loops)


class Loop:
    """Others read its attributes, and change them only through its methods. One thread drives the
    steps; any may submit and veto."""

    def __init__(
        self, core: _core.Manager, max_retries: int | None, before_first_step: Callable[[], None]
    ) -> None:
        self.core = core
        self.participants: list[Participant] = []
        self.failure = Failure()
        self.phase = Phase.BETWEEN_STEPS
        self.activity = Activity()
        # The step as it is now, and as it began. They differ once it has been kept through a loss.
        self.info = self.assigned = core.step()
        self.number = 0
        self.batches = 0
        # Counts the steps that this process has begun, whatever came of them.
        self.serial = 0
        # Why the last vote failed, and whether all who counted it have seen a veto.
        self.reason: StaylineError | None = None
        self.was_vetoed = False
        # What the members have added to the tally of the last step, if that has committed.
        self.tally: list[int] = []
        # The option keep_steps is on. Then `on_loss` has no effect.
        self.keeps_steps = self.info.keepable
        self.on_loss = _core.LossPolicy.RETRY
        # The state is as the start of a training step has found it, and so may be saved.
        self.whole = False
        # A step is to be opened as soon as one is needed.
        self.armed = False
        # The one that drives the steps.
        self.thread = threading.current_thread()

        # Each of these three, once true, stays so.
        self.started = False
        # Manager.steps opens the steps, so an Optimizer need not.
        self.driven_by_steps = False
        # Replicas train by themselves, also while a step is open, and the steps are their syncs.
        self.local = False

        self._signals = _signals.StopSignals()
        self._loading = 0
        # The step's number as the program was told it, before any had been opened.
        self._number_told: int | None = None
        self._max_retries = max_retries
        self._before_first_step: Callable[[], None] | None = before_first_step
        self._failures_in_a_row = 0
        self._disagreements = 0
        # The serial of a step that is retried plainly on suspicion, and the policy that it had.
        self._suspended: tuple[int, _core.LossPolicy] | None = None
        _loops[self] = None

    @property
    def is_open(self) -> bool:
        return self.phase.is_open

    @property
    def training(self) -> bool:
        return self.phase.is_open and not self.info.read_only

    @property
    def healing(self) -> bool:
        """It is Stayline that reads or loads the state now, and not the program."""
        return self.phase.uses_state or self._loading > 0

    @property
    def starts_training(self) -> bool:
        return self.phase is Phase.STARTING_TRAINING

    @property
    def finished(self) -> bool:
        return self.phase is Phase.FINISHED

    @property
    def may_stop_early(self) -> bool:
        """The open step has failed. Shards learn that at different times, and so have to go on
        with the collectives among themselves."""
        return self.info.shard_count == 1 and self.core.error() is not None

    # How the program takes its steps.

    def drive_by_steps(self) -> None:
        self.driven_by_steps = True

    def train_locally(self) -> None:
        self.local = True
        # With any slack, none is left out for being late, and so loses the work since a sync.
        self.core.set_slack(1e-3)

    def set_loss_policy(self, policy: _core.LossPolicy) -> None:
        """For the steps that have yet to start."""
        self.on_loss = policy
        self.core.set_loss_policy(policy)

    def arm(self) -> None:
        self.armed = True

    def tell_number(self) -> int:
        """For a program that asks for the step's number outside `with step:`."""
        self.open_if_armed()
        if not (self.started or self.healing):
            self._number_told = self.number
        return self.number

    def set_counters(self, batches: int, initial_step: int | None = None) -> None:
        if initial_step is not None:
            self.core.set_initial_step(initial_step)
            self.number = initial_step
        self.batches = batches

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """In here the package itself loads state, in whatever phase."""
        self._loading += 1
        try:
            yield
        finally:
            self._loading -= 1

    @contextlib.contextmanager
    def keeping_outcome(self) -> Iterator[None]:
        """For read-only steps that the program does not know of. It and its limits go on by the
        outcome of the step before them."""
        outcome = self.reason, self._failures_in_a_row, self._disagreements
        yield
        self.reason, self._failures_in_a_row, self._disagreements = outcome

    # Opening a step.

    def start(self, read_only_label: str | None = None) -> _core.StepInfo:
        """Gets a quorum, and heals. Without `begin`, the step is dropped by the next call."""
        if self.finished:
            raise BadArgumentError(
                "there are no more steps: the Manager has finished or shut down; call finish after "
                "the last loop, or make a new Manager"
            )
        if read_only_label is None:
            self.info = self._between_steps(Phase.STARTING_TRAINING, self.core.start_step)
        else:
            self.info = self._between_steps(
                Phase.STARTING_OTHER, lambda: self.core.start_read_only_step(read_only_label)
            )
        self.assigned = self.info
        self.number = self.info.number
        self.whole = read_only_label is None and not self.local
        self._signals.follow()
        return self.info

    def prepare_start(self) -> None:
        """Undoes what a failed step has left. `start` does so too."""
        for participant in self.participants:
            participant.before_start()

    def begin(self, scoped: bool = False) -> None:
        self._enter(Phase.OPEN)
        self.serial += 1
        self.activity = activity = Activity()
        self.reason = None
        if not self.info.read_only:
            self.armed = False
            for participant in self.participants:
                participant.begin()
            # Its loop may already be over, or it may have chosen its batch by that number.
            if self.info.resumed and self._number_told not in (None, self.number):
                self.veto("the program had read the step's number before it resumed")
            self._number_told = None
        else:
            for participant in self.participants:
                participant.begin_read_only()
        activity.scoped = scoped

    def open(self) -> None:
        self.start()
        self.begin()

    def open_if_armed(self) -> None:
        if self.armed and self.phase is Phase.BETWEEN_STEPS and not self._loading:
            self.open()

    def require_open(self, what: str) -> None:
        self.open_if_armed()
        if not self.phase.is_open:
            raise BadArgumentError(
                f"{what} needs an open step: do it inside `with step:`, or between an Optimizer's "
                "zero_grad and step"
            )

    # In the open step.

    def touch(self) -> None:
        self.activity.touched = True

    def set_among_samples(self, among: bool) -> None:
        self.activity.among_samples = among

    def leave_scope(self) -> None:
        self.activity.scoped = False

    def submit(self, operation: _core.Operation, by_user: bool = False) -> _core.Work:
        if by_user:
            self.require_open("a collective")
            self.activity.communicated = True
            # Such a program works only while all members have the same number of batches.
            if self.activity.among_samples:
                self.set_loss_policy(_core.LossPolicy.RETRY)
        self.activity.touched = True
        work = self.core.submit(operation)
        if by_user:
            self.activity.operations.append(work)
        return work

    def contribute(self, operation: _core.Operation) -> _core.Work:
        self.activity.touched = True
        return self.core.contribute(operation)

    @contextlib.contextmanager
    def only_numbers(self) -> Iterator[None]:
        """The collectives in here do not pass for gradients that the program averages by itself."""
        communicated = self.activity.communicated
        yield
        self.activity.communicated = communicated

    def await_user_operations(self) -> None:
        for work in self.activity.operations:
            work.wait()

    def await_contributions(self) -> _core.StepInfo | None:
        """The step as it is then, unless it has failed."""
        info = self.core.await_contributions()
        self.info = info or self.info
        return info

    def make_up(self, sampler: _core.Sampler, may_replay: bool) -> _core.SampleShare:
        """For a step that is incomplete. The share is empty if the step has failed."""
        whole = not any(participant.has_changed_state() for participant in self.participants)
        with self.loading():
            share = sampler.make_up(may_replay, whole)
        self.info = self.core.step()
        return share

    def retry_plainly(self, reason: str) -> None:
        """For a program that cannot take the further batches which a share has been cut into."""
        self.set_loss_policy(_core.LossPolicy.RETRY)
        self.veto(f"{reason}; from now on shares are even, and a step that loses one is retried")

    def suspect_further_batches(self) -> None:
        """The program has raised among its batches. If the share was cut up or added to, and the
        plain retry commits, that was the cause, and steps stay plain."""
        if self.info.balanced or len(self.info.members) < len(self.assigned.members):
            self._suspended = self.serial, self.on_loss
            self.set_loss_policy(_core.LossPolicy.RETRY)

    def veto(self, reason: str, lasting: bool = False) -> None:
        self.require_open("a veto")
        self.activity.touched = self.activity.vetoed = True
        self.core.veto(reason.encode(errors="replace").decode(), lasting)

    # Closing it.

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
        disagree = isinstance(self.reason, RanksDisagreeError)
        if disagree and self.info.read_only and not self._disagreements:
            logging.getLogger("stayline").warning(
                "this replica's peers are not in the same step. Call evaluate, once and "
                "read_only_step on all replicas, and not under `if step.is_leader:`"
            )
        self._disagreements += disagree
        if self._disagreements >= _MOST_DISAGREEMENTS:
            raise RanksDisagreeError(
                f"step {self.number} keeps failing: {self.reason}. All replicas must issue the "
                "same collectives, so none belongs inside `for batch in loader:`"
            )
        if self._max_retries is not None and self._failures_in_a_row > self._max_retries:
            raise AbortedError(
                f"{self._failures_in_a_row} steps in a row failed, and max_retries is "
                f"{self._max_retries}; the last failed for this: {self.reason}"
            ) from self.reason
        return False

    def abandon(self, reason: str, lasting: bool = False) -> None:
        self.veto(reason, lasting)
        self._commit()

    # Ending.

    def give_up(self, error: BaseException | None, whole: bool) -> None:
        """Leaves the job at once, having saved a state that is `whole` if nobody else has it."""
        reason = "its program ended" if error is None else summary_of(error)
        lasting = error is not None and is_lasting(error)
        was_open, restored = self.is_open, False
        self._enter(Phase.GIVING_UP)
        try:
            if was_open:
                self.core.veto(reason, lasting)
                self._tell_of_end(committed=False)
            if whole:
                self.prepare_start()
            restored = True
        finally:
            self.whole = False
            try:
                self.core.abandon(reason, lasting, whole and restored)
            finally:
                self._enter(Phase.BETWEEN_STEPS)

    def run_on_leader(self, action: Callable[[], object]) -> None:
        """In a read-only step. If the leader has no peer to hold the state, an exception waits for
        the next training step or the finish, which saves that and then raises it."""
        try:
            if self.info.is_leader:
                action()
        except Exception as error:
            if len(self.info.members) > 1:
                raise
            self.failure.keep(error)
            self.core.stop_job(f"the job stops at step {self.number}: {summary_of(error)}")

    def finish(self, audit: bool) -> None:
        self._between_steps(Phase.STARTING_OTHER, lambda: self.core.finish(audit))
        self._stop()
        self.info = self.assigned = self.core.step()
        self.number = self.info.number

    def close(self) -> None:
        self._stop()
        self.core.close()

    def _stop(self) -> None:
        self._enter(Phase.FINISHED)
        self.armed = False
        self._signals.release()

    def _enter(self, phase: Phase) -> None:
        """Another thread, or a signal's handler, may shut the Manager down in any phase."""
        self.phase.check_next(phase)
        if self.phase is not Phase.FINISHED:
            self.phase = phase

    def _between_steps(self, phase: Phase, call: Callable[[], _T]) -> _T:
        if self.activity.scoped:
            raise BadArgumentError("steps do not nest: leave the `with step:` block first")
        if self.phase is Phase.OPEN and self.activity.touched:
            self.abandon("the program began another step before it had voted on this one")
        elif self.phase is Phase.OPEN:
            self._enter(Phase.BETWEEN_STEPS)
            self._tell_of_end(committed=False)
        self._enter(phase)
        self.whole = False
        self.thread = threading.current_thread()
        try:
            if self._before_first_step is not None:
                self._before_first_step()
                self._before_first_step = None
            self.prepare_start()
            self.started = True
            return call()
        except LeftJob as left:
            raise _signals.in_place_of(left) from None
        except StaylineError as error:
            self.failure.explain(error)
            raise
        finally:
            self._enter(Phase.BETWEEN_STEPS)

    def _commit(self) -> bool:
        self._enter(Phase.VOTING)
        committed = False
        try:
            self.reason, self.was_vetoed, contributors, self.tally = self.core.commit()
            committed = self.reason is None
            if self.info.trial is None:
                self._failures_in_a_row = 0 if committed else self._failures_in_a_row + 1
            if self._suspended is not None and self._suspended[0] < self.serial:
                (_, policy), self._suspended = self._suspended, None
                if not committed:
                    self.set_loss_policy(policy)
            if committed and not self.info.read_only:
                self.whole = False
                self.failure.end_of_step(self.number)
                self.number = self.info.number + 1
                self.batches += contributors
        finally:
            if self.phase is Phase.VOTING:
                self._enter(Phase.BETWEEN_STEPS)
                self._tell_of_end(committed)
        return committed

    def _tell_of_end(self, committed: bool) -> None:
        self.activity.operations.clear()
        for participant in self.participants:
            if self.info.read_only:
                participant.end_read_only()
            else:
                participant.end(committed)
