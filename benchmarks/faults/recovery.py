"""What a step, a death, a lost host and a join cost. See docs/concepts/performance.md."""

import argparse
import json
import math
import random
import re
import signal
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import hosts
from fleet import PATIENCE, PROGRAMS, Fleet, launch
from trainers import System, Work

STAYLINE = System("Stayline", "stayline")
KEEPING = System("Stayline, keep_steps", "stayline", keep_steps=True, logs_events=True)
TUNED = System("torchft, tuned", "torchft", tuned_ms=100)
TORCHFT = System("torchft", "torchft")
LIGHT = Work(width=4, compute=0.001)
COMPUTING = Work(width=4, compute=0.2)
GIB = 2**30


class Outage(NamedTuple):
    """From a fault until the last survivor has its next group, and has made its next commit."""

    group: float
    commit: float


Fault = Callable[[Fleet, int], None]


def kill(fleet: Fleet, replica: int) -> None:
    fleet.signal(replica, signal.SIGKILL)


def freeze(fleet: Fleet, replica: int) -> None:
    fleet.signal(replica, signal.SIGSTOP)


def partition(fleet: Fleet, replica: int) -> None:
    hosts.cut_off(fleet.pid(replica))


def row(measure: str, system: System, result: str) -> None:
    print(f"| {measure} | {system.name} | {result} |", flush=True)


def quantile(values: list[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def spread(seconds: list[float]) -> str:
    median, worst = statistics.median(seconds) * 1e3, max(seconds) * 1e3
    tail = (
        f"99th percentile {quantile(seconds, 0.99) * 1e3:,.1f} ms, " if len(seconds) >= 100 else ""
    )
    return f"median {median:,.1f} ms, {tail}slowest of {len(seconds)} {worst:,.1f} ms"


def step_cost() -> None:
    # The launcher reads an event for each step, which a replica writes only if it has its pipe.
    for how, prefix in ("", ["env", "-u", "STAYLINE_LAUNCHER_PIPE"]), (", under stayline run", []):
        launcher = [str(PROGRAMS / "stayline"), "run", "--replicas", "2", "--"]
        command = [*launcher, *prefix, str(PROGRAMS / "steps_benchmark")]
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, timeout=120)
        cost = max(map(float, re.findall(r"seconds (\S+)", output)))
        row(f"an empty step, C++{how}", STAYLINE, f"{cost * 1e6:.1f} µs")
    for system in STAYLINE, TORCHFT:
        with launch(system, Work(width=0, compute=0), 2, forked=True) as fleet:
            time.sleep(1)
            steps = [e.at - e.began for e in fleet.journal.read() if e.contributors == 2]
        row("an empty step, Python", system, f"{statistics.median(steps) * 1e6:,.1f} µs")


def strike(fleet: Fleet, count: int, fault: Fault, victim: Work | None = None) -> list[Outage]:
    dice, found = random.Random(0), []
    for _ in range(count):
        target = dice.randrange(fleet.size)
        fleet.assemble()
        if victim is not None:
            fleet.end(target)
            fleet.await_commits(fleet.size - 1, time.monotonic())
            fleet.start(target, victim)
            fleet.assemble()
        time.sleep(dice.uniform(0, 0.25))  # So as not to be in phase with steps or heartbeats.
        begun, clock = time.monotonic(), time.time()
        fault(fleet, target)
        commits = fleet.await_commits(fleet.size - 1, begun)
        groups = [e["time"] - clock for e in fleet.events("quorum") if e["time"] > clock]
        group = max(groups) if fleet.system.logs_events else math.nan
        found.append(Outage(group, max(e.at for e in commits) - begun))
        fleet.end(target)
    return found


def to_commit(what: str, fault: Fault, counts: dict[System, int]) -> None:
    for system, count in counts.items():
        with launch(system, LIGHT, 8, forked=True) as fleet:
            try:
                result = spread([outage.commit for outage in strike(fleet, count, fault)])
            except TimeoutError as error:
                result = f"after {PATIENCE} s, {error}"
        row(f"{what} to the next commit, 8 replicas", system, result)


def deaths() -> None:
    for size in 3, 8:
        with launch(KEEPING, COMPUTING, size, forked=True) as fleet:
            for count, victim in (100, None), (5, replace(COMPUTING, ballast=4 * 10**9)):
                found = [outage.group for outage in strike(fleet, count, kill, victim)]
                what = f"SIGKILL to the next group, {size} replicas{', 4 GB' if victim else ''}"
                row(what, KEEPING, spread(found))
    to_commit("SIGKILL", kill, {STAYLINE: 20, TUNED: 10, TORCHFT: 3})


def freezes() -> None:
    hosts.prepare()
    system = replace(KEEPING, lighthouse=f"{hosts.HOME}:29510")
    with launch(system, COMPUTING, 8, forked=True) as fleet:
        for fault, victim in (freeze, None), (partition, replace(COMPUTING, own_host=True)):
            found = [outage.group for outage in strike(fleet, 20, fault, victim)]
            row(f"a {fault.__name__} to the next group, 8 replicas", system, spread(found))
    to_commit("a freeze", freeze, {STAYLINE: 10, TUNED: 3, TORCHFT: 1})


def planned_changes() -> None:
    with launch(STAYLINE, LIGHT, 8, forked=True) as fleet:
        begun = time.monotonic()
        for leaver in range(fleet.size):
            fleet.signal(leaver, signal.SIGTERM)
            fleet.replicas[leaver].join()
            fleet.assemble()
        retried = {e.step for e in fleet.journal.read() if e.kind == "abort" and e.at > begun}
    row("8 leaves and 8 joins", STAYLINE, f"{len(retried)} steps retried")


def kib(pid: int, field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def join(system: System, work: Work, rounds: int) -> tuple[float, float]:
    """Returns the source's longest step while a replica joins it, and the MiB that it adds."""
    stalls, added = [], []
    with launch(system, work, 1, forked=True) as fleet:
        source = fleet.pid(0)
        for _ in range(rounds):
            Path(f"/proc/{source}/clear_refs").write_text("5")  # Resets the peak.
            before, begun = kib(source, "VmRSS"), time.monotonic()
            fleet.start(1)
            fleet.await_commits(2, begun)
            steps = [e for e in fleet.journal.read() if e.replica == 0 and e.at > begun]
            stalls.append(max(e.at - e.began for e in steps))
            added.append((kib(source, "VmHWM") - before) / 1024)
            fleet.end(1)
            fleet.await_commits(1, time.monotonic())
    return statistics.median(stalls), max(added)


def iperf() -> float:
    """Bytes a second."""
    place = ["127.0.0.1", "--port", "29520"]
    server = ["timeout", "30", "iperf3", "--server", "--one-off", "--forceflush", "--bind", *place]
    with subprocess.Popen(server, stdout=subprocess.PIPE) as listening:
        assert listening.stdout is not None
        listening.stdout.readline()
        report = subprocess.check_output(["iperf3", "--json", "--bytes", "4G", "--client", *place])
        listening.communicate()
    return float(json.loads(report)["end"]["sum_received"]["bits_per_second"]) / 8


def healing() -> None:
    work = replace(LIGHT, state=GIB)
    over_tcp = replace(STAYLINE, name="Stayline over TCP", transport="tcp")
    for system in STAYLINE, over_tcp, replace(TUNED, tuned_ms=1000):
        stall, added = join(system, work, 5)
        row(
            "healing 1 GiB", system, f"{GIB / stall / 1e9:.2f} GB/s; {added:,.0f} MiB at the source"
        )
    row("the same link", System("iperf3", ""), f"{iperf() / 1e9:.2f} GB/s")
    for compute in 0.1, 1:
        stall, _ = join(STAYLINE, replace(work, compute=compute), 5)
        row(f"the step that heals it, with {compute} s of compute", STAYLINE, f"{stall:.3f} s")


def main() -> None:
    parts = {f.__name__: f for f in (step_cost, deaths, freezes, planned_changes, healing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    chosen = parser.parse_args().only
    print("| measure | system | result |\n| --- | --- | --- |")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
