"""Tells the launcher and the program's tqdm bars how far the job is.

A bar counts the passes of its loop. That is too many once a step has been retried, and too few on
a replica that has joined late or resumed. So a bar for Manager.steps reads its count from here.
"""

import gc
import sys
import weakref
from collections.abc import Sized
from types import FrameType, GeneratorType
from typing import Any

from stayline._step._loop import Loop


class Progress:
    """Of one loop. `frame` is that of the generator which gives its steps."""

    def __init__(self, loop: Loop, frame: FrameType) -> None:
        self._loop, self._frame = loop, frame
        self._done = 0
        self._total: int | None = None
        # A bar holds the generator, which must be closed as soon as the program leaves the loop.
        self._bars: list[weakref.ref[Any]] | None = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        """A bar that the program moves by hand is its own again. One that iterates is about to
        close, and would first go back to its own count."""
        self._done = self._loop.number
        for bar in self._live_bars():
            if bar.iterable is None:
                bar.__class__, bar.n = type(bar).__base__, self._done

    def show(self, total: int | None) -> None:
        """For the start of each step."""
        done = self._loop.number
        if total != self._total:
            self._loop.core.expect_steps(total or 0)
        # Steps that the job has taken without this replica say nothing of its rate.
        skipped = done - self._done if done not in (self._done, self._done + 1) else 0
        self._done, self._total = done, total
        if self._bars is None:
            self._bars = [self._take_over(bar) for bar in _open_bars() if self._fits(bar)]
            skipped = 0
        for bar in self._live_bars():
            bar.total = total or bar.total
            bar.initial += skipped
            bar.last_print_n += skipped
            bar.refresh() if skipped else bar.update(0)

    def _live_bars(self) -> list[Any]:
        return [bar for reference in self._bars or [] if (bar := reference()) is not None]

    def _fits(self, bar: Any) -> bool:
        """It is moved by hand and is just as long as the loop, or it iterates over the steps: as
        they are, or through `enumerate`, `zip` or a generator."""
        if bar.iterable is None:
            return self._total is not None and bar.total == self._total
        if isinstance(bar.iterable, Sized):
            return False
        frame = getattr(bar.iterable, "gi_frame", None)
        parts = gc.get_referents(bar.iterable) if frame is None else list(frame.f_locals.values())
        inner = [item for part in parts if type(part) is tuple for item in part]
        return any(
            type(source) is GeneratorType and source.gi_frame is self._frame
            for source in (bar.iterable, *parts, *inner)
        )

    def _take_over(self, bar: Any) -> weakref.ref[Any]:
        """tqdm keeps an iteration's count in a local variable, and writes it over `n`."""
        kind = type(bar)
        bar.reset(self._total)
        count = property(lambda _: self._done, lambda *_: None)
        bar.__class__ = type(kind.__name__, (kind,), {"n": count})
        bar.initial = bar.last_print_n = self._done
        bar.refresh()
        return weakref.ref(bar)


def _open_bars() -> list[Any]:
    """tqdm is not imported for this, and need not be installed."""
    module = sys.modules.get("tqdm.std")
    if module is None or not module.tqdm._instances:
        return []
    with module.tqdm.get_lock():
        return [bar for bar in module.tqdm._instances if hasattr(bar, "start_t")]
