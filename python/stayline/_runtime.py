"""The thread that runs callbacks and logs for the library, and the order of things at exit."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Protocol, TypeVar

from stayline import _core
from stayline.errors import BadArgumentError

Duration = timedelta | float


class _Closable(Protocol):
    def close(self) -> None: ...


_T = TypeVar("_T", bound=_Closable)
_thread: threading.Thread | None = None
_open: weakref.WeakKeyDictionary[object, _Closable] = weakref.WeakKeyDictionary()
_calls: list[Callable[[], None]] = []


def start() -> None:
    """Call this before the library has anything to say."""
    global _thread
    if _thread is None:
        _thread = threading.Thread(target=_core.serve_inbox, name="stayline", daemon=True)
        _thread.start()


def close_at_exit(owner: object, core: _T) -> _T:
    _open[owner] = core
    return core


def call_at_exit(call: Callable[[], None]) -> None:
    """It comes before anything is closed."""
    _calls.append(call)


def forget_at_exit(call: Callable[[], None]) -> None:
    _calls[:] = [other for other in _calls if other != call]


def in_callback() -> bool:
    return threading.current_thread() is _thread


def setting(name: str) -> str:
    """An environment variable, or "" if it is unset or blank."""
    return os.environ.get(name, "").strip()


def seconds(duration: Duration) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if not isinstance(duration, int | float):
        raise BadArgumentError(f"{duration!r} is neither a timedelta nor a number of seconds")
    return float(duration)


@atexit.register
def _stop() -> None:
    try:
        while _calls:
            _calls.pop()()
    finally:
        for core in reversed(list(_open.values())):
            core.close()
        if _thread is not None:
            _core.close_inbox()
            _thread.join()


def _forget_the_parent() -> None:
    global _thread
    _thread = None
    _open.clear()
    _calls.clear()


os.register_at_fork(after_in_child=_forget_the_parent)
