"""One iteration over a DistributedSampler, and which of its samples the program has been given.

The program does not say. But its DataLoader counts the batches that it has handed over, and those
have the first samples that were drawn.
"""

import sys
import weakref
from collections import deque
from typing import Any

from torch.utils.data import BatchSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from stayline._data._sample_pool import Place

# Stands for a sample that was drawn from a pool which a heal has replaced since.
STALE = (-1, -1)


class Iteration:
    """It is made at the first draw, when the loader's iterator is among the callers."""

    def __init__(self, epoch: int) -> None:
        self.epoch = epoch
        self.drawn: deque[Place] = deque()
        """Those that have not been taken for a step."""
        self.is_exhausted = self.is_closed = self.is_for_training = False
        self.taken = self._delivered = self._noted = 0
        iterator = _iterator_among_callers()
        # Its workers stop when nothing refers to it.
        self._iterator = None if iterator is None else weakref.ref(iterator)
        self._loader = {} if iterator is None else vars(iterator)
        batches = self._loader["_index_sampler"] if self._loader.get("_auto_collation") else None
        self._batch_size: int = getattr(batches, "batch_size", 1)
        self.least: int = self._batch_size if getattr(batches, "drop_last", False) else 1
        """Fewer samples make no batch."""
        # Some other batch sampler may hold samples back, and workers may be allowed to overtake.
        is_plain = isinstance(batches, BatchSampler) and "torch" in type(batches).__module__
        self.is_in_order = (batches is None or is_plain) and self._loader.get("_in_order", True)

    def goes_on_beside(self, newer: "Iteration") -> bool:
        """With persistent workers, one iterator serves all passes."""
        return self._is_alive and not self._is_over and self._loader is not newer._loader

    def note_training(self) -> bool:
        """The program is training. Says whether that is on a new batch of this iteration, which is
        not so if that was over before, as a validation's is, or one that has made a list."""
        delivered = self.taken + self._count()
        new, self._noted = delivered - self._noted, delivered
        was_read_at_once = (
            self._is_over and new >= 2 * self._batch_size and not self.is_for_training
        )
        is_used = new > 0 and self._is_alive and not was_read_at_once
        self.is_for_training |= is_used
        return is_used

    def forget_delivered(self) -> None:
        """What it has given so far was only for a look, if nothing has trained on it."""
        if not self.is_for_training:
            self._noted = self.taken + self._count()

    def take_delivered(self) -> list[Place]:
        count = self._count()
        self.taken += count
        return [self.drawn.popleft() for _ in range(count)]

    def skip(self, count: int) -> list[Place]:
        """They were drawn for nobody."""
        return [self.drawn.pop() for _ in range(count)]

    def mark_stale(self) -> None:
        self.drawn = deque([STALE] * len(self.drawn))

    def drop_stale(self) -> bool:
        """Takes stale batches out of the loader. Says whether the program has one already."""
        has_one = self.drawn[0] is STALE and self._count() > 0 if self.drawn else False
        iterator = None if self._iterator is None else self._iterator()
        while iterator is not None and STALE in list(self.drawn)[self._count() :]:
            if next(iterator, STALE) is STALE:
                break
        return has_one

    @property
    def _is_alive(self) -> bool:
        return not self.is_closed if self._iterator is None else self._iterator() is not None

    @property
    def _is_over(self) -> bool:
        return self.is_exhausted and self._count() == len(self.drawn)

    def _count(self) -> int:
        """Of `drawn`, those that have been delivered, and with the last what `drop_last` drops."""
        if "_rcvd_idx" not in self._loader:
            return len(self.drawn)
        self._delivered = max(self._delivered, self._loader["_rcvd_idx"] * self._batch_size)
        count = max(self._delivered - self.taken, 0)
        return len(self.drawn) if self._is_rest(count) else count

    def _is_rest(self, count: int) -> bool:
        return len(self.drawn) - count < (self.least if self.is_exhausted else 1)


def _iterator_among_callers() -> _BaseDataLoaderIter | None:
    frame: Any = sys._getframe(1)
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(caller := frame.f_locals.get("self"), _BaseDataLoaderIter):
            return caller
        frame = frame.f_back
    return None
