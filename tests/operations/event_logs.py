"""Event logs whose true figures are known, and `stayline report` on them.

As a program it writes a long one, for measuring: event_logs.py FILE STEPS FAULTS REPLICAS
"""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

from harness import PATIENCE, PROGRAMS

BEGIN = 1_800_000_000
CAUSES = ("SIGKILL", "SIGSEGV", "status 1: torch.OutOfMemoryError: CUDA out of memory")


class Log:
    """A launcher's log, written as a story. Each step takes a second."""

    def __init__(self, replicas="abc", job="story"):
        self.events, self.time, self.step, self.quorum = [], 0, 0, 0
        self.replicas, self.job = list(replicas), job
        self.run()

    def add(self, event, replica="", reason="", **fields):
        quorum = f"{self.quorum}-{self.quorum:016x}"
        line = {"time": BEGIN + self.time, "event": event, "replica": replica, "step": self.step}
        line |= {"quorum": quorum, "participants": 0} | ({"reason": reason} if reason else {})
        self.events.append(line | fields)
        return self

    def all(self, event, reason=""):
        for replica in self.members:
            self.add(event, replica, reason)
        return self

    def wait(self, seconds):
        self.time += seconds
        return self

    def run(self):
        self.members = list(self.replicas)
        return self.add("run", reason=self.job).all("start", "cold")

    def form(self):
        self.quorum += 1
        return self.all("quorum")

    def train(self, steps, logged_by=None):
        """All members log the first step and the last, and so many of them the others."""
        for i in range(steps):
            self.wait(1)
            for replica in self.members[: None if i in (0, steps - 1) else logged_by]:
                self.add("commit", replica)
            self.step += 1
        return self

    def die(self, replica, cause="SIGKILL"):
        self.members.remove(replica)
        return self.add("death", replica, cause).add("start", replica, "warm")

    def heal(self, replica, seconds):
        self.members.append(replica)
        return self.form().wait(seconds).add("heal", replica, "healed")

    def resume(self, step):
        self.step = step
        return self.form().all("heal", f"resumed from step {step}: FILE")

    def end(self, cause="finished", status=0):
        self.all("exit", "stopped" if status else "finished")
        return self.add("end", reason=cause, participants=status)

    def text(self, keep=lambda event: True):
        return "".join(json.dumps(event) + "\n" for event in self.events if keep(event))

    def write(self, path, **options):
        path.write_text(self.text(**options))
        return path


def long_run(steps, faults, replicas):
    """Each fault costs 0.5 s, and 0.25 s more for healing."""
    chance = random.Random(1)
    log = Log([f"replica-{i}" for i in range(replicas)]).wait(20).form()
    each = steps // (2 * faults + 1)
    for _ in range(faults):
        victim = chance.choice(log.members)
        log.train(each, 1).wait(0.5).die(victim, chance.choice(CAUSES)).all("abort", "peer lost")
        log.form().train(each, 1).add("checkpoint", log.members[0]).heal(victim, 0.25)
    return log.train(steps - log.step, 1).end()


def command(*arguments, **options):
    return subprocess.run(
        [PROGRAMS / "stayline", "report", *arguments],
        **{"capture_output": True, "text": True, "timeout": PATIENCE} | options,
    )


def figures(*logs):
    """What the page has been given to draw."""
    done = command(*logs, "-o", "-")
    assert done.returncode == 0, done.stderr
    run = json.loads(re.search('type="application/json">(.*)</script>', done.stdout)[1])
    assert abs(sum(run["spent"].values()) - run["wall"]) < 0.001
    assert min(run["spent"].values()) >= 0
    run["spent"] = {part: seconds for part, seconds in run["spent"].items() if seconds}
    run["incidents"].sort(key=lambda incident: incident["faults"][0]["time"])
    return run


if __name__ == "__main__":
    long_run(*map(int, sys.argv[2:])).write(Path(sys.argv[1]))
