"""Runs a page's commands and programs in its folder, with their output in a file."""

import atexit
import contextlib
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

import psutil

from support import PATIENCE, preload


class Process:
    """A shell command, or a Python program that is forked with PyTorch already imported."""

    def __init__(self, what: str | Path, folder: Path, environment: dict[str, str]) -> None:
        descriptor, log = tempfile.mkstemp(".log", dir=folder.parent)
        os.close(descriptor)
        self._log = Path(log)
        preload()
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_become, args=(what, folder, environment, log)
        )
        self._process.start()

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def is_running(self) -> bool:
        return self._process.is_alive()

    def wait(self) -> int:
        self._process.join(2 * PATIENCE)
        if self.is_running:
            self.kill()
            raise AssertionError(f"it did not end:\n{self.output}")
        return self._process.exitcode

    def interrupt(self) -> None:
        """As Ctrl-C does."""
        os.killpg(self._process.pid, signal.SIGINT)

    def kill(self) -> None:
        for process in self._family() if self.is_running else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.join()

    def lighthouse(self) -> str | None:
        """The address that the launcher in this command has given its replicas, once it has."""
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                if address := process.environ().get("STAYLINE_LIGHTHOUSE"):
                    return address
        return None

    def _family(self) -> list[psutil.Process]:
        first = psutil.Process(self._process.pid)
        return [first, *first.children(recursive=True)]


def _become(what: str | Path, folder: Path, environment: dict[str, str], log: str) -> None:
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    # A suite that was started in the background ignores it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if isinstance(what, str):
        os.execvp("bash", ["bash", "-e", "-o", "pipefail", "-c", what])
    multiprocessing.set_start_method("fork", force=True)
    sys.argv, sys.path[0] = [what.name], str(folder)
    runpy.run_path(str(what), run_name="__main__")
    atexit._run_exitfuncs()
