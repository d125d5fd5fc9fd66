"""The commands that the wheel installs. They lie outside the package, so as not to load PyTorch."""

import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path


def _run(name: str, *flags: str) -> None:
    package = find_spec("stayline")
    assert package is not None
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(Path(str(package.origin)).with_name("_bin") / name, [name, *flags, *sys.argv[1:]])


def stayline() -> None:
    if sys.argv[1:2] in (["doctor"], ["export"]):
        os.environ["STAYLINE_PYTHON"] = sys.executable
    _run("stayline")


def lighthouse() -> None:
    _run("stayline-lighthouse")


def torchft_lighthouse() -> None:
    _run("stayline-lighthouse", "--torchft")
