"""The processes of one job: a lighthouse and replicas that restart alone, or a launcher."""

import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import readme_loop
import trainers
from journal import Entry, Journal
from readme_loop import Task
from trainers import System, Work

PROGRAMS = Path("build/bin")
PATIENCE = 120
LAUNCHED = System("Stayline", "stayline run")


class Fleet:
    def __init__(self, system: System, work: Work, size: int, folder: Path, forked: bool) -> None:
        """Replicas that are `forked` start from a process that has imported PyTorch already."""
        self.system, self.work, self.size, self.folder = system, work, size, folder
        self.journal = Journal(folder / "journal")
        # It starts and restarts the replicas.
        self._has_launcher = system.library in ("stayline run", "torchrun")
        self.replicas: dict[int, BaseProcess] = {}
        multiprocessing.set_forkserver_preload(["stayline", "torch._dynamo", "torchft", "trainers"])
        self._process = multiprocessing.get_context("forkserver" if forked else "spawn").Process  # type: ignore[attr-defined]
        with (folder / "coordinator.log").open("w") as log:
            self._coordinator = subprocess.Popen(self._command(), stdout=log, stderr=log)

    def _command(self) -> list[str]:
        bind = ["--bind", self.system.lighthouse]
        if self.system.library == "stayline":
            return [str(PROGRAMS / "stayline-lighthouse"), *bind, "--insecure"]
        if self.system.library == "stayline run":
            launcher = [str(PROGRAMS / "stayline"), "run", f"--replicas={self.size}", "--"]
            return [*launcher, sys.executable, readme_loop.__file__, str(self.folder)]
        if self.system.library == "torchrun":
            launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
            options = [f"--nproc-per-node={self.size}", "--max-restarts=1000"]
            return [*launcher, *options, trainers.__file__, str(self.folder)]
        # With no collective to hold it back, a source moves on before a joiner can heal from it.
        least = 1 if self.work.width else self.size
        command = ["torchft_lighthouse", *bind, f"--min_replicas={least}"]
        if tuned := self.system.tuned_ms:
            command += [f"--heartbeat_timeout_ms={tuned}", "--quorum_tick_ms=5"]
            # With less than a step, joiners and members never meet.
            command += [f"--join_timeout_ms={round(1000 * (self.work.compute + 1))}"]
        return command

    def start(self, replica: int, work: Work | None = None) -> None:
        arguments = (self.system, work or self.work, replica, self.folder)
        self.replicas[replica] = self._process(target=trainers.train, args=arguments, daemon=True)
        self.replicas[replica].start()

    def revive(self) -> None:
        """Starts those that do not run."""
        for replica in range(0 if self._has_launcher else self.size):
            if replica not in self.replicas or not self.replicas[replica].is_alive():
                self.start(replica)

    def pid(self, replica: int) -> int:
        if not self._has_launcher:
            return self.replicas[replica].pid or 0
        if self.system.library == "stayline run":
            return [entry.pid for entry in self.journal.read() if entry.replica == replica][-1]
        for task in Path(f"/proc/{self._coordinator.pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                if f"\0RANK={replica}\0".encode() in Path(f"/proc/{child}/environ").read_bytes():
                    return int(child)
        raise ProcessLookupError

    def signal(self, replica: int, number: int = signal.SIGKILL) -> None:
        """The replica may be between two lives."""
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            os.kill(self.pid(replica), number)

    def end(self, replica: int) -> None:
        self.replicas[replica].kill()
        self.replicas[replica].join()

    def events(self, kind: str) -> list[dict[str, Any]]:
        lines = (
            (self.folder / "events").read_text().split("\n")[:-1] if self.system.logs_events else []
        )
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def await_commits(
        self, count: int, since: float, meanwhile: Callable[[], None] = lambda: None
    ) -> list[Entry]:
        """Returns each one's first commit after `since`, once `count` replicas have made one to
        which that many contributed."""
        first: dict[int, Entry] = {}
        seen = 0
        while len(first) < count:
            if time.monotonic() > since + PATIENCE:
                raise TimeoutError(f"{count} replicas do not train on {self.system.name}")
            meanwhile()
            time.sleep(0.1)
            entries = self.journal.read()
            for entry in entries[seen:]:
                if (entry.kind, entry.contributors) == ("commit", count) and entry.at > since:
                    first.setdefault(entry.replica, entry)
            seen = len(entries)
        return list(first.values())

    def assemble(self) -> None:
        self.await_commits(self.size, time.monotonic(), self.revive)

    def finish(self, task: Task) -> None:
        """For `stayline run`: lets the job end, and checks its weights."""
        reached = max(entry.step for entry in self.journal.read())
        (self.folder / "next").write_text(str(reached + 10))
        (self.folder / "next").rename(self.folder / "stop")
        if status := self._coordinator.wait(PATIENCE):
            raise RuntimeError(f"the job has ended with status {status}")
        readme_loop.check_weights(task, self.folder)

    def close(self) -> None:
        for replica in self.replicas:
            self.end(replica)
        if not self._has_launcher:
            self._coordinator.kill()
        self._coordinator.terminate()
        self._coordinator.wait()


@contextlib.contextmanager
def launch(system: System, work: Work | Task, size: int, forked: bool = False) -> Iterator[Fleet]:
    """Gives a fleet that trains at full strength. If the block fails, its logs stay. A Task is for
    `stayline run`, and must end with the weights of one process."""
    folder = Path(tempfile.mkdtemp(prefix="stayline-bench-"))
    if isinstance(work, Task):
        work.write(folder)
    own = Work() if isinstance(work, Task) else work
    with contextlib.closing(Fleet(system, own, size, folder, forked)) as fleet:
        fleet.assemble()
        yield fleet
        if isinstance(work, Task):
            fleet.finish(work)
    shutil.rmtree(folder)
