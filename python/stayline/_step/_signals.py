"""Lets a drain run its course when a signal has asked for one.

The library sees SIGTERM, SIGHUP and SIGINT before Python does, and leaves at the next step
boundary. Python's handlers still run. But one that raises, as that for Ctrl-C does, might do so in
the middle of an update, where nothing can be saved. So its exception waits until the replica has
left.
"""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.utils.data._utils import signal_handling

from stayline import _core
from stayline.errors import LeftJob, _Interrupted

_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
# The same as signal.getsignal without its enums, which cost twenty times as much.
_get_handler: Callable[[int], Any] = signal._signal.getsignal  # type: ignore[attr-defined]


class _Deferring:
    """A handler of the program's."""

    raised: BaseException | None = None

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            if not _core.is_draining_for_signal():
                raise
            _Deferring.raised = error


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class StopSignals:
    def __init__(self) -> None:
        self._handlers: list[object] = []

    def follow(self) -> None:
        """For the start of each step, as the program may install a handler at any time."""
        handlers = [_get_handler(number) for number in _SIGNALS]
        if handlers == self._handlers:
            return
        if _on_main_thread() and _core.renew_signal_watch():
            for number, handler in zip(_SIGNALS, handlers, strict=True):
                if callable(handler) and not isinstance(handler, _Deferring):
                    signal.signal(number, _Deferring(handler))
            _core.renew_signal_watch()
        self._handlers = [_get_handler(number) for number in _SIGNALS]

    def release(self) -> None:
        """A signal that has come once may well come again, so after a drain all stays as it is."""
        if self._handlers and _on_main_thread() and not _core.is_draining_for_signal():
            for number in _SIGNALS:
                if isinstance(handler := _get_handler(number), _Deferring):
                    signal.signal(number, handler.handler)
            _core.renew_signal_watch()
        self._handlers = []


def in_place_of(left: LeftJob) -> BaseException:
    """What to raise once the replica has left. A handler's sys.exit gives way, for its status would
    not say that the job is unfinished."""
    raised, _Deferring.raised = _Deferring.raised, None
    if isinstance(raised, KeyboardInterrupt):
        return _Interrupted(str(left))
    return left if raised is None or isinstance(raised, SystemExit) else raised


_replica: int | None = None


def spare_workers() -> None:
    """A scheduler signals all processes of a job, and the last step needs the workers of whatever
    DataLoader the program has. Those that are forked from now on leave the signals to it."""
    global _replica
    _replica = os.getpid()


def _after_fork() -> None:
    if _replica is None or _replica != os.getppid():
        return
    replica, set_handlers = _replica, signal_handling._set_worker_signal_handlers

    def set_ours_too() -> None:
        set_handlers()
        _core.leave_stop_signals_to(replica)

    signal_handling._set_worker_signal_handlers = set_ours_too


os.register_at_fork(after_in_child=_after_fork)
