"""Which samples each backward pass stands for: a loader's batches, and what `step.weigh` says.

It also reads what the program has done to `.grad` between those, and refuses what would make the
result depend on how a share is cut.
"""

from dataclasses import dataclass

from torch import Tensor

from stayline._gradients._reducer import Reducer
from stayline._gradients._rounds import LoaderPhase, Rounds
from stayline._gradients._sums import Sums
from stayline._step._loop import Loop
from stayline.errors import BadArgumentError

AVERAGED_ALREADY = (
    "the gradients of the loader's batches have been averaged already; take them one at a time, "
    "and call backward for each inside `for batch in loader:`"
)
_NOT_AVERAGED_YET = (
    "a gradient was changed, as by clipping, before it had been averaged; do that after the step's "
    "last backward pass, and outside `for batch in loader:`"
)


@dataclass(slots=True)
class Batch:
    last: bool
    held: bool
    passes: int = 0
    # What the program has done to gradients that were not averaged yet.
    changed: bool = False
    replaced: bool = False
    # It was to be the last, but its round has lost a member after that many passes, and its
    # gradients are settled.
    interrupted_at: int | None = None


class SampleWeights:
    def __init__(self, loop: Loop, reducer: Reducer, sums: Sums, rounds: Rounds) -> None:
        self._loop = loop
        self._reducer, self._sums, self._rounds = reducer, sums, rounds
        self.reset()

    def reset(self) -> None:
        self.batch: Batch | None = None
        self.skipped_batch = self._had_batch = False
        # The last pass, of this batch if there is one, did not say that other samples would follow.
        self.pass_was_final = False
        # The gradients from before the loader's loop, with which each of its batches starts.
        self._initial: dict[int, Tensor] = {}

    @property
    def accumulating(self) -> bool:
        """The program is inside a loader's batch, or has gradients that are not averaged yet. With
        an empty share it counts as inside, since that is where the other replicas may be."""
        had_none = self._rounds.phase is LoaderPhase.AFTER_LOADER and not self._had_batch
        return had_none or self.batch is not None or bool(self._sums.placeholders)

    def check_can_weigh(self) -> None:
        if self._rounds.phase is LoaderPhase.AFTER_LOADER:
            raise BadArgumentError(AVERAGED_ALREADY)
        if self._sums.open and (self._initial or not self._sums.weighted):
            raise BadArgumentError("weigh must come before the step's first backward pass")

    def weigh(self, count: int, own: int) -> None:
        sums = self._sums
        # It may be meant for further samples, or for another loss on the same ones.
        if sums.open and self.pass_was_final:
            raise BadArgumentError(
                "weigh came after a backward pass that was not inside no_sync(); weigh once for "
                "all the losses on the same samples, and if other samples follow, use no_sync()"
            )
        sums.weigh(count, own)

    def enter_loader(self) -> None:
        sums = self._sums
        found = sums.hide()
        if sums.weighted:
            self.collect(found)
            sums.settle()
        else:
            if sums.placeholders:
                self.collect(found)
                slots = self._reducer.slots
                found = [
                    sums.read(i) if i in slots and slots[i].is_open else None
                    for i in range(len(found))
                ]
            self._initial = {i: g.detach().clone() for i, g in enumerate(found) if g is not None}
            if sums.open or sums.shown:
                sums.reset()
        self._rounds.enter_loader()

    def leave_loader(self) -> None:
        self._rounds.leave_loader()
        self._initial = {}
        self._sums.open = 0
        self._sums.weigh_equally()

    def begin_batch(self, count: int, own: int, last: bool) -> Batch:
        self._sums.weigh(count, own)
        self._had_batch, self.pass_was_final = True, False
        if self._initial:
            self._sums.show_copies(self._initial)
        self.batch = Batch(last, held=not last or self._rounds.deferred)
        return self.batch

    def interrupt_batch(self) -> None:
        if (batch := self.batch) is not None:
            batch.last, batch.held, batch.interrupted_at = False, True, batch.passes

    def starts_batch(self) -> bool:
        """`.grad` has the copies of the initial gradients, which no samples have a part in yet."""
        return self._sums.averages is not None and not self._rounds.averaged

    def end_batch(self, batch: Batch, vetoed: bool) -> None:
        self.skipped_batch |= not batch.passes
        if self._rounds.averaged or vetoed:
            return
        if interrupted := batch.interrupted_at is not None:
            shown = self._sums.placeholders.values()
            self._rounds.read_early |= any(gradient.copy is not None for gradient in shown)
            self._rounds.added_late |= batch.passes != batch.interrupted_at
        self.collect(self._sums.hide())
        # With one pass, the last batch makes the same change to the average of all.
        unsound = batch.changed and (batch.passes > 1 or batch.replaced)
        if (unsound or batch.replaced) and interrupted:
            return self._loop.retry_plainly("a member is lost, and a batch edits its gradients")
        if unsound and self._loop.info.balanced:
            return self._loop.retry_plainly("a batch edits its gradients")
        if unsound:
            raise BadArgumentError(_NOT_AVERAGED_YET)
        self._rounds.deferred |= batch.replaced and not batch.last
        self._sums.settle()

    def collect(self, hidden: list[Tensor | None], arrived: int | None = None) -> None:
        sums, batch = self._sums, self.batch
        of_averages, initial = sums.averages is not None, self.starts_batch()
        edits = sums.collect(hidden, arrived)
        if initial:
            return
        if of_averages:
            self._rounds.edits = edits
        elif edits.changed and (batch is None or batch.last):
            raise BadArgumentError(_NOT_AVERAGED_YET)
        elif self._rounds.averaged:
            self._rounds.edits.cleared += edits.cleared
        elif batch is not None:
            batch.changed |= bool(edits.changed)
            batch.replaced |= bool(edits.cleared or edits.assigned)
