"""Keeps PyTorch's workers busy with the batches that later steps will want if nobody fails."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data

from stayline._data._collation import Collated
from stayline._data._randomness import family
from stayline._data._requests import Request, RequestLoader


class Prefetcher:
    """`forecast` gives the batches of the step with that number, which is after the open one, or
    None if those cannot be known yet."""

    def __init__(
        self,
        dataset: data.Dataset[Any],
        options: dict[str, Any],
        forecast: Callable[[int], list[Request] | None],
    ) -> None:
        self._loader = RequestLoader(dataset, self._orders, options)
        self._forecast = forecast
        self._results: Iterator[Collated] | None = None
        # Batches go from `_planned` to `_ordered` when PyTorch asks. It answers in that order,
        # after the `_stale` ones that a forecast got wrong.
        self._planned: deque[Request] = deque()
        self._ordered: deque[Request] = deque()
        self._stale = 0
        self._unplanned_step = 0
        self._ahead = True
        # PyTorch has been told that no batch follows.
        self._ran_out = False
        self._failed_step = -1

    @property
    def may_drop(self) -> bool:
        return self._loader.may_drop

    def load(self, number: int, batches: list[Request], trial: bool) -> Iterator[Collated]:
        """In a trial, and in a step that has failed here, no other sample gets near the workers."""
        ahead = not trial and number != self._failed_step
        if not (ahead and self._ahead):
            self.close()
        self._ahead = ahead
        coming = list(itertools.islice(itertools.chain(self._ordered, self._planned), len(batches)))
        if coming != batches or self._unplanned_step <= number:
            if self._ran_out:
                self.close()
            self._stale += len(self._ordered)
            self._ordered.clear()
            self._planned = deque(batches)
            self._unplanned_step = number + 1
        for batch in batches:
            try:
                result = self._next(batch)
            except Exception:
                self._failed_step = number
                self.close()
                self._loader.forget_workers()
                raise
            yield result

    def _next(self, batch: Request) -> Collated:
        if self._results is None:
            self._results = self._loader.start(family("workers", batch.collate_stream))
        while self._stale:
            self._stale -= 1
            # It is of no use, whatever was wrong with it. A dead worker shows again.
            with contextlib.suppress(Exception):
                next(self._results)
        result = next(self._results)
        self._ordered.popleft()
        return result

    def close(self) -> None:
        """Ends the workers, and drops what they have loaded. The next `load` starts others."""
        self._results, self._ran_out = None, False
        self._planned.clear()
        self._ordered.clear()
        self._stale = self._unplanned_step = 0

    def _orders(self) -> Iterator[Request]:
        while True:
            while not self._planned:
                if not self._ahead or (later := self._forecast(self._unplanned_step)) is None:
                    self._ran_out = True
                    return
                self._planned.extend(later)
                self._unplanned_step += 1
            self._ordered.append(self._planned.popleft())
            yield self._ordered[-1]
