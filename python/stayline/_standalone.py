"""What Python adds for a program that names no lighthouse, and so runs as one replica by itself.

The library refuses that if the environment speaks of other processes. Those that the program has
started itself leave no sign there.
"""

import multiprocessing
import signal
import sys
import threading

import torch.distributed as dist
from torch.multiprocessing.spawn import _wrap

from stayline.errors import BadArgumentError

# For a group, which then listens on loopback only. Nothing is sent there.
ROUTE = "127.0.0.1:1"


def check() -> None:
    process = vars(multiprocessing.current_process())
    if dist.is_initialized() and (size := dist.get_world_size()) > 1:
        reason = f"torch.distributed has {size} ranks"
    elif process.get("_target") is _wrap and (index := process["_args"][1]) > 0:
        reason = f"it is process {index} of torch.multiprocessing.spawn"
    else:
        return
    raise BadArgumentError(
        f"no lighthouse is named, and this program cannot run by itself, as {reason}. Have it "
        "start no processes of its own, and run it with `stayline run --replicas N -- COMMAND`"
    )


def is_interactive() -> bool:
    """In a notebook or at Python's prompt, Ctrl-C stops a loop that may well be run again."""
    return hasattr(sys, "ps1")


class DeferredInterrupt:
    """Around a loop in such a session. Ctrl-C waits for `check`, between two steps, so that the
    state is whole and the Manager can go on. A second one does not wait."""

    def __init__(self, enabled: bool) -> None:
        handler = signal.getsignal(signal.SIGINT)
        # The generator of an earlier loop may still be held, as by a traceback.
        is_free = handler is signal.default_int_handler or isinstance(handler, DeferredInterrupt)
        is_main = threading.current_thread() is threading.main_thread()
        self._enabled = enabled and is_main and is_free
        self._pending = False

    def __enter__(self) -> "DeferredInterrupt":
        if self._enabled:
            signal.signal(signal.SIGINT, self)
        return self

    def __exit__(self, *_: object) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if self._enabled and is_main and signal.getsignal(signal.SIGINT) is self:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def check(self) -> None:
        if self._pending:
            raise KeyboardInterrupt

    def __call__(self, *_: object) -> None:
        self.check()
        self._pending = True
