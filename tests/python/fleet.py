"""Runs a trainer's script as replicas in processes, and kills and restarts them as planned.

The processes are forked from one that has imported the trainers, which takes seconds.
"""

import contextlib
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch

import stayline
from stayline._step._loop import _loops
from support import PATIENCE, PROGRAMS, UNHURRIED, eventually, preload

_CONTEXT = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class Fault:
    """Strikes the first replica with that role which comes to `point` at `step`."""

    point: str
    step: int
    leader: bool | None = None
    signal: int = signal.SIGKILL
    # The others wait at that step until it is ready to join. With None it stays away.
    back_at: int | None = None


@dataclass
class Run:
    results: list
    events: list
    statuses: list

    def steps_of(self, event):
        return [line["step"] for line in self.events if line["event"] == event]


@dataclass
class Replica:
    """What a script is given. With no job it is the oracle: the trainer's own run."""

    folder: Path
    index: int = 0
    life: int = 0
    options: dict | None = None
    faults: list = field(default_factory=list)
    together: object = None
    has_assembled: bool = False

    @property
    def is_oracle(self):
        return self.options is None

    def assemble(self):
        """Once the Manager exists, so that the first quorum has all replicas."""
        if not self.has_assembled:
            self.has_assembled = True
            self.meet()

    def meet(self):
        """Waits for all first lives, so none may have ended."""
        if self.together is not None and self.life == 0:
            self.together.wait(PATIENCE)

    def at(self, point, step, is_leader=None):
        for number, fault in enumerate(self.faults):
            mark = self.folder / f"fault-{number}"
            if (point, step) == (fault.point, fault.step) and fault.leader in (None, is_leader):
                try:
                    os.symlink(f"replica-{self.index}", mark)
                except FileExistsError:
                    continue
                if step == 0 and is_leader:
                    # Until then it alone has the first weights, and its next life draws others.
                    eventually(self._peers_have_healed)
                os.kill(os.getpid(), fault.signal)
                return

    def admit(self, step):
        """For between steps."""
        for number, fault in enumerate(self.faults):
            mark = self.folder / f"fault-{number}"
            if fault.back_at == step and mark.is_symlink():
                if fault.signal == signal.SIGSTOP:
                    os.kill(
                        int((self.folder / f"{os.readlink(mark)}.pid").read_text()), signal.SIGCONT
                    )
                self._await_return(os.readlink(mark))

    def _await_return(self, name):
        eventually(lambda: self._state_of(name) in ("waiting", "training"))
        if self._state_of(name) == "waiting":
            # The lighthouse knows before this replica does, and the job may be near its end.
            [loop] = [loop for loop in _loops if not loop.finished]
            loop.core.await_change(float(PATIENCE))

    def _peers_have_healed(self):
        heals = (self.folder / "events").read_text().count('"event":"heal"')
        return heals >= int(os.environ["NUM_REPLICA_GROUPS"]) - 1

    def _state_of(self, name):
        where = ["--lighthouse", self.options["lighthouse_addr"], "--job", self.options["job"]]
        status = subprocess.check_output([PROGRAMS / "stayline", "status", "--json", *where])
        [job] = json.loads(status)["jobs"]
        return next((each["state"] for each in job["replicas"] if each["name"] == name), None)


def _live(script, replica, environment, arguments):
    os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(replica.folder)
    torch.set_num_threads(1)
    name = f"replica-{replica.index}"
    (replica.folder / f"{name}.pid").write_text(str(os.getpid()))
    with (replica.folder / f"{name}.log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    status = 0
    try:
        result = script(replica, **arguments)
        (replica.folder / f"{name}.result").write_bytes(pickle.dumps(result))
    except SystemExit as done:
        status, sys.last_value = done.code, done
    except BaseException as error:
        traceback.print_exc()
        status, sys.last_value = 1, error
    stayline._runtime._stop()
    sys.stdout.flush()
    os._exit(status)


def live_under_the_launcher():
    script, faults, arguments = pickle.loads(Path("plan").read_bytes())
    index, life = (int(os.environ[n]) for n in ("REPLICA_GROUP_ID", "TORCHELASTIC_RESTART_COUNT"))
    result = script(Replica(Path.cwd(), index, life, {}, faults), **arguments)
    Path(f"replica-{index}-{os.environ['RANK']}.result").write_bytes(pickle.dumps(result))


class Fleet:
    def __init__(self, job, folder):
        self._job, self.folder = job, folder
        self._runs = 0

    def oracle(self, script, **arguments):
        folder = self.folder / "oracle"
        folder.mkdir(exist_ok=True)
        [result] = self._run(script, [Replica(folder)], os.environ, arguments, ()).results
        return result

    def run(self, script, *faults, count=3, fails=False, environment=None, **arguments):
        """With `fails`, the replicas may end with any status."""
        self._runs += 1
        folder = self.folder / "job"
        folder.mkdir(exist_ok=True)
        for left in (*folder.glob("fault-*"), *folder.glob("*.result"), *folder.glob("events")):
            left.unlink()
        variables = self._job.environment | {
            "STAYLINE_EVENTS": str(folder / "events"),
            "STAYLINE_RUN_ID": str(self._runs),
            "NUM_REPLICA_GROUPS": str(count),
            **(environment or {}),
        }
        together = _CONTEXT.Barrier(count)
        replicas = [
            Replica(folder, i, 0, self._job.options, faults, together) for i in range(count)
        ]
        run = self._run(script, replicas, variables, arguments, faults, fails)
        assert len(list(folder.glob("fault-*"))) == len(faults), "a fault has not struck"
        return run

    def run_sharded(self, script, *faults, **arguments):
        """Two replicas of two shards under `stayline run`, which wait for a victim's restart."""
        (folder := self.folder / "job").mkdir()
        (folder / "plan").write_bytes(pickle.dumps((script, faults, arguments)))
        flags = ["--replicas=2", "--shards=2", "--min_replicas=2", *UNHURRIED]
        program = [sys.executable, "-Bc", "import fleet; fleet.live_under_the_launcher()"]
        path = os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(Path(__file__).parent)])
        with (folder / "launcher.log").open("w") as log:
            status = subprocess.call(
                [PROGRAMS / "stayline", "run", *flags, "--", *program],
                cwd=folder,
                env=os.environ | {"STAYLINE_EVENTS": str(folder / "events"), "PYTHONPATH": path},
                stdout=log,
                stderr=log,
                timeout=2 * PATIENCE,
            )
        assert status == 0, self.output()
        assert len(list(folder.glob("fault-*"))) == len(faults), "a fault has not struck"
        return _outcome(folder, [status])

    def output(self):
        logs = sorted(self.folder.glob("*/*.log"))
        return "".join(f"\n--- {log.parent.name}/{log.name}\n{log.read_text()}" for log in logs)

    def _run(self, script, replicas, variables, arguments, faults, fails=False):
        preload(script.__module__)

        def start(replica):
            own = {
                "STAYLINE_REPLICA": f"replica-{replica.index}",
                "REPLICA_GROUP_ID": str(replica.index),
            }
            process = _CONTEXT.Process(
                target=_live, args=(script, replica, {**variables, **own}, arguments)
            )
            process.start()
            running[process.sentinel] = process, replica

        running, statuses, folder = {}, [], replicas[0].folder
        try:
            for replica in replicas:
                start(replica)
            while running:
                ended = multiprocessing.connection.wait(running, PATIENCE)
                assert ended, f"a replica hangs{self.output()}"
                process, replica = running.pop(ended[0])
                _reap(process)
                if process.exitcode != -signal.SIGKILL:
                    statuses.append(process.exitcode)
                    assert fails or process.exitcode == 0, self.output()
                elif self._comes_back(replica, faults):
                    replica.life += 1
                    start(replica)
        finally:
            for process, _ in running.values():
                process.kill()
                _reap(process)
        return _outcome(folder, statuses)

    @staticmethod
    def _comes_back(replica, faults):
        marks = ((fault, replica.folder / f"fault-{i}") for i, fault in enumerate(faults))
        own = [
            f for f, m in marks if m.is_symlink() and os.readlink(m) == f"replica-{replica.index}"
        ]
        return all(fault.back_at is not None for fault in own)


def _reap(process):
    """A loader's workers outlive a kill, and the fork server could not stop while they do."""
    process.join()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _outcome(folder, statuses):
    events = folder / "events"
    lines = events.read_text().splitlines() if events.exists() else []
    results = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.result"))]
    return Run(results, list(map(json.loads, lines)), statuses)


def scalars_in(folder):
    """Each step, tag and value in the event files under it, as they were written."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    return [
        (event.step, value.tag, value.simple_value)
        for path in sorted(Path(folder).rglob("*tfevents*"))
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
        if value.HasField("simple_value")
    ]
