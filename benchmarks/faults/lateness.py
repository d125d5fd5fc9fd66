"""What a replica that hangs or crawls costs the others. See docs/concepts/performance.md."""

import argparse
import itertools
import multiprocessing
import statistics
import time
from dataclasses import replace

from fleet import LAUNCHED, PATIENCE, Fleet, launch
from journal import Entry
from readme_loop import Task

REPLICAS = 3
# An even share takes 50 ms.
TASK = Task(width=64, global_batch=90, sample_time=0.05 / 30)


def commits_until(fleet: Fleet, step: int) -> list[Entry]:
    """Those of replica 0, once it has got there."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        commits = [e for e in fleet.journal.read() if (e.kind, e.replica) == ("commit", 0)]
        if commits[-1].step >= step:
            return commits
        time.sleep(0.5)
    raise TimeoutError(f"the job does not get to step {step}")


def hang() -> str:
    with launch(LAUNCHED, replace(TASK, hang_at=100), REPLICAS) as fleet:
        commits = commits_until(fleet, 120)
    return f"{max(b.at - a.at for a, b in itertools.pairwise(commits[10:])):.2f} s"


def straggler() -> str:
    """The ideal split adds only sleep to an undisturbed run, which is measured too."""
    steps, times = 300, []
    for slowdown in 1, 4:
        with launch(LAUNCHED, replace(TASK, slowdown=slowdown), REPLICAS) as fleet:
            commits = commits_until(fleet, steps)
        times.append(commits[steps].at - commits[0].at)
    sleep = steps * TASK.global_batch * TASK.sample_time
    ideal = times[0] - sleep / REPLICAS + sleep / (REPLICAS - 1 + 1 / 4)
    return f"{ideal / times[1]:.1%}"


def spin() -> None:
    while True:
        pass


def noise(minutes: float, busy: int) -> str:
    load = [multiprocessing.Process(target=spin, daemon=True) for _ in range(busy)]
    with launch(LAUNCHED, replace(TASK, sample_time=0.3 / 30, spread=3), REPLICAS) as fleet:
        begun = time.monotonic()
        for process in load:
            process.start()
        time.sleep(60 * minutes)
        for process in load:
            process.kill()
        left_out = (fleet.folder / "coordinator.log").read_text().count(" is left out")
        commits = [commit for commit in commits_until(fleet, 0) if commit.at > begun]
    step = statistics.median(b.at - a.at for a, b in itertools.pairwise(commits))
    short = sum(commit.contributors < REPLICAS for commit in commits)
    return f"{left_out}; {short} of {len(commits)} steps of {step:.2f} s lacked one"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="of the run with no fault")
    parser.add_argument(
        "--busy", type=int, default=multiprocessing.cpu_count(), help="loops beside that run"
    )
    parser.add_argument("--only", choices=["faults", "noise"], help="that part alone")
    options = parser.parse_args()
    print("| measure | result |\n| --- | --- |")
    if options.only != "noise":
        print(f"| the stall when a training thread hangs | {hang()} |", flush=True)
        print(f"| one of 3 is 4x slower: throughput over the ideal split's | {straggler()} |")
    if options.only != "faults":
        left_out = noise(options.minutes, options.busy)
        print(f"| left out in {options.minutes:g} minutes with no fault | {left_out} |")


if __name__ == "__main__":
    main()
