"""Barriers for what follows a job, as when the leader saves a model that all then load.

There are no steps any more. So the leader lists the barriers that it has come to in a file, and the
others on its machine wait until theirs is there. It holds a lock on that, which ends with it.
"""

import contextlib
import fcntl
import os
import tempfile
import time
from collections import Counter

from stayline import _runtime

_POLL_SECONDS = 0.01


class Barriers:
    """For just before the job finishes. Any member may end as leader, so each takes the lock."""

    def __init__(self, run_id: str) -> None:
        self._path = os.path.join(tempfile.gettempdir(), f"stayline-{os.getuid()}-{run_id}")
        self._counts: Counter[bytes] = Counter()
        self._held: int | None = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        # A DataLoader's workers would inherit a flock.
        fcntl.lockf(self._held, fcntl.LOCK_SH)
        _runtime.call_at_exit(self.release)

    def release(self) -> None:
        """Nobody waits for this process from now on."""
        if self._held is not None:
            _runtime.forget_at_exit(self.release)
            os.close(self._held)
            self._held = None
            self._passed()

    def wait(self, name: str) -> None:
        line = repr(name).encode()
        self._counts[line] += 1
        if self._held is not None:
            os.write(self._held, line + b"\n")
            return
        while (passed := self._passed()) is not None and passed.count(line) < self._counts[line]:
            time.sleep(_POLL_SECONDS)

    def _passed(self) -> list[bytes] | None:
        """The leader's barriers so far. If it has gone or is elsewhere, the file is removed."""
        with contextlib.suppress(FileNotFoundError), open(self._path, "r+b") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return file.read().splitlines()
            os.unlink(self._path)
        return None
