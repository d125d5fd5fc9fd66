"""The length of a DataLoader that has yet to be prepared, which programs make their schedules from.

It counts the batches of all replicas. Where the loader can be told to be the training one, the
program is given the length that it will have. Otherwise the schedule has to go faster, as it does
under Accelerate's DDP.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

_LENGTHS = ("T_max", "total_iters", "total_steps", "num_training_steps")
_length, _iterate = DataLoader.__len__, DataLoader.__iter__


class LengthWatch:
    def __init__(self) -> None:
        self._told_own: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._in_use: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()

    def start(self, foretell: Callable[[DataLoader[Any]], int | None] = lambda _: None) -> None:
        """`foretell` gives the length after `prepare`, if it is known."""

        @functools.wraps(_length)
        def length(loader: DataLoader[Any]) -> int:
            # A program that goes through the loader as it is may divide by its batches.
            if loader not in self._in_use and (later := foretell(loader)) is not None:
                return later
            self._told_own.add(loader)
            return _length(loader)

        @functools.wraps(_iterate)
        def iterate(loader: DataLoader[Any]) -> Any:
            self._in_use.add(loader)
            return _iterate(loader)

        DataLoader.__len__, DataLoader.__iter__ = length, iterate  # type: ignore[method-assign]

    def stop(self) -> None:
        DataLoader.__len__, DataLoader.__iter__ = _length, _iterate  # type: ignore[method-assign]

    def steps_in_epoch(self, loader: DataLoader[Any], accumulation: int) -> set[int]:
        """What the program may have worked out from that loader's own length, if it has had it."""
        if loader in self._told_own:
            with contextlib.suppress(TypeError):
                batches = _length(loader)
                return {batches, batches // accumulation, -(-batches // accumulation)} - {0}
        return set()


# A program may make its schedule before its Accelerator.
WATCH = LengthWatch()
WATCH.start()


def lengths_of(scheduler: Any) -> Iterator[int]:
    """The numbers in it that may be the length of its schedule."""
    yield from (n for name in _LENGTHS if isinstance(n := getattr(scheduler, name, None), int))
    for function in getattr(scheduler, "lr_lambdas", ()):
        keywords = getattr(function, "keywords", {})
        yield from (n for name in _LENGTHS if isinstance(n := keywords.get(name), int))
        cells = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
        names = getattr(getattr(function, "__code__", None), "co_names", ())
        named = [function.__globals__.get(name) for name in names]
        yield from (n for n in cells + named if type(n) is int)
    if inner := getattr(scheduler, "_schedulers", ()):
        lengths = [max(lengths_of(each), default=0) for each in inner]
        yield from (*lengths, sum(lengths))
