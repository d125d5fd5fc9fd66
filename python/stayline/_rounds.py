"""Has all replicas take part in the same rounds, though only some may be running backward passes.

A step has up to three phases: before a loader's loop, in it, and after it. A step with no loader
has only the first. One round needs no notice: the step's first, and the first of a loader's loop.
An ordinary step has no other, and nothing in here communicates for it.

Before any further round the replicas confer: each says whether it has new gradients, and what its
program has done to the averages. If a replica was not in a backward pass at the first round, it
cannot know whether more will come. Then all confer at the end of each phase too, until none needs
a round. So they do once a program is known to have several. Before that, replicas that differ in
their number of passes fail one step, and get it right in the retry.
"""

import enum
from typing import NamedTuple

from torch import Tensor

from stayline._edits import Averages, Edits
from stayline._loop import Loop
from stayline._reducer import Reducer
from stayline._sums import Sums
from stayline.errors import BadArgumentError


class Phase(enum.IntEnum):
    BEFORE_LOADER = enum.auto()
    IN_LOADER = enum.auto()
    AFTER_LOADER = enum.auto()


class _Report(NamedTuple):
    """What a replica says when they confer."""

    phase: int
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
        # What the program has been seen to do. Both spread to all replicas with each round.
        self._several = False
        self.deferred = False
        """It clears or assigns gradients within a batch, which an average that has other batches in
        it would not allow. So the round waits for the end of the loader's loop."""
        self.reset()

    def reset(self) -> None:
        self.phase = Phase.BEFORE_LOADER
        self.averaged = False
        """The round that needs no notice is over."""
        self.edits = Edits()
        """What was done to the last averages before the Sums collected them."""
        self._confers = self._thorough = False
        self._counted = self._has_part = self._has_settled = False
        self._trained: list[bool] = []

    def enter_loader(self) -> None:
        self.phase, self.averaged = Phase.IN_LOADER, False
        self._trained = [parameter.requires_grad for parameter in self._parameters]

    def leave_loader(self) -> None:
        self.phase, self._has_part, self._has_settled = Phase.AFTER_LOADER, self._counted, False

    def average(self, in_backward: bool) -> None:
        """The slots have all of this replica's gradients."""
        if self.averaged:
            self._confer(self.edits, has_new=True)
        self._reduce(self._sums.weight, in_backward)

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
            confers = self._confers or (edits.cleared and self.phase is Phase.IN_LOADER)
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
        expected, self._confers = self._confers, True
        self._several |= not expected
        digests = _digest(edits.cleared), _digest(edits.changed + edits.assigned)
        own = _Report(self.phase, has_new, self._has_part, self._has_settled, *digests)
        rows = self._reducer.gather([*own, *self._freezing()]) or []
        reports = [_Report(*row[: len(own)]) for row in rows]
        if any(report.phase != self.phase for report in reports):
            self._retry_or_raise(
                not expected,
                "only some replicas ran a backward pass outside the loader's loop; all must",
            )
        elif self._conflict(reports):
            deferrable = self.phase is Phase.IN_LOADER and not self.deferred
            self.deferred |= deferrable
            self._retry_or_raise(
                deferrable,
                "only some replicas cleared or changed gradients that had been averaged; do it on "
                "all, or put the backward passes before it inside no_sync()",
            )
        elif not any(report.has_new for report in reports):
            self._adopt_freezing([row[len(own) :] for row in rows])
        return reports if self._loop.core.error() is None else []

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

    def _retry_or_raise(self, retry: bool, problem: str) -> None:
        if not retry:
            raise BadArgumentError(problem)
        self._loop.veto("the step's gradients have to be averaged in another way")

    def _freezing(self) -> list[int]:
        """For each parameter, 1 if the loader's loop has unfrozen it and -1 if it has frozen it."""
        if self.phase is not Phase.IN_LOADER:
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
        loop, sums = self._loop, self._sums
        flags = bytes((self._several, self.deferred))
        result = self._reducer.average(weight, in_backward, flags, sums.gathered is not None)
        self._has_settled |= sums.settled > 0
        sums.settled, sums.open = 0, sums.weight
        self.averaged, self.edits = True, Edits()
        if result is not None:
            members = len(loop.info.members)
            self._several |= bool(result.flags[0])
            self.deferred |= bool(result.flags[1])
            self._counted = result.counted
            self._has_part = result.counted and (sums.open > 0 or self.phase is Phase.AFTER_LOADER)
            self._thorough |= result.with_samples < members or 0 < result.in_backward < members
            self._confers |= self._thorough or bool(result.flags[0])
            if result.flags[1] and result.in_backward and self.phase is Phase.IN_LOADER:
                loop.veto("the step's gradients have to be averaged in another way")
            elif not result.with_samples and members < len(loop.dealt.members):
                loop.veto("the replicas that had the step's samples are lost")
        sums.averages = Averages(self._reducer.published, self._thorough)
