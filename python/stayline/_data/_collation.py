"""Collates a batch, and finds out how many of its samples the `collate_fn` has kept.

One that drops samples, such as those that a data set gives as None, says so nowhere. It shows in
the batch: some length that has always been the number of samples is no longer. A sample has then
been dropped if collating it alone gives nothing.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils import data

from stayline._data._randomness import collate

_MOST_FIELDS = 16
# A length in a batch is known by the way to it: keys, and last an axis.
_Place = tuple[object, ...]


class Collated(NamedTuple):
    batch: Any
    dropped: int = 0
    # All were None, and the `collate_fn` could make nothing of that.
    absent: bool = False


def _lengths(batch: Any, place: _Place = ()) -> Iterator[tuple[_Place, int]]:
    if isinstance(shape := getattr(batch, "shape", None), tuple):
        yield from (((*place, axis), length) for axis, length in enumerate(shape[:2]))
    elif isinstance(batch, Mapping):
        for key, value in batch.items():
            yield from _lengths(value, (*place, key))
    elif isinstance(batch, list | tuple):
        yield (*place, "items", 0), len(batch)
        for i, value in enumerate(batch[:_MOST_FIELDS]):
            yield from _lengths(value, (*place, i))


def rows_of(batch: Any) -> int:
    """A guess at the samples of a batch that the data set has made itself."""
    arrays = (length for place, length in _lengths(batch) if place[-2:] != ("items", 0))
    return next(arrays, 1)


class Collator:
    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self._collate = collate_fn
        self.may_drop = collate_fn is not data.default_collate
        # The places whose length is the number of samples, once a batch has shown them.
        self._counts: set[_Place] | None = None

    def __call__(self, samples: Any, stream: int) -> Collated:
        if not self.may_drop or not isinstance(samples, list):
            return Collated(collate(self._collate, samples, stream))
        given = list(samples)  # It may take them out of the list.
        try:
            batch = collate(self._collate, samples, stream)
        except Exception:
            if any(sample is not None for sample in given):
                raise
            return Collated(None, len(given), absent=True)
        return Collated(batch, len(given) - self._kept(given, batch, stream))

    def _kept(self, samples: list[Any], batch: Any, stream: int) -> int:
        count, lengths = len(samples), dict(_lengths(batch))
        present = sum(sample is not None for sample in samples)
        matching = {place for place, length in lengths.items() if length == count}
        if self._counts is None:
            as_ever = any(place[-1] == 0 for place in matching)
        else:
            as_ever = self._counts <= matching
        if self._is_empty(batch):
            return 0
        if not (as_ever and present == count):
            kept = sum(self._survives(sample, stream) for sample in samples)
            if 0 < kept < count and (kept == present or kept in lengths.values()):
                return kept
            if kept == 0 and present < count and not matching:
                return present
        self._counts = matching if self._counts is None or not as_ever else self._counts
        return count

    def _survives(self, sample: Any, stream: int) -> bool:
        try:
            return not self._is_empty(collate(self._collate, [sample], stream))
        except Exception:
            return False

    def _is_empty(self, batch: Any) -> bool:
        if isinstance(batch, Mapping):
            return all(map(self._is_empty, batch.values()))
        if isinstance(batch, list | tuple):
            return all(map(self._is_empty, batch))
        shape = getattr(batch, "shape", None)
        return batch is None or (isinstance(shape, tuple) and shape[:1] == (0,))
