"""Goodput under one schedule of kills, on each system. docs/performance.md gives the method."""

import argparse
import itertools
import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from fleet import launch
from journal import Entry
from trainers import BATCH, System, Work

REPLICAS = 8
WORK = Work()
CALM_STEPS = 5
SYSTEMS = [
    System("Stayline, keep_steps", "stayline", keep_steps=True),
    System("Stayline", "stayline"),
    System("torchft, tuned", "torchft", tuned_ms=250),
    System("torchft", "torchft"),
    System("torchrun", "torchrun"),
]


def schedule(seed: int, seconds: float, every: float) -> list[tuple[float, int]]:
    """When to kill whom."""
    dice = random.Random(seed)
    count = round(seconds / (every * WORK.compute))
    return sorted((dice.uniform(0, seconds), dice.randrange(REPLICAS)) for _ in range(count))


@dataclass
class Run:
    entries: list[Entry]
    kills: list[tuple[float, int]]
    start: float
    end: float
    step_time: float

    def within(self, begin: float, end: float) -> float:
        return max(min(end, self.end) - max(begin, self.start), 0)

    def shares(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == "commit" and entry.contributes]

    def committed(self) -> float:
        """In shares. Of a step that straddles an end of the run, a part counts."""
        return sum(self.within(e.began, e.at) / (e.at - e.began) for e in self.shares())

    def lives(self) -> list[tuple[int, float, float]]:
        """Each replica's spans from its first contributing step to its death. A process that was
        not killed, and has a successor, died at the first kill after it was last heard of."""
        first: dict[int, Entry] = {}
        last: dict[int, float] = {}
        for entry in self.entries:
            if entry.kind == "share":
                first.setdefault(entry.pid, entry)
            last[entry.pid] = entry.at
        lives = []
        for pid, entry in first.items():
            own = (at for at, victim in self.kills if victim == entry.replica and at > entry.began)
            death = next(own, self.end)
            if any(e.replica == entry.replica and last[pid] < e.at < death for e in self.entries):
                death = next((at for at, _ in self.kills if last[pid] < at < death), last[pid])
            lives.append((entry.replica, entry.began, death))
        return lives

    def row(self) -> str:
        lives = self.lives()
        up = sum(self.within(birth, death) for _, birth, death in lives)
        useful = self.committed() * self.step_time
        rejoins = [
            min(births) - death
            for replica, _, death in lives
            if (births := [b for r, b, _ in lives if r == replica and b > death])
        ]
        rejoin = f"{statistics.median(rejoins):.1f} s" if rejoins else "never"
        of_all = useful / (REPLICAS * (self.end - self.start))
        return f"{self.step_time:.2f} s | {useful / up:.1%} | {of_all:.1%} | {rejoin}"

    def curve(self) -> tuple[list[float], list[int]]:
        times = sorted(e.at - self.start for e in self.shares() if self.start < e.at <= self.end)
        samples = [BATCH * count for count in range(len(times) + 1)]
        return [0, *times, self.end - self.start], [*samples, samples[-1]]


def measure(system: System, seconds: float, plan: list[tuple[float, int]], forked: bool) -> Run:
    with launch(system, WORK, REPLICAS, forked) as fleet:
        ends = []
        for _ in range(CALM_STEPS + 1):
            commits = fleet.await_commits(REPLICAS, time.monotonic())
            ends.append(statistics.mean(commit.at for commit in commits))
        step_time = statistics.median(b - a for a, b in itertools.pairwise(ends))

        def wait_until(moment: float) -> None:
            while (left := moment - time.monotonic()) > 0:
                fleet.revive()
                time.sleep(min(left, 0.05))

        start, kills = time.monotonic(), []
        for offset, victim in plan:
            wait_until(start + offset)
            ended = range(REPLICAS) if system.library == "torchrun" else [victim]
            kills += [(time.monotonic(), replica) for replica in ended]
            fleet.signal(victim)
        wait_until(start + seconds + 2 * step_time)
        return Run(fleet.journal.read(), kills, start, start + seconds, step_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="of kills, for each row")
    parser.add_argument("--every", type=float, nargs="+", default=[6.7, 1.7], help="steps a kill")
    parser.add_argument("--only", type=int, nargs="+", help="these of the systems, from 0")
    parser.add_argument("--forked", action="store_true", help="restart with PyTorch imported")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("build/goodput.png"))
    options = parser.parse_args()

    print("| a kill every | system | calm step | goodput | over all 8 | rejoin, median |")
    print("| ---: | --- | ---: | ---: | ---: | ---: |")
    figure = Figure(figsize=(5 * len(options.every), 3.6), layout="constrained")
    panels = figure.subplots(1, len(options.every), sharey=True, squeeze=False)[0]
    for every, panel in zip(options.every, panels, strict=True):
        plan = schedule(options.seed, options.seconds, every)
        for system in [SYSTEMS[i] for i in options.only or range(len(SYSTEMS))]:
            run = measure(system, options.seconds, plan, options.forked)
            print(f"| {every} steps | {system.name} | {run.row()} |", flush=True)
            panel.step(*run.curve(), where="post", label=system.name)
        panel.plot([at for at, _ in plan], [0] * len(plan), "k|", label="kill")
        panel.set(title=f"A kill every {every} steps", xlabel="seconds")
    panels[0].set_ylabel("committed samples")
    panels[0].legend(frameon=False)
    figure.savefig(options.plot, dpi=110)
    print(f"\nThe plot is {options.plot}.")


if __name__ == "__main__":
    main()
