"""Iterators of the program's that count the training loader's batches.

After a fault a replica gets more or fewer batches than one process would, so such a count is off.
That of `enumerate` is set right. Any other decides when its loop ends, and cannot be reached.
"""

import ctypes
import gc
import itertools
import weakref
from collections.abc import Iterator
from sys import getrefcount
from types import GeneratorType
from typing import Any

from stayline._tensors import _heap
from stayline.accelerate import _variables
from stayline.errors import UnsupportedError

_COUNTERS = (itertools.count, type(iter(range(0))))
_MOST_NESTED = 6


class _Count:
    """That of an `enumerate`, which Python has no call to set. CPython has it right after the
    object's header, and reads it only once the next item has come.

    A reference to the object would keep the pass open after a `break`, and it takes no weak one.
    But it lives as long as a generator that it alone holds.
    """

    def __init__(self, counter: "enumerate[Any]") -> None:
        self.field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
        source, count = counter.__reduce__()[1]
        if self.field.value != count:
            raise UnsupportedError("this Python's `enumerate` cannot count a job's batches")
        model = (_ for _ in ())
        _only_holder = enumerate(model)
        is_own = type(source) is GeneratorType and getrefcount(source) == getrefcount(model)
        self._source = weakref.ref(source) if is_own else None

    @property
    def is_alive(self) -> bool:
        return self._source is not None and self._source() is not None


class Enumeration:
    """For one pass, which the program takes to begin at the epoch's batch `first`."""

    def __init__(self, first: int) -> None:
        self._next = first
        self._counts: list[_Count] | None = None

    def number_next(self, number: int) -> None:
        """The batch that is about to be yielded stands for that one of the epoch."""
        if number != self._next:
            # A search takes tens of milliseconds.
            if self._counts is None or not all(count.is_alive for count in self._counts):
                self._counts = [_Count(each) for each in _reading_loader(enumerate)]
            for count in self._counts:
                count.field.value += number - self._next
        self._next = number + 1


def refuse_other_counts(before: _variables.Values) -> None:
    """For between two steps of a pass. `before` are the variables as they were a step ago."""
    name = _variables.counted_by_a_loop(before)
    counts = [f"`for {name} in ...`"] if name else []
    for each in _reading_loader(itertools.islice, zip):
        if type(each) is itertools.islice or any(type(p) in _COUNTERS for p in _sources(each)):
            counts.append(f"`{type(each).__name__}`")
    if counts:
        raise UnsupportedError(
            f"{counts[0]} counts this replica's batches, so after a fault the loop would end at "
            "another step; write `while accelerator.completed_steps < total:`, or `break` by that"
        )


def _reading_loader(*kinds: type) -> list[Any]:
    """The iterators of those kinds that are waiting for a batch now."""
    return [each for each in _heap.instances_of(*kinds) if _is_waiting(each, _MOST_NESTED)]


def _is_waiting(iterator: object, depth: int) -> bool:
    if isinstance(iterator, GeneratorType):
        return iterator.gi_running and iterator.gi_frame in _variables.stack()
    return depth > 0 and any(_is_waiting(source, depth - 1) for source in _sources(iterator))


def _sources(iterator: object) -> Iterator[object]:
    """What it draws from. `zip` has those in a tuple."""
    for part in gc.get_referents(iterator):
        yield from (p for p in (part if type(part) is tuple else [part]) if isinstance(p, Iterator))
