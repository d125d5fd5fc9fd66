"""Which of a DistributedSampler's samples the job has yet to use. All members keep the same.

A place is a pass over the data and a position in that pass's order. Between two commits each
replica draws from its own stride of the free places. At a vote all say which places they have used
and which they still hold, as a loader's prefetched batches. What is free then, such as all that a
dead replica held, is dealt anew. With no fault the strides are those of PyTorch's sampler.
"""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

Place = tuple[int, int]


class Report(NamedTuple):
    replica: int
    contributes: bool
    used: list[Place]
    held: list[Place]
    has_healed: bool
    left: int
    """The newest pass that the program has broken out of, or -1."""
    number: int
    epoch: int
    """The replica is in pass `number`, and has the order of this epoch for it."""


@dataclass
class SamplePool:
    key: str
    """The sampler's settings."""
    size: int
    replicas: int
    # The epoch whose order a pass has, for the last and any that has gaps.
    epochs: dict[int, int] = field(default_factory=dict)
    # After a fault replicas count epochs differently, so each pass simply has the next.
    is_disturbed: bool = False
    # From this position of this pass on all places are free, and before it those in `gaps`.
    number: int = 0
    cursor: int = 0
    gaps: list[Place] = field(default_factory=list)
    held: list[Place] = field(default_factory=list)
    present: list[int] = field(default_factory=list)
    # The most that a replica may draw between two commits, as far as has been seen.
    window: int = 0

    def share(self, replica: int, number: int, left: int) -> Iterator[Place]:
        """What that replica may draw in its pass `number`.

        An absent replica keeps its stride, for it draws before it votes again. But a pass would
        never end that way, so its end goes to those that are present. They get equally many, and
        so end it at one step; the few that are over come in the next.
        """
        rest = range(self.cursor if left < self.number else self.size, self.size)
        free = len(self.gaps) + len(rest)
        is_ending = self.present and free <= self.window * self.replicas
        takers = self.present if is_ending else list(range(self.replicas))
        if replica in takers:
            step = len(takers)
            end = free - free % step if number == self.number else free
            for at in range(takers.index(replica), end, step):
                is_gap = at < len(self.gaps)
                place = self.gaps[at] if is_gap else (self.number, rest[at - len(self.gaps)])
                if place[0] > number:
                    return
                yield place
        if number > self.number:
            yield from zip(itertools.repeat(number), range(replica, self.size, self.replicas))

    def commit(self, reports: list[Report]) -> None:
        used = {place for report in reports for place in report.used}
        held = {place for report in reports for place in report.held} - used
        left = max(report.left for report in reports)
        gaps = {*self.gaps, *self.held}
        for number, position in sorted(used | held):
            if number > self.number:
                gaps.update(self._advance(self.size if left < self.number else self.cursor))
                self.number, self.cursor = number, 0
            if number == self.number:
                gaps.update(self._advance(position + 1))
        if left >= self.number:
            self.cursor = self.size
        self.held, self.gaps = sorted(gaps & held), sorted(gaps - held - used)
        for report in sorted(reports, key=lambda report: not report.contributes):
            self.epochs.setdefault(report.number, report.epoch)
        oldest = min([self.number, *(number for number, _ in self.gaps + self.held)])
        self.epochs = {n: epoch for n, epoch in self.epochs.items() if oldest <= n <= self.number}
        self.present = sorted({report.replica for report in reports if report.contributes})
        is_whole = len(self.present) == self.replicas and not self.gaps
        self.is_disturbed |= not is_whole or any(report.has_healed for report in reports)
        self.window = max(self.window, *(2 * (len(r.used) + len(r.held)) for r in reports))

    def unused(self, up_to: int) -> int:
        """Of the passes up to and including that one."""
        before = sum(number <= up_to for number, _ in self.gaps + self.held)
        return before + (self.size - self.cursor if self.number <= up_to else 0)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def _advance(self, cursor: int) -> list[Place]:
        """Returns the places that it has passed."""
        passed = [(self.number, position) for position in range(self.cursor, cursor)]
        self.cursor += len(passed)
        return passed
