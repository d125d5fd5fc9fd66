"""Has all replicas take part in the same rounds, though only some may be running backward passes.

A step has up to three phases: before a loader's loop, in it, and after it. A step with no loader
has only the first. One round needs no notice: the step's first, and the first of a loader's loop.
An ordinary step has no other, and nothing in here communicates for it.

Before any further round the replicas confer: each says whether it has new gradients, and what its
program has done to the averages. That works only if the others do not go on to the vote meanwhile,
so the first round settles whether all will confer at the end of each phase, until none needs a
round. They do in a process's first step, if some replica was not in a backward pass at that round,
and once the program is known to need it. A need that comes unexpected costs one retry.
"""

import enum
from typing import NamedTuple

from torch import Tensor

from stayline._gradients._edits import Averages, Edits
from stayline._gradients._reducer import Reducer, Round
from stayline._gradients._sums import Sums
from stayline._step._loop import Loop
from stayline.errors import BadArgumentError

_RETRY = "the program makes its gradients in a new way, which the retry will allow for"
_SEVERAL_PASSES = "a member is lost in the middle of a batch's several backward passes"


class LoaderPhase(enum.IntEnum):
    BEFORE_LOADER, IN_LOADER, AFTER_LOADER = range(3)


class _Report(NamedTuple):
    """What a replica says when they confer."""

    has_new: int
    # Its samples are in the averages, and so are those of batches that it has settled.
    has_part: int
    has_settled: int
    # Digests of the positions, or 0 for none.
    cleared: int
    changed: int


def _digest(positions: list[int]) -> int:
    return hash(tuple(sorted(positions))) | 1 if positions else 0


class Rounds:
    def __init__(self, loop: Loop, parameters: list[Tensor], reducer: Reducer, sums: Sums) -> None:
        self._loop = loop
        self._parameters = parameters
        self._reducer = reducer
        self._sums = sums
        self._first_step = True
        # What the program has been seen to do. Both spread to all replicas with each round.
        self._several = False
        self.deferred = False
        """It clears or assigns gradients within a batch, which an average that has other batches in
        it would not allow. So the round waits for the end of the loader's loop."""
        self.reset(committed=False)

    def reset(self, committed: bool) -> None:
        self._first_step &= not committed
        self.phase = LoaderPhase.BEFORE_LOADER
        self.averaged = False
        """The round that needs no notice is over."""
        self.edits = Edits()
        """What was done to the last averages before the Sums collected them."""
        self.read_early = False
        """The program has read what it took for the averages, in a batch whose round was
        incomplete. It needs a further batch, in which it gets the real ones."""
        self.added_late = False
        """That batch went on with another backward pass."""
        self._replays = False
        self._confers = self._thorough = False
        self._counted = self._has_part = self._has_settled = False
        self._trained: list[bool] = []

    def enter_loader(self) -> None:
        self.phase, self.averaged = LoaderPhase.IN_LOADER, False
        self._trained = [parameter.requires_grad for parameter in self._parameters]

    def leave_loader(self) -> None:
        self.phase, self._has_part, self._has_settled = (
            LoaderPhase.AFTER_LOADER,
            self._counted,
            False,
        )

    def average(self, in_backward: bool) -> None:
        """The slots have all of this replica's gradients."""
        if self.averaged and self._replays:
            self._loop.veto(_SEVERAL_PASSES)
        elif self.read_early and not in_backward:
            self._loop.veto("a member is lost, and the program has read incomplete gradients")
        if self.averaged:
            self._confer(self.edits, has_new=True)
        self._reduce(self._sums.weight, in_backward)

    def resume(self, finished: int) -> None:
        """Goes on with an incomplete round. The `finished` buckets hold the first backward pass of
        every batch, and no later one can be added to them."""
        self._replays = finished > 0
        if self._replays and (self._several or self.added_late):
            self._loop.veto(_SEVERAL_PASSES)
        self._reducer.resume(finished)

    def end_phase(self) -> None:
        """Takes part in the rounds that others still need, and leaves all with one `.grad`."""
        sums = self._sums
        while self.averaged:
            edits = Edits() if sums.averages is None else sums.edits(sums.look())
            if sums.averages is None or edits.assigned:
                if sums.averages is not None:
                    self.edits = sums.collect(sums.hide())
                self.average(in_backward=False)
                continue
            # Clearing within a batch is right only if all do it, which they have to find out.
            confers = self._confers or (edits.cleared and self.phase is LoaderPhase.IN_LOADER)
            if confers and self._follow(self._confer(edits, has_new=False), edits):
                continue
            if edits:
                gradients = {i: g for i, g in enumerate(sums.look()) if g is not None}
                sums.averages = Averages(gradients, self._thorough)
            return

    def _follow(self, reports: list[_Report], edits: Edits) -> bool:
        """Has a round if another replica needs one, and says whether it did."""
        parts = [report for report in reports if report.has_part]
        if any(report.has_new for report in reports):
            self._sums.collect(self._sums.hide())
            self._reduce(self._sums.weight, in_backward=False)
        elif parts and len({(report.cleared, report.changed) for report in reports}) > 1:
            # Those that have run the program's code for a batch give the rest their result.
            edited = any(report.cleared or report.changed for report in parts)
            offers = self._has_part and (bool(edits) or not edited)
            self._sums.offer_averages(offers)
            self._reduce(int(offers), in_backward=False)
        else:
            return False
        return True

    def _confer(self, edits: Edits, has_new: bool) -> list[_Report]:
        """Each replica's report, or none if the step has failed."""
        self._several |= has_new or (bool(edits.cleared) and self.phase is LoaderPhase.IN_LOADER)
        alone = len(self._loop.info.members) == 1
        if not (self._confers or alone) and self._loop.core.error() is None:
            self._loop.veto(_RETRY)
        digests = _digest(edits.cleared), _digest(edits.changed + edits.assigned)
        own = _Report(has_new, self._has_part, self._has_settled, *digests)
        rows = self._reducer.gather([*own, *self._freezing()]) or []
        reports = [_Report(*row[: len(own)]) for row in rows]
        if self._conflict(reports):
            if self.phase is not LoaderPhase.IN_LOADER or self.deferred:
                raise BadArgumentError(
                    "only some replicas cleared or changed gradients that had been averaged; do it "
                    "on all, or put the backward passes before it inside no_sync()"
                )
            self.deferred = True
            self._loop.veto(_RETRY)
            return []
        if not any(report.has_new for report in reports):
            self._adopt_freezing([row[len(own) :] for row in rows])
        return reports

    @staticmethod
    def _conflict(reports: list[_Report]) -> bool:
        """An average cannot be taken apart again, to change only some samples' part in it."""
        parts = [report for report in reports if report.has_part]
        cleared = {report.cleared for report in parts}
        return (
            len(cleared) > 1
            or (any(cleared) and any(report.has_settled for report in parts))
            or (
                any(report.has_new for report in parts)
                and len({bool(report.changed) for report in parts}) > 1
            )
        )

    def _freezing(self) -> list[int]:
        """For each parameter, 1 if the loader's loop has unfrozen it and -1 if it has frozen it."""
        if self.phase is not LoaderPhase.IN_LOADER:
            return [0] * len(self._parameters)
        pairs = zip(self._parameters, self._trained, strict=True)
        return [parameter.requires_grad - before for parameter, before in pairs]

    def _adopt_freezing(self, rows: list[list[int]]) -> None:
        """A replica with no batch has not run the code that did it."""
        for row in filter(any, rows):
            for parameter, change in zip(self._parameters, row, strict=True):
                if change:
                    parameter.requires_grad_(change > 0)

    def _reduce(self, weight: int, in_backward: bool) -> None:
        sums = self._sums
        flags = [
            self._first_step,
            self._several,
            self.deferred,
            *(p is self.phase for p in LoaderPhase),
        ]
        result = self._reducer.average(weight, in_backward, bytes(flags), sums.gathered is not None)
        if self._reducer.incomplete:
            if self.phase is LoaderPhase.IN_LOADER:
                return
            self._loop.retry_plainly(
                "a member is lost in a backward pass outside the loader's loop"
            )
            self._reducer.resume(0)
            return self._reduce(weight, in_backward)
        self._has_settled |= sums.settled > 0
        sums.settled, sums.open = 0, sums.weight
        self.averaged, self.edits, self.read_early = True, Edits(), False
        if result is not None:
            self._learn(result)
        sums.averages = Averages(self._reducer.published, self._thorough)

    def _learn(self, result: Round) -> None:
        loop, members = self._loop, len(self._loop.info.members)
        first_step, several, deferred, *phases = map(bool, result.flags)
        if sum(phases) > phases[self.phase]:
            raise BadArgumentError(
                "only some replicas ran a backward pass before the loader's loop; all must"
            )
        self._several |= several
        self.deferred |= deferred
        self._counted = result.counted
        self._has_part = result.counted and (
            self._sums.open > 0 or self.phase is LoaderPhase.AFTER_LOADER
        )
        # One that has run no pass has not run the code that may follow a pass either.
        self._thorough |= result.with_samples < members or 0 < result.in_backward < members
        self._confers |= self._thorough or first_step or several
        if deferred and result.in_backward and self.phase is LoaderPhase.IN_LOADER:
            loop.veto(_RETRY)
        elif not result.with_samples and members < len(loop.assigned.members):
            loop.veto("the replicas that had the step's samples are lost")
