"""Kills replicas, launchers and whole jobs while they take snapshots and write checkpoints, and
checks each resume. docs/internals/testing.md says how."""

import argparse
import collections
import contextlib
import json
import os
import random
import re
import select
import signal
import subprocess
import time
from pathlib import Path

import entry
from checker import require
from cluster import PATIENCE

# Launchers, replicas of each, shards, and words of state. The second divides its writing.
SHAPES = [(1, 2, 2, 1_500_000), (2, 1, 1, 9_000_000)]
KINDS = ["replica", "replicas", "front", "supervisor", "host", "job"]


def children_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    with contextlib.suppress(OSError):
        return [int(child) for path in lists for child in path.read_text().split()]
    return []


class Launcher:
    """Its two processes and their workers, by descriptors that no later process can take over."""

    def __init__(self, command, environment, log):
        with log.open("a") as output:
            self.process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        self.known = {}

    def levels(self):
        levels = [[self.process.pid]]
        for _ in range(2):
            levels.append([child for pid in levels[-1] for child in children_of(pid)])
        for pid in {pid for level in levels for pid in level} - self.known.keys():
            with contextlib.suppress(ProcessLookupError):
                self.known[pid] = os.pidfd_open(pid)
        return [[self.known[pid] for pid in level if pid in self.known] for level in levels]

    def await_end(self):
        for handle in self.known.values():
            require(select.select([handle], [], [], PATIENCE)[0], "a process does not end")
            os.close(handle)
        self.known = {}
        return self.process.wait(PATIENCE)


def kill(handles):
    for number in signal.SIGSTOP, signal.SIGKILL:
        for handle in handles:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, number)


class Job:
    def __init__(self, programs, folder, shape):
        self.programs, self.folder, self.disk = programs, folder, folder / "saved"
        self.hosts, self.replicas, self.shards, self.words = shape
        self.environment = {"STAYLINE_INTERFACE": "lo", "XDG_STATE_HOME": str(folder / "state")}
        self.launchers = {}
        self.flags = []
        self.lighthouse = None

    def __enter__(self):
        self.disk.mkdir(parents=True)
        (self.folder / "events.jsonl").touch()
        if self.hosts > 1:
            command = [self.programs / "stayline-lighthouse", "--bind", "127.0.0.1:0"]
            with (log := self.folder / "lighthouse.log").open("w") as output:
                self.lighthouse = subprocess.Popen(command, stderr=output)
            found = self.wait(
                "the lighthouse", lambda: re.search(r"127.0.0.1:\d+", log.read_text())
            )
            self.flags = ["--lighthouse", found[0]]
        return self

    def __exit__(self, *_):
        for launcher in self.launchers.values():
            if launcher.process.poll() is None:
                launcher.levels()
            kill(launcher.known.values())
            launcher.await_end()
        if self.lighthouse:
            self.lighthouse.kill()
            self.lighthouse.wait()

    def command(self, steps, *flags):
        run = [self.programs / "stayline", "run", "--shards", self.shards, *flags]
        return list(map(str, [*run, "--", self.programs / "recovery_worker", self.words, steps]))

    def start(self, host, steps=-1):
        flags = ["--replicas", self.replicas, "--name", f"host{host}", *self.flags]
        flags += ["--checkpoint_dir", self.disk, "--checkpoint_steps", 3]
        environment = self.environment | {"STAYLINE_EVENTS": str(self.folder / "events.jsonl")}
        log = self.folder / f"host{host}.log"
        self.launchers[host] = Launcher(self.command(steps, *flags), environment, log)

    def wait(self, what, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            require(time.monotonic() < deadline, f"waited {PATIENCE} s for {what}")
            time.sleep(0.002)
        return result

    def events(self, kind):
        lines = (self.folder / "events.jsonl").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if f'"{kind}"' in line]

    def await_training(self):
        since, everybody = time.time(), self.hosts * self.replicas

        def trained():
            time.sleep(0.02)
            commits = self.events("commit")
            return sum(e["time"] > since and e["participants"] == everybody for e in commits) > 3

        self.wait("all to train", trained)

    def drafts(self):
        return [name for name in os.listdir(self.disk) if ".draft-" in name]

    def strike(self, kind, rng, at_once):
        """Returns whether a checkpoint was being written."""
        levels = {host: launcher.levels() for host, launcher in self.launchers.items()}
        host = rng.choice(list(levels))
        front, supervisor, workers = levels[host]
        old = set(self.drafts())
        self.wait("a draft", lambda: set(self.drafts()) - old)
        delay = rng.expovariate(20)
        time.sleep(0 if at_once else delay)
        victims = {
            "replica": [rng.choice(workers)],
            "replicas": [worker for some in levels.values() for worker in some[2]],
            "front": front,
            "supervisor": supervisor + workers,
            "host": front + supervisor + workers,
            "job": [process for some in levels.values() for level in some for process in level],
        }
        writing = bool(set(self.drafts()) - old)
        kill(victims[kind])
        for ended in {"replica": [], "replicas": [], "job": list(levels)}.get(kind, [host]):
            self.launchers[ended].await_end()
            self.start(ended)
        return writing

    def finish(self):
        """Returns the number of steps."""
        for launcher in self.launchers.values():
            launcher.process.terminate()
        codes = [launcher.await_end() for launcher in self.launchers.values()]
        require(set(codes) == {75}, f"a drain ends with {codes}")
        steps = max(event["step"] for event in self.events("commit")) + 30
        for host in range(self.hosts):
            self.start(host, steps)
        codes = [launcher.await_end() for launcher in self.launchers.values()]
        require(set(codes) == {0}, f"the job ends with {codes}")
        return steps

    def check(self, steps):
        """Returns where the resumes came from."""
        logs = "".join(path.read_text() for path in self.folder.glob("host*.log"))
        # A shard may have been killed before it had renamed or sealed its file.
        torn = [line for line in re.findall(r"passed over.*", logs) if "is missing" not in line]
        require(not torn, f"a checkpoint is torn: {torn}")
        require(not self.events("damage"), "an audit has failed")
        resumes = [e for e in self.events("heal") if e["reason"].startswith("resumed")]
        for resume in resumes:
            before = [e["step"] for e in self.events("checkpoint") if e["time"] < resume["time"]]
            require(resume["step"] >= max(before, default=0), f"a checkpoint is lost: {resume}")
        undisturbed = subprocess.run(
            self.command(steps, "--replicas", 1, "--no_auto_save", "--no_snapshots"),
            env=self.environment | {"WORKER_STEP": "1ns"},
            capture_output=True,
            text=True,
            timeout=10 * PATIENCE,
        )
        found, expected = (set(re.findall(r"result .*", t)) for t in (logs, undisturbed.stdout))
        require(found == expected != set(), f"the job ends at {found}, not {expected}")
        require(not self.drafts(), f"drafts are left: {self.drafts()}")
        return collections.Counter("memory" if "memory" in e["reason"] else "disk" for e in resumes)


def run(options, folder):
    rng = random.Random(options.seed)
    for number, shape in enumerate(SHAPES):
        begun, tally, amid = time.monotonic(), collections.Counter(), 0
        with Job(options.programs.resolve(), folder / str(number), shape) as job:
            for host in range(job.hosts):
                job.start(host)
            for fault in range(options.faults):
                job.await_training()
                kind = KINDS[fault] if fault < len(KINDS) else rng.choice(KINDS)
                # By chance, all the delays may end between two writes.
                amid += job.strike(kind, rng, at_once=not amid and fault >= options.faults // 2)
                tally[kind] += 1
            job.await_training()
            steps = job.finish()
            resumes = job.check(steps)
        require(amid > 0, "no kill came in the middle of a write")
        print(
            f"{job.hosts} launcher(s), {job.shards} shard(s): kills {dict(tally)}, {amid} of them "
            f"in a write; resumes {dict(resumes)}; {steps} steps in "
            f"{time.monotonic() - begun:.0f} s. None was torn.",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=12, help="for each shape of job")
    options = entry.parse(parser)
    entry.run_in_a_folder(run, options)


if __name__ == "__main__":
    main()
