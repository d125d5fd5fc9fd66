"""Restarts from the launcher's fork server, compared with the cold starts before them."""

import json
import os
import queue
import re
import select
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

from support import PATIENCE, PROGRAMS, UNHURRIED, eventually

WARM = "restarts are warm"

# Only a fork has PyTorch's libraries before it has imported anything.
PRELUDE = """
import os, sys
MODULES = sorted(sys.modules)
with open("/proc/self/maps") as maps:
    WARM = "libtorch" in maps.read()

def tell(**facts):
    import json
    me = {"warm": WARM, "pid": os.getpid(), "replica": os.environ["STAYLINE_REPLICA"]}
    os.write(1, f"facts {json.dumps(me | facts)}\\n".encode())

def stay():
    import signal
    while True:
        signal.pause()
"""

IDLE = """
import torch
tell()
stay()
"""

SURROUNDINGS = """
import ctypes, fcntl, signal, stat, subprocess, threading, traceback, warnings

def proc(name):
    with open(f"/proc/self/{name}") as file:
        return file.read()

def listed(modules):
    # The server cannot hide `atexit`, nor entries that no import has made.
    shown = ("atexit", "cython_runtime", "_cython_", "__mp_main__", "_remote_module_")
    return sorted(name for name in modules if not name.startswith(shown))

death_signal = ctypes.c_int()
ctypes.CDLL(None).prctl(2, ctypes.byref(death_signal))
fds = [int(fd) for fd in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{fd}")]
same = dict(
    argv=[sys.argv, sys.orig_argv, sys.executable, proc("cmdline"), proc("comm")],
    flags=[repr(sys.flags), sys.warnoptions, sys._xoptions, __debug__],
    path=[sys.path, os.getcwd()],
    main=[__name__, globals().get("__file__"), __spec__ and __spec__.name, sorted(globals())],
    stack=traceback.format_stack(),
    modules=listed(MODULES),
    environ=[dict(os.environ), sorted(proc("environ").rstrip("\\0").split("\\0"))],
    inherited=sorted(subprocess.check_output("env", text=True).split("\\n")),
    fds=[(fd, stat.S_IFMT(os.fstat(fd).st_mode), os.get_inheritable(fd)) for fd in fds],
    modes=[fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_NONBLOCK) for fd in fds],
    stdio=[(repr(s), s.write_through, s.errors) for s in (sys.stdin, sys.stdout, sys.stderr)],
    leads=[os.getsid(0) == os.getpid() == os.getpgid(0), os.getppid(), death_signal.value],
    thread=threading.main_thread().native_id == os.getpid(),
    signals=[line for line in proc("status").split("\\n") if line[:6] in ("SigBlk", "SigIgn")],
    handlers=[repr(signal.getsignal(number)) for number in range(1, 32)],
)
import multiprocessing, random, numpy, torch
same["threads"] = torch.get_num_threads()
same["product"] = [(numpy.eye(500) @ numpy.eye(500)).sum(), torch.ones(1 << 20).sum().item()]
same["imported"] = listed(sys.modules)
drawn = [random.random(), numpy.random.rand(), torch.rand(2).tolist(), torch.initial_seed()]
tell(same=same, drawn=[*drawn, multiprocessing.current_process().authkey.hex()])
stay()
"""


class Run:
    """A launcher, and all that it has printed."""

    def __init__(self, folder, command, flags, variables):
        self.lines = []
        self._unread = []
        self._queue = queue.SimpleQueue()
        self.launcher = subprocess.Popen(
            [
                PROGRAMS / "stayline",
                "run",
                "--no_auto_save",
                "--no_drain_on_sigterm",
                *flags,
                "--",
                *command,
            ],
            cwd=folder,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        for line in self.launcher.stdout:
            self.lines.append(line)
            self._queue.put(line)
        self._queue.put(None)

    def expect(self, pattern):
        """Takes the first line that matches and has not been taken."""
        deadline = time.monotonic() + PATIENCE
        while True:
            for line in self._unread:
                if match := re.search(pattern, line):
                    self._unread.remove(line)
                    return match
            line = self._queue.get(timeout=max(deadline - time.monotonic(), 0))
            assert line is not None, f"the launcher has ended without {pattern!r}"
            self._unread.append(line)

    def facts(self, label="replica-0"):
        return json.loads(self.expect(rf"^\[{label}\] facts (.*)")[1])

    def restart(self, life):
        os.kill(life["pid"], signal.SIGKILL)
        return self.facts(life["replica"])

    def supervisor(self):
        [pid] = children(self.launcher.pid)
        return pid

    def servers(self):
        named = {pid: Path(f"/proc/{pid}/comm").read_text() for pid in children(self.supervisor())}
        return [pid for pid, name in named.items() if name == "fork-server\n"]

    def close(self):
        self.launcher.terminate()
        self.launcher.wait(PATIENCE)
        self._reader.join()
        self.launcher.stdout.close()


def children(pid):
    found = subprocess.run(["ps", "-o", "pid=", "--ppid", str(pid)], stdout=subprocess.PIPE)
    return [int(child) for child in found.stdout.split()]


def write(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(PRELUDE + textwrap.dedent(source))


def with_path(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


@pytest.fixture
def script(tmp_path):
    return tmp_path / "job" / "train.py"


@pytest.fixture
def start(tmp_path, script):
    runs = []

    def start(source, command=(sys.executable, script), flags=("--replicas=1",), **variables):
        if source is not None:
            write(script, source)
        variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        runs.append(Run(tmp_path, command, flags, variables))
        return runs[-1]

    yield start
    for run in runs:
        run.close()
        print(*run.lines, sep="")


@pytest.mark.parametrize(
    "command",
    [
        ["python", "-OBWignore::UserWarning", "-X", "utf8", "job/train.py", "-m", "two words", ""],
        ["env", "OMP_NUM_THREADS=2", "python3", "-um", "job.train", "--flag"],
        ["python", "-c", PRELUDE + SURROUNDINGS, "argument"],
        ["job/train.py", "argument"],
    ],
    ids=["script", "module", "source", "executable"],
)
def test_a_warm_start_sees_what_a_cold_one_does(start, script, command):
    write(script, SURROUNDINGS)
    script.write_text(f"#!/usr/bin/env python3\n{script.read_text()}")
    script.chmod(0o755)
    run = start(None, command)
    cold = run.facts()
    run.expect(WARM)
    first = run.restart(cold)
    second = run.restart(first)
    assert [life["warm"] for life in (cold, first, second)] == [False, True, True]
    for fact, value in cold["same"].items():
        assert first["same"][fact] == value, fact
        assert second["same"][fact] == value, fact
    for values in zip(cold["drawn"], first["drawn"], second["drawn"], strict=True):
        assert len(set(map(repr, values))) == 3


ENDINGS = {
    # First, since any replica that is restarted meanwhile has this error too.
    "syntax": "def (",
    "exception": "def fail():\n    raise OSError('no')\nfail()",
    "status": "sys.exit(3)",
    "message": "sys.exit('a message')",
    "interrupt": "raise KeyboardInterrupt",
    "tidying": """
import atexit, threading, logging
class Last:
    def __del__(self, write=os.write):
        write(2, b"finalized\\n")
logging.cycle = last = Last()
last.itself = last
atexit.register(print, "at exit", file=sys.stderr)
after_main = lambda: (threading.main_thread().join(), print("thread", file=sys.stderr))
threading.Thread(target=after_main).start()
sys.exit(4)
""",
}


def test_an_edited_script_ends_as_it_would_cold(start, script, tmp_path):
    source = """
        if os.environ["REPLICA_GROUP_ID"] == "0":
            import torch
        stay()
    """
    # A script that does not compile cannot say how it was started.
    write(tmp_path / "site" / "sitecustomize.py", "tell()")
    run = start(source, flags=[f"--replicas={len(ENDINGS) + 1}"], **with_path(tmp_path / "site"))
    lives = [run.facts(f"replica-{i + 1}") for i in range(len(ENDINGS))]
    run.expect(WARM)
    for life, ending in zip(lives, ENDINGS.values(), strict=True):
        name = life["replica"]
        # Those that have had their turn are left out of this one.
        write(script, f"if os.environ['STAYLINE_REPLICA'] != {name!r}: stay()\n{ending}")
        cold = subprocess.run(
            [sys.executable, script],
            env=os.environ | {"STAYLINE_REPLICA": name},
            text=True,
            stderr=subprocess.PIPE,
        )
        assert run.restart(life)["warm"]
        cause = "SIGINT" if cold.returncode < 0 else f"status {cold.returncode}"
        run.expect(rf"{name} died \({cause}\b")
        shown = [line.partition(" ")[2] for line in run.lines if line.startswith(f"[{name}] ")]
        assert "".join(line for line in shown if line[:5] != "facts").startswith(cold.stderr)


def test_shards_rejoin_with_their_own_variables_and_workers(start):
    source = """
        import time, torch, stayline
        from torch.utils.data import DataLoader

        def loaded(context):
            loader = DataLoader(range(2), num_workers=1, multiprocessing_context=context)
            return [int(batch) for batch in loader]

        if __name__ == "__main__":
            workers = WARM and os.environ["RANK"] == "0" and [loaded("fork"), loaded("spawn")]
            manager = stayline.Manager()
            total = torch.zeros(())
            manager.register(total=total)
            told = False
            for step in manager.steps():
                with step:
                    time.sleep(0.05)
                if step.committed:
                    total += 1
                    if not told and len(step.contributors) == 2:
                        names = ("RANK", "CUDA_VISIBLE_DEVICES", "TORCHELASTIC_RESTART_COUNT")
                        variables = [os.environ[name] for name in names]
                        healed = int(total) == step.number + 1
                        tell(variables=variables, workers=workers, healed=healed)
                        told = True
    """
    flags = ["--replicas=2", "--shards=2", *UNHURRIED]
    run = start(source, flags=flags, CUDA_VISIBLE_DEVICES="4,5,6,7", STAYLINE_BACKEND="host")
    shards = [run.facts(f"replica-1/{shard}") for shard in range(2)]
    run.expect(WARM)
    for restarts in ("1", "2"):
        os.kill(shards[1]["pid"], signal.SIGKILL)
        # It has trained, so there is no delay.
        run.expect(r"replica-1/1 died \(SIGKILL\).*; restarting it(;|$)")
        shards = [run.facts(f"replica-1/{shard}") for shard in range(2)]
        assert [(shard["warm"], shard["healed"]) for shard in shards] == [(True, True)] * 2
        assert [shard["variables"] for shard in shards] == [[r, "6,7", restarts] for r in "01"]
        assert shards[0]["workers"] == [[0, 1], [0, 1]]


@pytest.mark.long
def test_variables_set_before_an_import_take_effect(start):
    source = """
        os.environ["OMP_NUM_THREADS"] = "1"
        os.environ["CUDA_VISIBLE_DEVICES"] = str(os.getpid())
        import torch
        os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        os.environ["READ_BY_NOBODY"] = str(os.getpid())
        torch.optim.SGD([torch.zeros(1)])
        tell(effects=[torch.get_num_threads(), torch._dynamo.config.verbose])
        stay()
    """
    run = start(source, OMP_NUM_THREADS="2")
    lives = [run.facts()]
    for change in ("OMP_NUM_THREADS changes before torch", "TORCHDYNAMO_VERBOSE changes before"):
        run.expect(WARM)
        lives.append(run.restart(lives[-1]))
        run.expect(f"restarts are cold for now: {change}")
    run.expect(WARM)
    lives.append(run.restart(lives[-1]))
    assert [life["warm"] for life in lives] == [False, False, False, True]
    assert [life["effects"] for life in lives] == [[1, True]] * 4
    run.close()
    run.expect(r"faults +3\b")


@pytest.mark.long
def test_a_variable_that_differs_for_each_start_makes_all_cold(start):
    source = """
        os.environ["TORCH_COMPILE_JOB_ID"] = str(os.getpid())
        import torch.compiler.config
        tell(job=torch.compiler.config.job_id)
        stay()
    """
    run = start(source)
    life = run.facts()
    for _ in range(2):
        run.expect(WARM)
        life = run.restart(life)
        assert (life["warm"], life["job"]) == (False, str(life["pid"]))
    run.expect("restarts are cold: .* may read TORCH_COMPILE_JOB_ID")


@pytest.mark.parametrize("folder", ["job", "added"])
@pytest.mark.long
def test_the_users_module_shadows_a_preloaded_one(start, tmp_path, folder):
    (tmp_path / "added").mkdir()
    source = """
        import argparse, logging
        sys.path.insert(0, "added")
        import cProfile
        import torch
        tell(own=hasattr(cProfile, "OWN"))
        stay()
    """
    run = start(source)
    life = run.facts()
    run.expect(WARM)
    life = run.restart(life)
    assert (life["warm"], life["own"]) == (True, False)
    (tmp_path / folder / "cProfile.py").write_text("OWN = True")
    life = run.restart(life)
    assert (life["warm"], life["own"]) == (False, True)
    run.expect("restarts are cold: the program has its own module cProfile")


@pytest.mark.long
def test_a_replica_that_has_trained_is_not_killed_for_a_late_import(start):
    source = """
        import torch, stayline
        manager = stayline.Manager()
        for step in manager.steps():
            with step:
                pass
            if step.number == 3:
                os.environ["SYMPY_DEBUG"] = "False"
                import sympy
                tell(step=step.number)
                stay()
    """
    run = start(source)
    life = run.facts()
    run.expect(WARM)
    assert run.restart(life)["warm"]
    run.expect("replica-0 goes on with the modules that the fork server has imported")


@pytest.mark.long
def test_a_fork_that_fails_before_it_has_a_manager_is_followed_by_a_cold_start(start):
    source = """
        import torch, stayline
        if WARM:
            sys.exit(3)
        manager = stayline.Manager()
        tell()
        stay()
    """
    run = start(source)
    life = run.facts()
    run.expect(WARM)
    assert not run.restart(life)["warm"]
    run.expect(r"replica-0 died \(status 3")


def test_the_server_runs_none_of_the_users_code(start, tmp_path):
    note = f"import os\nprint(__name__, os.getpid(), file=open({str(tmp_path / 'ran')!r}, 'a'))\n"
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").write_text(note)
    (tmp_path / "own" / "helper.py").write_text(note)
    run = start("import helper" + IDLE, **with_path(tmp_path / "own"))
    cold = run.facts()
    run.expect(WARM)
    warm = run.restart(cold)
    assert warm["warm"]
    expected = [f"{m} {life['pid']}" for life in (cold, warm) for m in ("sitecustomize", "helper")]
    assert (tmp_path / "ran").read_text().splitlines() == expected


@pytest.mark.long
def test_a_module_of_the_users_that_pytorch_imports_makes_all_cold(start, tmp_path):
    (tmp_path / "own").mkdir()
    note = f"import os\nprint(os.getpid(), file=open({str(tmp_path / 'ran')!r}, 'a'))\n"
    (tmp_path / "own" / "tqdm.py").write_text(note)
    run = start(IDLE, **with_path(tmp_path / "own"))
    first = run.facts()
    run.expect("restarts are cold: .*own/tqdm.py")
    second = run.restart(first)
    assert not second["warm"]
    assert (tmp_path / "ran").read_text().split() == [str(first["pid"]), str(second["pid"])]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import _thread, time\n_thread.start_new_thread(time.sleep, (1000,))", "starts a thread"),
        ("import os\nos.open('/dev/zero', os.O_RDONLY)", "opens /dev/zero"),
    ],
    ids=["thread", "device"],
)
@pytest.mark.long
def test_imports_that_cannot_be_forked_make_all_cold(start, tmp_path, source, reason):
    (tmp_path / "packages" / "tqdm.dist-info").mkdir(parents=True)
    (tmp_path / "packages" / "tqdm.py").write_text(source)
    run = start(IDLE, **with_path(tmp_path / "packages"))
    life = run.facts()
    run.expect(f"restarts are cold: importing PyTorch {reason}")
    assert not run.restart(life)["warm"]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["sh", "-c", "exec python job/train.py"], "sh is not the Python interpreter itself"),
        (["python", "-uE", "job/train.py"], "Python has the option -uE"),
    ],
    ids=["wrapper", "option"],
)
def test_other_commands_start_cold(start, command, reason):
    run = start(IDLE, command)
    life = run.facts()
    run.expect(f"restarts are cold: {reason}")
    assert not run.restart(life)["warm"]


@pytest.mark.parametrize(
    ("imports", "flags"), [("json", []), ("torch", ["--cold_restarts"])], ids=["unused", "declined"]
)
def test_there_is_no_server_unless_it_is_of_use(start, imports, flags):
    # The launcher looks once a second, and nothing shows that it has.
    source = f"import {imports}, time\ntime.sleep(2.5)\ntell()\nstay()"
    run = start(source, flags=["--replicas=1", *flags])
    life = run.facts()
    assert children(run.supervisor()) == [life["pid"]]
    assert not any("restarts are" in line for line in run.lines)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("killed", "the fork server was killed by SIGKILL"),
        ("frozen", "the fork server does not answer"),
        ("stale", "the installed packages have changed"),
    ],
)
@pytest.mark.long
def test_a_server_that_fails_is_replaced(start, tmp_path, fault, reason):
    packages = tmp_path / "packages"
    (packages / "old.dist-info").mkdir(parents=True)
    run = start(IDLE, **with_path(packages))
    life = run.facts()
    run.expect(WARM)
    if fault == "stale":
        (packages / "new.dist-info").mkdir()
    else:
        os.kill(*run.servers(), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    life = run.restart(life)
    assert not life["warm"]
    run.expect(f"restarts are cold for now: {reason}")
    run.expect(WARM)
    assert run.restart(life)["warm"]


@pytest.mark.parametrize("ending", ["stopped", "killed"])
def test_the_server_is_no_replica_and_nothing_outlives_the_launcher(start, ending):
    source = """
        import subprocess, torch
        tell(child=subprocess.Popen(["sleep", "1000"]).pid)
        stay()
    """
    run = start(source)
    life = run.facts()
    run.expect(WARM)
    life = run.restart(life)
    assert life["warm"]
    [server] = run.servers()
    assert Path(f"/proc/{server}/cmdline").read_text().rstrip("\0") == "fork-server"
    assert "STAYLINE_REPLICA=" not in Path(f"/proc/{server}/environ").read_text()
    assert os.listdir(f"/proc/{server}/task") == [str(server)]
    handles = [os.pidfd_open(pid) for pid in (server, life["pid"], life["child"])]
    os.kill(run.supervisor(), signal.SIGKILL if ending == "killed" else signal.SIGTERM)
    eventually(lambda: len(select.select(handles, [], [], 0)[0]) == len(handles))
    for handle in handles:
        os.close(handle)
