"""Iterators of the program's that count the training loader's batches.

After a fault a replica gets more or fewer batches than one process would, so such a count is off.
That of `enumerate` is set right. Any other cannot be reached, and is refused.
"""

import ctypes
import gc
import itertools
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, GeneratorType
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

    def __init__(self, counter: Any) -> None:
        self.field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
        source, count = counter.__reduce__()[1]
        if self.field.value != count:
            raise UnsupportedError("this Python's `enumerate` cannot count a job's batches")
        model = (_ for _ in ())
        _only_holder = enumerate(model)
        is_own = sys.getrefcount(source) == sys.getrefcount(model)
        self._source = weakref.ref(source) if is_own and type(source) is GeneratorType else None

    @property
    def is_alive(self) -> bool:
        return self._source is not None and self._source() is not None


class Counts:
    def __init__(self) -> None:
        self._next = 0
        self._has_checked_within = self._has_checked_between = False
        self._found: list[_Count] | None = None
        # Generators that have the training loop in them, and so do not yield its batches.
        self._around_loop: set[CodeType] = set()

    def begin_pass(self, first: int) -> None:
        """The program takes it to begin at that batch of the epoch."""
        self._next, self._found = first, None

    def note_loop_body(self) -> None:
        self._around_loop |= _variables.generators()

    def number_next(self, number: int | None) -> None:
        """The batch that is about to be yielded stands for that one of the epoch, or for any."""
        number = self._next if number is None else number
        if number != self._next:
            # A search takes tens of milliseconds.
            if self._found is None or not all(count.is_alive for count in self._found):
                self._found = [_Count(each) for each in self._reading_loader(enumerate)]
            for count in self._found:
                count.field.value += number - self._next
        self._next = number + 1

    # Each check is made once. `before` are the variables as they were at the last step's start.

    def check_within_step(self, before: _variables.Values) -> None:
        if not self._has_checked_within:
            self._has_checked_within = True
            _refuse_counting_loop(before)

    def check_between_steps(self, before: _variables.Values) -> None:
        if not self._has_checked_between:
            self._has_checked_between = True
            _refuse_counting_loop(before)
            for reader in filter(_counts, self._reading_loader(itertools.islice, zip)):
                _refuse(type(reader).__name__)

    def _reading_loader(self, *kinds: type) -> list[Any]:
        """The iterators of those kinds that are waiting for a batch now."""
        return [each for each in _heap.instances_of(*kinds) if self._waits(each, _MOST_NESTED)]

    def _waits(self, iterator: object, depth: int) -> bool:
        if isinstance(iterator, GeneratorType):
            may_wait = iterator.gi_running and iterator.gi_code not in self._around_loop
            return may_wait and iterator.gi_frame in _variables.stack()
        return depth > 0 and any(self._waits(source, depth - 1) for source in _sources(iterator))


def _refuse_counting_loop(before: _variables.Values) -> None:
    if name := _variables.counted_by_a_loop(before):
        _refuse(f"for {name} in ...")


def _refuse(count: str) -> None:
    raise UnsupportedError(
        f"`{count}` counts this replica's batches, of which a step may have any number after a "
        "fault; count with `enumerate`, or write `while accelerator.completed_steps < total:`"
    )


def _counts(reader: Any) -> bool:
    if type(reader) is zip:
        return any(type(source) in _COUNTERS for source in _sources(reader))
    # Later versions do not tell whether a slice has an end.
    return sys.version_info >= (3, 14) or reader.__reduce__()[1][2] is not None


def _sources(iterator: object) -> Iterator[object]:
    """What it draws from. `zip` has those in a tuple."""
    for part in gc.get_referents(iterator):
        yield from (p for p in (part if type(part) is tuple else [part]) if isinstance(p, Iterator))
