"""The fork server: imports PyTorch and Stayline once, and forks a replica for each request.

cli/fork_server.h describes its exchange with the launcher. It runs inside `sitecustomize`, before
the interpreter has looked at the user's program, and gives up by exiting with the reason.
"""

import atexit
import gc
import json
import os
import random
import sys
import time
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from import_record import Recorder
from import_replay import Replay, Settings
from process_identity import Identity, descriptors, parse_variables

# In the order in which programs come to them. The last two are imported on first use, as by an
# optimizer's constructor.
_PRELOADED = ("numpy", "torch", "stayline", "torch._dynamo", "numpy.random")
# How long a replica waits to be killed once it has said that it needs a cold start.
_PATIENCE = 5


class _Launcher:
    """The pipes to and from it. A replica keeps neither open."""

    def __init__(self, identity: Identity, requests: int, reports: int) -> None:
        self._identity, self._requests, self._reports = identity, requests, reports
        self.replica = ""

    def report(self, *fields: object) -> None:
        with open(self._identity.open_launchers(self._reports, os.O_WRONLY), "wb") as pipe:
            pipe.write("\t".join(map(str, fields)).encode(errors="replace") + b"\n")

    def next_request(self) -> list[bytes]:
        request = b""
        with open(self._identity.open_launchers(self._requests, os.O_RDONLY), "rb", 0) as pipe:
            while not request.endswith(b"\0\0"):
                request += pipe.read(1 << 16) or sys.exit("the launcher has gone")
        return request[:-2].split(b"\0")

    def ask_for_cold_start(self, reason: str, settings: Settings) -> None:
        self.report("differs", self.replica, " ".join(reason.split()), json.dumps(settings))
        time.sleep(_PATIENCE)


def serve(recorder: Recorder) -> None:
    """Returns only in a new replica."""
    identity = Identity()
    identity.hide(b"fork-server")
    environment = identity.environment
    options = json.loads(environment.pop(b"STAYLINE_FORK_SERVER"))
    if options["path"] is None:
        del environment[b"PYTHONPATH"]
    else:
        environment[b"PYTHONPATH"] = os.fsencode(options["path"])
    identity.set_environment(environment)
    _forget_own_modules(options["archive"])
    launcher = _Launcher(identity, options["requests"], options["reports"])

    recorder.settings = _merge(options["settings"])
    modules = _preload(recorder)
    generators = [thing for thing in gc.get_objects() if type(thing) is random.Random]
    Replay(recorder.record, recorder.installed, launcher.ask_for_cold_start).install()
    # A collection in a replica would copy each page that it goes through. The last one has to, for
    # the program's objects hang on these modules and may have finalizers.
    gc.freeze()
    atexit.register(gc.unfreeze)

    out, err, lifeline, has_input, *entries = _fork_on_request(launcher, recorder.installed)
    variables = parse_variables(entries)
    inherited = {name: value for name, value in environment.items() if name not in variables}
    assigned = {os.fsencode(k): os.fsencode(v) for k, v in options["assigned"].items()}
    identity.set_environment(inherited | variables | assigned)
    launcher.replica = os.fsdecode(variables[b"STAYLINE_REPLICA"])
    _renew(modules, generators)
    identity.take_on(int(out), int(err), int(lifeline), has_input=has_input == b"1")
    launcher.report("forked", os.getpid())


def _forget_own_modules(archive: int) -> None:
    folder = sys.path.pop(0)
    del sys.path_importer_cache[folder]
    for name, module in list(sys.modules.items()):
        if name != "sitecustomize" and str(getattr(module, "__file__", "")).startswith(folder):
            del sys.modules[name]
    os.close(archive)


def _merge(reported: list[Settings]) -> Settings:
    """What replicas have said that they set before their imports."""
    merged: Settings = {}
    for settings in reported:
        for module, variables in settings.items():
            for name, value in variables.items():
                if merged.setdefault(module, {}).setdefault(name, value) != value:
                    sys.exit(f"{module} may read {name}, which is not the same for each start")
    return merged


def _preload(recorder: Recorder) -> dict[str, Any]:
    """Returns all modules, once it has made sure that they can be forked."""
    before = descriptors()
    for name in _PRELOADED:
        if find_spec(name) is not None:
            import_module(name)
    recorder.stop()
    gc.collect()
    # OpenBLAS ends its threads at a fork, and starts them again when they are needed.
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    # CUDA's driver, once initialised, has both a thread and open files.
    if len(os.listdir("/proc/self/task")) > 1:
        sys.exit("importing PyTorch starts a thread")
    for fd in descriptors() - before:
        sys.exit(f"importing PyTorch opens {os.readlink(f'/proc/self/fd/{fd}')}")
    sys.stdout.flush()
    sys.stderr.flush()
    return dict(sys.modules)


def _fork_on_request(launcher: _Launcher, installed: list[str]) -> list[bytes]:
    """Returns only in a fork, with its request."""

    def versions() -> list[int]:
        """These change when a package is installed or removed."""
        return [os.stat(folder).st_mtime_ns for folder in installed]

    preloaded = versions()
    launcher.report("ready")
    while True:
        request = launcher.next_request()
        if versions() != preloaded:
            launcher.report("stale")
        elif _fork_for_launcher():
            return request


def _fork_for_launcher() -> bool:
    """Returns True in a grandchild, once its parent has ended and the launcher has adopted it."""
    orphaned, tell = os.pipe()
    if (parent := os.fork()) == 0:
        if os.fork() != 0:
            os._exit(0)
        os.close(tell)
        os.read(orphaned, 1)
        os.close(orphaned)
        return True
    os.waitpid(parent, 0)
    os.close(tell)
    os.close(orphaned)
    return False


def _renew(modules: dict[str, Any], generators: list[random.Random]) -> None:
    """Draws again what the imports have drawn for this process alone."""
    for generator in generators:
        generator.seed()
    modules["torch"].default_generator.seed()
    if "numpy.random" in modules:
        modules["numpy.random"].seed()
    modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
    modules["threading"].main_thread()._set_native_id()
    modules["tempfile"].tempdir = None
    # What a log record's relativeCreated counts from. It is an integer from Python 3.13 on.
    logging = modules["logging"]
    logging._startTime = time.time_ns() if isinstance(logging._startTime, int) else time.time()
