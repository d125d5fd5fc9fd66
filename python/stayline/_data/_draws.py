"""One replica's draws from a SamplePool, and what it has to report of them."""

import itertools
from collections.abc import Iterator

from stayline._data._iteration import Iteration
from stayline._data._sample_pool import Place, Report, SamplePool


class Draws:
    """The pool is the job's, or one that only this has, which gives PyTorch's fixed part."""

    def __init__(self, pool: SamplePool, replica: int, iteration: Iteration) -> None:
        self.pool, self._replica, self.iteration = pool, replica, iteration
        self.is_complete = True
        """No report of it has been passed over."""
        self._number, self._left = pool.number, -1
        self._has_healed = bool(pool.epochs)
        # Of committed steps, until they are reported; of the step to come; of one that has failed.
        self._used: list[Place] = []
        self._pending: list[Place] = []
        self._failed: list[Place] = []
        self._share: Iterator[Place] | None = None
        self._find_pass()

    def begin(self, iteration: Iteration) -> None:
        """If the last iteration was not for training, it has not happened."""
        last, self.iteration = self.iteration, iteration
        if last.is_for_training:
            self._pending += last.take_delivered()
            # A program that stops at the loader's length has not meant to leave any out.
            is_cut = last.taken > self.pool.size // self.pool.replicas - last.least
            is_cut = is_cut and self._has_batch(last.least)
            if not is_cut and (last.drawn or not last.is_exhausted):
                self._used += last.drawn
                self._left = self._number
            self._number += not is_cut or self._number <= self.pool.number
        self._find_pass()

    def skip(self, count: int) -> None:
        """A checkpoint of the program's own says that so many have been used."""
        drawn = sum(self.draw() is not None for _ in range(count))
        self._used += self.iteration.skip(drawn)

    def draw(self) -> Place | None:
        self._failed = []
        if self._share is None:
            self._share = self._free()
        if (place := next(self._share, None)) is None:
            self.iteration.is_exhausted = True
        else:
            self.iteration.drawn.append(place)
        return place

    def epoch_of(self, number: int) -> int:
        """The epoch whose order that pass has."""
        pool = self.pool
        if not pool.epochs or not (number in pool.epochs or pool.is_disturbed or self._has_healed):
            return self.iteration.epoch
        last = max(pool.epochs)
        return pool.epochs.get(number, pool.epochs[last] + number - last)

    @property
    def last_ended(self) -> int:
        """The newest pass that training has come to the end of."""
        last = self.iteration
        has_ended = last.is_for_training and last.is_exhausted and not last.drawn
        return self._number if has_ended else self._number - 1

    def report(self, contributes: bool) -> Report:
        """The batch of a joiner or a spare counts for nothing, and so stays free."""
        self._take()
        used = self._used + (self._pending if contributes else [])
        held = list(self.iteration.drawn) if self.iteration.is_for_training else []
        place = self._number, self.epoch_of(self._number)
        return Report(self._replica, contributes, used, held, self._has_healed, self._left, *place)

    def end_step(self, counted: bool, reported: bool) -> None:
        self._take()
        self._used = [] if reported else self._used + (self._pending if counted else [])
        self._failed, self._pending = [] if counted else self._pending, []
        if reported or not counted:
            self._share = None

    def move_to(self, pool: SamplePool) -> None:
        """After a heal."""
        self.pool, self._number, self._left = pool, pool.number, -1
        self._has_healed = True
        self._used, self._pending, self._failed = [], [], []
        self.iteration.mark_stale()
        self._find_pass()

    def _take(self) -> None:
        """With no new batch, the program has tried the failed step's again."""
        if self.iteration.is_for_training:
            self._pending += self.iteration.take_delivered()
        self._pending, self._failed = self._pending or self._failed, []

    def _find_pass(self) -> None:
        """What is too little for a batch comes with the next pass."""
        self._number, self._share = max(self._number, self.pool.number), None
        if self.pool.present and not self._has_batch(self.iteration.least):
            self._number += 1

    def _has_batch(self, least: int) -> bool:
        return len(list(itertools.islice(self._free(), least))) == least

    def _free(self) -> Iterator[Place]:
        own = {*self._used, *self._pending, *self.iteration.drawn}
        share = self.pool.share(self._replica, self._number, self._left)
        return (place for place in share if place not in own)
