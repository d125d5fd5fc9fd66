"""The job's epochs, as passes of the program's own `for batch in loader` loop.

The program's nth pass is the job's nth epoch. A replica that has healed into a later one has to get
through the passes before it. Each of those has one *idle* batch, so that the code after it finds
its variables, and all that they change is undone.
"""

import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from stayline._state._rollback import Memento
from stayline._trainers._job import Job, StateReplaced
from stayline.accelerate import _variables
from stayline.accelerate._counting import Counts
from stayline.accelerate._steps import Batch, Counters, Steps
from stayline.errors import BadArgumentError
from stayline.torch_loader import TorchLoader


class Passes:
    """`schedulers` are those that have not been prepared. With `skips`, the program has had its
    first pass begin where the loader stands, and counts batches from there."""

    def __init__(
        self,
        job: Job,
        loader: TorchLoader,
        schedulers: list[LRScheduler],
        skips: bool,
        on_outcome: Callable[[bool], None],
    ) -> None:
        self._job, self._loader, self._schedulers = job, loader, schedulers
        self._counts = Counts()
        self.steps = Steps(job, loader, self._counts, on_outcome)
        self.ended = False
        """The program has ended with this state."""
        self.has_begun = False
        """It has called `backward`, and not just looked at a batch."""
        self._has_trained = False  # The same, for this pass.
        # The passes that it has been through. Its own checkpoint may have stood for some.
        self._done = self._first_epoch = loader.epoch
        self._skipped = loader.rounds_done if skips else 0
        self._first: _variables.Values = {}
        self._variables: _variables.Values = {}
        # The state as it was healed, while the program catches up with it.
        self._healed: list[Memento] | None = None
        self._goes_by_steps = False
        # The state before an idle batch, and after a pass that may have been only a look.
        self._before_idle: list[Memento] = []
        self._after_look: list[Memento] | None = None
        self._closes_late = False
        self._pass: Callable[[], Generator[Any, None, None] | None] = lambda: None

    @property
    def is_behind(self) -> bool:
        return self._healed is not None

    def completed_steps(self) -> int:
        """A program that ends by this number must catch up first, or its saves would be lost."""
        self.steps.settle()
        self._goes_by_steps |= self.is_behind or self.steps.batch is Batch.REPLAY
        return max(self._job.loop.number - self.is_behind, 0)

    def state_dict(self) -> dict[str, Any]:
        return {"variables": self._variables, "ended": self.ended, "lengths": self.steps.lengths}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._variables, self.ended = state["variables"], state["ended"]
        self.steps.lengths = dict(state["lengths"])

    def begin(self) -> Generator[Any, None, None]:
        self.close()
        self._pass = weakref.ref(batches := self._go_through())
        return batches

    def close(self) -> None:
        """A program that has left its loop may still hold the iterator, as in a progress bar."""
        if (batches := self._pass()) is not None:
            self._closes_late = True
            batches.close()
            self._closes_late = False
        if self.steps.has_cut_off_update:
            self.steps.has_cut_off_update = False
            raise BadArgumentError(
                "the loop was left in the middle of a step, whose update is missing; `break` at "
                "the top of the loop, or `if accelerator.sync_gradients`"
            )

    def note_backward(self) -> bool:
        """Says whether the backward pass is wanted."""
        is_wanted = self.steps.note_backward()
        if not self._has_trained:
            self._counts.note_loop_body()
        self._has_trained = self.has_begun = True
        self._undo_idle()  # A loop that keeps its iterator may go from here to its last save.
        return is_wanted

    def log(self, writer: int, step: int | None, values: dict[str, Any]) -> None:
        if not self.is_behind:
            self.steps.log(writer, step, values)

    def between_steps(self, action: Callable[[], Any], otherwise: Any) -> Any:
        """The program's code cannot be unwound, so after a heal it runs on with no effect."""
        if self.is_behind:
            return otherwise
        try:
            return action()
        except StateReplaced:
            self._fall_behind()
            return otherwise

    def catch_up(self) -> None:
        if (mementos := self._healed) is not None:
            self._healed = None
            with self._job.loop.loading():
                for memento in mementos:
                    memento.undo()
            self._job.follow_leader()

    def _fall_behind(self) -> None:
        """The state has just been replaced."""
        self._healed, self._before_idle, self._after_look = self._mementos(), [], None
        self.steps.end_entries(keep=False)
        self._job.stand_back()

    def _go_through(self) -> Generator[Any, None, None]:
        if not self.has_begun:
            self._first = _variables.read()
        if self._after_look is not None:
            self._healed, self._after_look = self._after_look, None
            self._job.stand_back()
        self._has_trained = False
        self._counts.begin_pass(self._skipped if self._done == self._first_epoch else 0)
        try:
            yield from self._run()
            self._has_trained = True
        finally:
            self.steps.leave()
            # A program may only look at the first batch.
            self._done += self._has_trained
            if self.has_begun and not self.is_behind:
                self._note_variables()
            elif self.steps.batch is Batch.REPLAY:
                self._after_look = self._mementos()  # Or it has left at the top, for its end.
            elif self._job.loop.number and not self.is_behind:
                self._fall_behind()  # It has yet to set up the variables that have healed.
            self.steps.begin(Batch.NONE)

    def _run(self) -> Iterator[Any]:
        loader, before = self._loader, None
        while True:
            if self.is_behind and (yield from self._get_to_the_job()):
                return
            loader.seek(self._done)
            if before is not None:  # Within a pass, so that the loop over epochs stands still.
                self._counts.check_between_steps(before.variables)
            at_start = self._note_variables()
            try:
                step = self._job.next_step()
            except StateReplaced:
                self._fall_behind()
                continue
            self.ended = False
            yield from self.steps.take(step, at_start)
            before = at_start if step.committed else None
            if step.committed and loader.ends_epoch and not self.is_behind:
                return

    def _get_to_the_job(self) -> Generator[Any, None, bool]:
        """Says whether this pass is over."""
        loader = self._loader
        if loader.epoch < self._first_epoch:
            raise BadArgumentError(
                f"the program has loaded a checkpoint of epoch {self._first_epoch}, but the job's "
                f"own state is in epoch {loader.epoch}; resume from only one of the two"
            )
        rounds = loader.rounds_per_epoch or self.steps.lengths.get(self._done, 1)
        if loader.epoch > self._done + (self.ended and not loader.rounds_done):
            _variables.write(self._first)
            yield from self._idle(Batch.IDLE)
            self._counts.number_next(rounds)  # For one loop over all epochs.
            return True
        self.catch_up()
        _variables.write(self._variables)
        if self.ended:
            # The program gets to the `break`, or to the epoch's end, at which it ended before.
            is_over = loader.epoch > self._done
            yield from self._idle(
                Batch.REPLAY, max((rounds if is_over else loader.rounds_done) - 1, 0)
            )
            self.ended = False
            return is_over
        # The first backward pass shows which generators have the loop in them.
        if self._goes_by_steps or (not self.has_begun and _variables.generators()):
            yield from self._idle(Batch.REPLAY if self._job.loop.info.resumed else Batch.IDLE)
        return False

    def _idle(self, batch: Batch, number: int | None = None) -> Iterator[Any]:
        self._before_idle = [] if self.is_behind else self._mementos()
        self.steps.begin(batch)
        self._counts.number_next(number)
        has_gone_on = False
        try:
            yield self._loader.any_batch()
        except GeneratorExit:
            # Then it may be the code after the loop that has logged, and changed things.
            has_gone_on = batch is Batch.REPLAY and (self._closes_late or self._goes_by_steps)
            raise
        finally:
            if not has_gone_on:
                self.steps.end_entries(keep=False)
                self._undo_idle()
                if not self.is_behind:
                    _variables.write(self._variables)
            self._before_idle = []

    def _undo_idle(self) -> None:
        for memento in self._before_idle:
            memento.undo()

    def _mementos(self) -> list[Memento]:
        return [Memento(piece, True) for piece in self._job.replica.undoable_pieces()]

    def _note_variables(self) -> Counters:
        counters = Counters(self._schedulers)
        # The loop's function may have returned by now, and its last values stand.
        self._variables = self._variables | _variables.changed(counters.variables, self._first)
        return counters
