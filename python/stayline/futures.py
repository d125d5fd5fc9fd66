"""Time limits for futures and streams, under torchft's names. Stayline's operations need none."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TypeVar

import torch
from torch.futures import Future

from stayline.errors import DeadlineError

__all__ = ["context_timeout", "future_timeout", "future_wait", "stream_timeout"]

_T = TypeVar("_T")


def future_timeout(fut: "Future[_T]", timeout: timedelta) -> "Future[_T]":
    """A future with the outcome of `fut`, or with a TimeoutError if that takes too long."""
    limited: Future[_T] = Future()
    first = threading.Lock()

    def expire() -> None:
        if first.acquire(blocking=False):
            limited.set_exception(DeadlineError(f"the future did not complete within {timeout}"))  # type: ignore[arg-type]

    def pass_on(done: "Future[_T]") -> None:
        timer.cancel()
        if first.acquire(blocking=False):
            try:
                limited.set_result(done.wait())
            except Exception as error:
                limited.set_exception(error)  # type: ignore[arg-type]

    timer = _after(timeout, expire)
    fut.add_done_callback(pass_on)
    return limited


def future_wait(fut: "Future[_T]", timeout: timedelta) -> _T:
    return future_timeout(fut, timeout).wait()


def stream_timeout(callback: Callable[[], object], timeout: timedelta) -> None:
    """Calls back on another thread if the current stream has not got this far by then."""
    event = torch.Event()
    event.record()
    _after(timeout, lambda: event.query() or callback())


@contextlib.contextmanager
def context_timeout(callback: Callable[[], object], timeout: timedelta) -> Iterator[None]:
    """Calls back on another thread if the block has not ended by then."""
    timer = _after(timeout, callback)
    try:
        yield
    finally:
        timer.cancel()


def _after(timeout: timedelta, callback: Callable[[], object]) -> threading.Timer:
    timer = threading.Timer(timeout.total_seconds(), callback)
    timer.daemon = True
    timer.start()
    return timer
