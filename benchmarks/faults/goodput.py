"""Goodput under one schedule of kills, on each system. See docs/concepts/performance.md."""

import argparse
import itertools
import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fleet import LAUNCHED, launch
from journal import Entry
from readme_loop import Task
from trainers import System, Work

CALM_STEPS = 14
SYSTEMS = [
    LAUNCHED,
    System("torchft, tuned", "torchft", tuned_ms=250),
    System("torchrun", "torchrun"),
]
# For two replicas, so that each has a core.
REAL_COMPUTE = Task(width=512, global_batch=16384, sample_time=0)


def schedule(seed: int, seconds: float, count: int, replicas: int) -> list[tuple[float, int]]:
    """When to kill whom."""
    dice = random.Random(seed)
    return sorted((dice.uniform(0, seconds), dice.randrange(replicas)) for _ in range(count))


@dataclass
class Run:
    entries: list[Entry]
    kills: list[tuple[float, int]]
    start: float
    end: float
    step_time: float
    samples_in_a_step: int

    def curve(self) -> tuple[list[float], list[int]]:
        """The samples that the job has committed, by the time since the start."""
        steps: dict[int, Entry] = {}
        for entry in self.entries:
            if entry.kind == "commit":
                steps.setdefault(entry.step, entry)
        commits = sorted((entry.at, entry.samples) for entry in steps.values())
        before = sum(samples for at, samples in commits if at <= self.start)
        totals = itertools.accumulate(samples for _, samples in commits)
        return [at - self.start for at, _ in commits], [total - before for total in totals]

    def all_hardware(self) -> float:
        """Of a step that straddles an end of the run, a part counts."""
        seconds = self.end - self.start
        first, last = np.interp([0, seconds], *self.curve())
        return float(last - first) / self.samples_in_a_step * self.step_time / seconds

    def rejoin(self) -> str:
        """From a kill until that replica begins a step in which it has a share."""
        shares = [entry for entry in self.entries if entry.kind == "share"]
        times = [
            min(later) - at
            for at, victim in self.kills
            if (later := [e.at for e in shares if e.replica == victim and e.at > at])
        ]
        return f"{statistics.median(times):.1f} s" if times else "never"


def measure(
    system: System, work: Work | Task, size: int, every: float, options: argparse.Namespace
) -> Run:
    with launch(system, work, size, options.forked) as fleet:
        ends = []
        for _ in range(CALM_STEPS + 1):
            commits = fleet.await_commits(size, time.monotonic())
            ends.append((commits[0].step, statistics.mean(commit.at for commit in commits)))
        times = [(b - a) / (j - i) for (i, a), (j, b) in itertools.pairwise(ends)]
        # The first steps share the cores with what is still starting, which would flatter the rest.
        step_time = statistics.median(times[len(times) // 2 :])

        def wait_until(moment: float) -> None:
            while (left := moment - time.monotonic()) > 0:
                fleet.revive()
                time.sleep(min(left, 0.05))

        # The sleeps set the count, so that all systems get the same kills.
        count = round(
            options.seconds / every / (step_time if work is REAL_COMPUTE else Work().compute)
        )
        start = time.monotonic()
        kills: list[tuple[float, int]] = []
        for offset, victim in schedule(options.seed, options.seconds, count, size):
            wait_until(start + offset)
            # With two, the other must have healed, or the job would lose its state.
            if size == 2 and kills:
                fleet.await_commits(size, kills[-1][0] + step_time)
            kills.append((time.monotonic(), victim))
            fleet.signal(victim)
        end = max(start + options.seconds, time.monotonic())
        wait_until(end + 2 * step_time)
        run = Run(list(fleet.journal.read()), kills, start, end, step_time, commits[0].samples)
    # Real compute drifts with the machine, and most of these steps have had no fault.
    if work is REAL_COMPUTE:
        run.step_time = float(np.median(np.diff(run.curve()[0])))
    return run


def report(every: float, name: str, run: Run) -> None:
    figures = (
        f"{len(run.kills)} | {run.step_time:.2f} s | {run.all_hardware():.1%} | {run.rejoin()}"
    )
    print(f"| {every} steps | {name} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="of kills, for each row")
    parser.add_argument("--every", type=float, nargs="+", default=[6.7, 1.7], help="steps a kill")
    parser.add_argument("--only", type=int, nargs="+", help="these of the systems, from 0")
    parser.add_argument(
        "--forked", action="store_true", help="restart torchft with PyTorch imported"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("build/goodput.png"))
    options = parser.parse_args()

    print("| a kill every | system | kills | calm step | all hardware | rejoin, median |")
    print("| ---: | --- | ---: | ---: | ---: | ---: |")
    figure = Figure(figsize=(5 * len(options.every), 3.6), layout="constrained")
    panels = figure.subplots(1, len(options.every), sharey=True, squeeze=False)[0]
    for every, panel in zip(options.every, panels, strict=True):
        for system in [SYSTEMS[i] for i in options.only or range(len(SYSTEMS))]:
            run = measure(system, Task() if system is LAUNCHED else Work(), 8, every, options)
            report(every, system.name, run)
            panel.step(*run.curve(), where="post", label=system.name)
        panel.plot(
            [at - run.start for at, _ in run.kills], [0] * len(run.kills), "k|", label="kill"
        )
        panel.set(title=f"A kill every {every} steps", xlabel="seconds", xlim=(0, options.seconds))
        panel.set_ylim(bottom=-100)
    if not options.only:
        report(
            20, "Stayline, 2 replicas that compute", measure(LAUNCHED, REAL_COMPUTE, 2, 20, options)
        )
    panels[0].set_ylabel("committed samples")
    panels[0].legend(frameon=False)
    figure.savefig(options.plot, dpi=110)
    print(f"\nThe plot is {options.plot}.")


if __name__ == "__main__":
    main()
