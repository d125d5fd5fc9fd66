"""How long a Python replica is away after a SIGKILL, under `stayline run`, warm and cold.

Run by itself this starts the launcher on its own file, and kills the replicas in turn. Under the
launcher it is the trainer, which prints when it gets to each stage.
"""

import argparse
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import Any

STAGES = ("script starts", "imports done", "asks to join", "first commit")


def reach(stage: str) -> None:
    os.write(1, f"{stage} at {time.monotonic()} in {os.getpid()}\n".encode())


def train(step_seconds: float) -> None:
    reach("script starts")
    import torch
    from torch import nn
    from torch.utils.data import TensorDataset

    import stayline
    from stayline import _core

    reach("imports done")
    start_step = _core.Manager.start_step

    # It is this call that sends `ready`, once the package has taken its inventory.
    def start_first_step(core: _core.Manager) -> Any:
        _core.Manager.start_step = start_step  # type: ignore[method-assign]
        reach("asks to join")
        return start_step(core)

    _core.Manager.start_step = start_first_step  # type: ignore[method-assign, assignment]
    manager = stayline.Manager()
    network = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
    model = stayline.DistributedDataParallel(manager, network)
    optimizer = torch.optim.AdamW(model.parameters())
    samples = TensorDataset(torch.linspace(0, 1, 1 << 18).view(-1, 64))
    loader = stayline.DataLoader(samples, global_batch=64)
    manager.register(model=model, optimizer=optimizer, loader=loader)
    first = True
    for step in manager.steps():
        with step:
            for (inputs,) in loader:
                time.sleep(step_seconds)
                model(inputs).square().mean().backward()
        if step.committed:
            optimizer.step()
            if first:
                reach("first commit")
            first = False


def await_lines(lines: Iterable[str], pattern: str) -> re.Match[str]:
    for line in lines:
        if match := re.search(pattern, line):
            return match
    sys.exit("the launcher has ended")


def measure(warm: bool, replicas: int, kills: int, step_seconds: float) -> list[list[float]]:
    """For each kill, the seconds from it to each stage."""
    flags = [f"--replicas={replicas}", "--no_drain_on_sigterm", "--no_auto_save"]
    flags += ["--heartbeat_timeout_ms=8000", *([] if warm else ["--cold_restarts"])]
    trainer = [sys.executable, __file__, "--train", f"--step_seconds={step_seconds}"]
    command = ["build/bin/stayline", "run", *flags, "--", *trainer]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as launcher:
        assert launcher.stdout is not None
        try:
            pattern = r"first commit at \S+ in (\d+)|restarts are warm"
            first = [await_lines(launcher.stdout, pattern)[1] for _ in range(replicas + warm)]
            pids = [int(pid) for pid in first if pid]
            times = []
            for _ in range(kills):
                time.sleep(1)
                killed_at = time.monotonic()
                os.kill(pids.pop(0), signal.SIGKILL)
                reached = [await_lines(launcher.stdout, rf"{s} at (\S+) in (\d+)") for s in STAGES]
                times.append([float(match[1]) - killed_at for match in reached])
                pids.append(int(reached[0][2]))
            return times
        finally:
            launcher.terminate()
            launcher.stdout.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=3)
    parser.add_argument("--warm_kills", type=int, default=20)
    parser.add_argument("--cold_kills", type=int, default=4)
    parser.add_argument("--step_seconds", type=float, default=0.1, help="slept in each step")
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        return train(args.step_seconds)
    print("From the kill, the median and in brackets the longest.\n")
    print(f"| restart | kills | {' | '.join(STAGES)} |")
    print("| --- | ---: |" + " ---: |" * len(STAGES))
    for name, kills in (("warm", args.warm_kills), ("cold", args.cold_kills)):
        if kills > 0:
            stages = zip(
                *measure(name == "warm", args.replicas, kills, args.step_seconds), strict=True
            )
            cells = (f"{statistics.median(times):.2f} s ({max(times):.2f})" for times in stages)
            print(f"| {name} | {kills} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
