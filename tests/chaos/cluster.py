"""A lighthouse and sharded replicas of recovery_worker, as real processes on a Network."""

import collections
import contextlib
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

from network import LIGHTHOUSE

HEARTBEAT_TIMEOUT = 0.4
HASTY = [
    f"--{wait}_ms={HEARTBEAT_TIMEOUT * 1000:.0f}"
    for wait in ("heartbeat_timeout", "least_patience")
]
UNHURRIED = ["--heartbeat_timeout_ms=8000", "--least_patience_ms=3600000"]
WORDS = 100_000
BATCH = 16
BAD_SAMPLES = {"WORKER_DECAY_EVERY": "150", "STAYLINE_MAX_SKIPPED_SAMPLES": "21"}
STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
# A wait that lasts this long is a hang.
PATIENCE = 120
# By default glibc learns to keep freed buffers, and resident memory creeps up to the heap's peak.
# With a fixed threshold it follows the memory in use.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(128 << 10)}


class Hang(Exception):
    pass


def footprint(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return {
        "KiB": int(re.search(r"RssAnon:\s*(\d+)", status)[1]),
        "threads": int(re.search(r"Threads:\s*(\d+)", status)[1]),
        "descriptors": len(os.listdir(f"/proc/{process.pid}/fd")),
    }


class Cluster:
    def __init__(self, programs, folder, network, shards, keep_steps):
        self.programs, self.folder, self.network, self.shards = programs, folder, network, shards
        self.keep_steps = keep_steps
        self.disk = folder / "checkpoints"
        self.names = network.hosts
        self.replicas = {name: [] for name in self.names}
        self.lighthouse = None
        self.births = {name: [] for name in self.names}
        self.commits = {}  # Each replica's latest.
        self.mended = {}  # By replica: whether an audit has named it, or it has healed first.
        self.flips_overwritten = 0
        self.has_seen_nan = False
        (folder / "events.jsonl").touch()
        self.events = (folder / "events.jsonl").open("rb")

    def __enter__(self):
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", self.disk], check=True)
        return self

    def __exit__(self, *_):
        for name in self.names:
            self.end(name)
        self.stop_lighthouse()
        self.events.close()
        subprocess.run(["umount", self.disk], check=True)

    def spawn(self, host, log, command, variables):
        # A shell's background job ignores SIGINT, and one under nohup SIGHUP.
        command = ["env", "--default-signal=INT,HUP", *command]
        with (self.folder / f"{log}.log").open("a") as output:
            return subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *self.network.on(host), *map(str, command)],
                env={"PATH": os.environ["PATH"], **MALLOC, **variables},
                stdout=output,
                stderr=output,
            )

    def start_lighthouse(self, flags=HASTY):
        command = [self.programs / "stayline-lighthouse", "--insecure", *flags]
        command += ["--bind", f"{LIGHTHOUSE}:29510"]
        self.lighthouse = self.spawn("router", "lighthouse", command, {})

    def stop_lighthouse(self):
        if self.lighthouse:
            self.lighthouse.kill()
            self.lighthouse.wait()

    def start(self, name, *arguments):
        variables = {
            "STAYLINE_LIGHTHOUSE": f"{LIGHTHOUSE}:29510",
            "STAYLINE_REPLICA": name,
            "STAYLINE_SHARDS": str(self.shards),
            "STAYLINE_EVENTS": str(self.folder / "events.jsonl"),
            "STAYLINE_CHECKPOINT_DIR": str(self.disk),
            "STAYLINE_CHECKPOINT_EVERY": "3s",
            "STAYLINE_RUN_ID": "chaos",
            "XDG_STATE_HOME": str(self.folder / "state"),
            **BAD_SAMPLES,
            "STAYLINE_KEEP_STEPS": str(self.keep_steps),
            "WORKER_TRACE": str(self.folder / "trace"),
            "WORKER_STEP": "5ms",
        }
        command = [self.programs / "recovery_worker", WORDS, *arguments]
        self.births[name].append(time.time())
        self.replicas[name] = [
            self.spawn(name, f"{name}.{shard}", command, {**variables, "RANK": str(shard)})
            for shard in range(self.shards)
        ]

    def signal(self, name, number):
        for process in self.replicas[name]:
            process.send_signal(number)

    def end(self, name):
        self.signal(name, signal.SIGKILL)
        for process in self.replicas[name]:
            process.wait()

    def fill_disk(self):
        """Returns the function that makes room again."""
        filler = self.disk / "filler"
        with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
        return filler.unlink

    def restart_the_dead(self):
        """As a launcher would. A process may have been killed or have given up, but not crashed."""
        for name, processes in self.replicas.items():
            codes = {process.poll() for process in processes} - {None}
            signalled = {-number for number in (signal.SIGKILL, *STOP_SIGNALS)}
            assert codes <= {1, 75, *signalled}, f"{name} ended with {codes}"
            if codes:
                self.end(name)
                self.start(name)

    def wait(self, what, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                raise Hang(f"waited {PATIENCE} s for {what}")
            time.sleep(0.005)

    def await_training(self, count):
        """Waits until `count` replicas, and no others, have committed a step together."""
        since = time.time()

        def trained():
            self.restart_the_dead()
            self._read_events()
            fresh = [e for e in self.commits.values() if e["time"] > since]
            return sum(event["participants"] == count for event in fresh) == count

        self.wait(f"{count} replicas to train together", trained)

    def await_damage(self, name):
        """Until an audit names it. On a busy machine a missed heartbeat may heal it first."""

        def dealt_with():
            self.restart_the_dead()
            self._read_events()
            return name in self.mended

        self.wait(f"an audit to name {name}", dealt_with)
        self.flips_overwritten += not self.mended[name]

    def await_line(self, log, pattern):
        """Returns the function that waits until the log has one more match than it has now."""
        before = self._count(log, pattern)
        return lambda: self.wait(f"{log}: {pattern}", lambda: self._count(log, pattern) > before)

    def stalls(self, name):
        """How often one of its shards has said that another fell silent, which ends a replica."""
        logs = (f"{name}.{shard}" for shard in range(self.shards))
        return sum(self._count(log, r"lost shard \d+: no heartbeat") for log in logs)

    def await_share_of(self, size):
        """Waits until a member has so many samples while all train on a whole batch."""
        with (self.folder / "trace").open() as trace:
            trace.seek(0, os.SEEK_END)
            steps = collections.defaultdict(list)

            def has_one():
                for _, quorum, step, _, *samples in (
                    w for w in map(str.split, trace) if w[:1] == ["share"] and len(w) > 3
                ):
                    steps[quorum, step].append(len(samples))
                return any(
                    min(shares) <= size and (len(shares), sum(shares)) == (len(self.names), BATCH)
                    for shares in steps.values()
                )

            self.wait(f"a share of {size}", has_one)

    def _count(self, log, pattern):
        return len(re.findall(pattern, (self.folder / f"{log}.log").read_text()))

    def _read_events(self):
        for line in self.events:
            if not line.endswith(b"\n"):
                self.events.seek(-len(line), os.SEEK_CUR)
                return
            event = json.loads(line)
            if event["event"] == "commit":
                self.commits[event["replica"]] = event
            elif event["event"] == "damage":
                # A joiner may have copied the damage.
                names = re.search(r"the state of (.+?) differs", event["reason"])[1]
                for name in re.split(", | and ", names):
                    self.mended.setdefault(name, True)
            elif event["event"] == "heal":
                self.mended.setdefault(event["replica"], False)
            elif event["event"] == "non_finite":
                self.has_seen_nan = True
