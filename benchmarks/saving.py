"""What checkpoints and the memory tier cost training. See docs/concepts/performance.md."""

import argparse
import itertools
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import stayline

PROGRAM = "build/bin/stayline"
TENSORS = 16
SAVE_EVERY = 10
# The steps in which the audit is thorough, or the snapshots' memory is allocated.
WARM_UP = 20


def model_of(mib: int) -> torch.nn.Module:
    tensors = (torch.rand(mib * 2**18 // TENSORS) for _ in range(TENSORS))
    return torch.nn.ParameterList(tensors).requires_grad_(False)


def replica(mib: int, seconds: float, steps: int) -> None:
    """Prints, for each step, when it began and how much longer than its compute it took."""
    with stayline.Manager() as manager:
        manager.register(model=model_of(mib))
        print(f"pid {os.getpid()}")
        began = time.time()
        for step in manager.steps(steps):
            with step:
                start = time.perf_counter()
                time.sleep(seconds)
                slept = time.perf_counter() - start
            now = time.time()
            if step.is_leader:
                print("step", json.dumps([step.number, began, now - began - slept]))
            began = now


def launch(folder: str, arguments: list[object], *flags: object) -> subprocess.Popen[str]:
    command = [PROGRAM, "run", "--replicas=2", "--cold_restarts", *flags, "--"]
    command += [sys.executable, __file__, "--replica", json.dumps(arguments)]
    return subprocess.Popen(
        list(map(str, command)),
        env=os.environ | {"XDG_STATE_HOME": folder, "STAYLINE_EVENTS": f"{folder}/events"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def steps_in(output: str) -> list[list[float]]:
    return [json.loads(line) for line in re.findall(r"\] step (\[.*)", output)]


def own_saves(folder: str, mib: int, saves: int) -> tuple[list[float], list[float]]:
    """The pauses, and the times until each is durable."""
    flags = "--checkpoint_dir", f"{folder}/own", "--checkpoint_steps", SAVE_EVERY
    output, _ = launch(folder, [mib, 1, SAVE_EVERY * (saves + 1) - 1], *flags).communicate()
    extra = [step[2] for step in steps_in(output)]
    # What a save's step and the next two take more than those further from a save.
    usual = statistics.mean(x for i, x in enumerate(extra) if i > SAVE_EVERY and i % SAVE_EVERY > 2)
    pauses = [sum(extra[i : i + 3]) - 3 * usual for i in range(SAVE_EVERY, len(extra), SAVE_EVERY)]
    durable = re.findall(
        r"saved step \d*0 to .* in ([\d.]+) ms", Path(folder, "events").read_text()
    )
    return pauses, [float(ms) / 1000 for ms in durable]


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def other_saves(
    folder: str, mib: int, saves: int
) -> Iterator[tuple[str, list[float], list[float]]]:
    import torch.distributed.checkpoint as dcp

    state = model_of(mib).state_dict()

    def plain(path: Path) -> None:
        with path.open("wb", buffering=0) as file:
            for tensor in state.values():
                file.write(tensor.numpy())
        sync(path)

    def torch_save(path: Path) -> None:
        torch.save(state, path)
        sync(path)

    def async_save(path: Path) -> Any:
        return dcp.async_save(state, checkpoint_id=path, no_dist=True)

    ways: dict[str, Callable[[Path], Any]] = {
        "writing and syncing the bytes": plain,
        "`torch.save`, and a sync": torch_save,
        "`dcp.async_save`": async_save,
    }
    for name, save in ways.items():
        pauses, durable = [], []
        for _ in range(saves):
            with tempfile.TemporaryDirectory(dir=folder) as inner:
                start = time.perf_counter()
                future = save(Path(inner, "state"))
                pauses.append(time.perf_counter() - start)
                if future is not None:
                    future.result()
                durable.append(time.perf_counter() - start)
            time.sleep(1)
        yield name, pauses, durable


def saves_table(folder: str, options: argparse.Namespace) -> None:
    rows = [*other_saves(folder, options.mib, options.saves)]
    rows.append(("Stayline", *own_saves(folder, options.mib, options.saves)))
    print(f"| a save of {options.mib} MiB | pause | longest | durable | quickest | over plain |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    plain = statistics.median(rows[0][2])
    for name, pauses, durable in rows:
        seconds = statistics.median(durable)
        print(
            f"| {name} | {1000 * statistics.median(pauses):.1f} ms | {1000 * max(pauses):.1f} ms "
            f"| {seconds:.2f} s | {min(durable):.2f} s | {seconds / plain:.2f} |"
        )


def tier_table(folder: str, options: argparse.Namespace) -> None:
    print(
        "\n| state | a step | steps | time lost to the memory tier | processor time that it adds |"
    )
    print("| ---: | ---: | ---: | ---: | ---: |")
    for mib, seconds, steps in (1, 0.05, 1000), (options.mib, 1, options.long_steps):
        lost, used = [], []
        for count, flags in (steps, []), (WARM_UP + steps // 5, ["--no_snapshots"]):
            job = launch(folder, [mib, seconds, count], "--no_auto_save", *flags)
            lines, pids, samples = [], [], []
            for line in job.stdout or ():
                lines.append(line)
                pids += re.findall(r"\] pid (\d+)", line)
                if any(step[0] in (WARM_UP, count - 2) for step in steps_in(line)):
                    samples.append(processor_times(pids))
            job.wait()
            extra = [step[2] for step in steps_in("".join(lines))[WARM_UP:]]
            lost.append(statistics.mean(extra) / seconds)
            most = max(after - before for before, after in zip(*samples, strict=True))
            used.append(most / (count - 2 - WARM_UP) / seconds)
        figures = f"{lost[0] - lost[1]:.2%} | {used[0] - used[1]:.2%}"
        print(f"| {mib} MiB | {1000 * seconds:.0f} ms | {steps} | {figures} |", flush=True)


def processor_times(pids: list[str]) -> list[float]:
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return [(int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK") for fields in stats]


def loss_table(folder: str, options: argparse.Namespace) -> None:
    job = launch(folder, [1, 0.05, 10**9])
    pids: list[int] = []
    lost: list[int] = []
    reached, kill_at = 0, 40
    for line in job.stdout or ():
        pids += map(int, re.findall(r"\] pid (\d+)", line))
        for number, *_ in steps_in(line):
            if kill_at < 0 and len(pids) == 2 * len(lost) + 4:
                lost.append(reached - int(number))
                kill_at = reached + random.randrange(20, 40)
                if len(lost) == options.kills:
                    job.terminate()
            reached = int(number) + 1
            if reached == kill_at and len(lost) < options.kills:
                time.sleep(random.uniform(0, 0.05))
                # Neither is to see the other die.
                for how, pid in itertools.product([signal.SIGSTOP, signal.SIGKILL], pids[-2:]):
                    os.kill(pid, how)
                kill_at = -1
    job.wait()
    print("\n| all replicas are killed | steps lost | most |")
    print("| ---: | ---: | ---: |")
    print(f"| {len(lost)} times | {statistics.median(lost):g} | {max(lost)} |")


def main() -> None:
    tables = {"saves": saves_table, "tier": tier_table, "loss": loss_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--long_steps", type=int, default=300)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--replica", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.replica:
        return replica(*json.loads(options.replica))
    for name in options.tables:
        with tempfile.TemporaryDirectory() as folder:
            tables[name](folder, options)


if __name__ == "__main__":
    main()
