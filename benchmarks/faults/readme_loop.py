"""The README's loop with no option set, for `stayline run`; and the same training in one process.

Its argument is a folder, in which it finds its Task and leaves its journal and its last weights.
"""

import json
import os
import random
import sys
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import stayline
from journal import Journal


@dataclass(frozen=True)
class Task:
    """The default has 25 MiB of weights, and takes eight replicas 2 s a step."""

    width: int = 1280
    global_batch: int = 112
    # The sleep that stands in for each sample's compute.
    sample_time: float = 2 / 14
    # Replica 1 sleeps this many times as long, and hangs for good in this step.
    slowdown: float = 1
    hang_at: int = -1
    # Each batch's sleep is multiplied by a random number from 1 to this.
    spread: float = 1

    def write(self, folder: Path) -> None:
        (folder / "task").write_text(json.dumps(asdict(self)))

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer, TensorDataset]:
        torch.manual_seed(0)
        layers = (nn.Linear(self.width, self.width, bias=False) for _ in range(4))
        network = nn.Sequential(*layers)
        data = TensorDataset(torch.randn(4 * self.global_batch, self.width))
        return network, torch.optim.SGD(network.parameters(), 1.0), data


def loss_of(model: nn.Module, inputs: Tensor) -> Tensor:
    loss: Tensor = (model(inputs) - inputs).square().mean()
    return loss


def flat(network: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(network.parameters()).detach()


def check_weights(task: Task, folder: Path) -> None:
    """Each replica's must be those of one process, to a thousandth of how far they have moved."""
    results = [torch.load(path) for path in folder.glob("weights-*")]
    network, optimizer, data = task.build()
    start, batches = flat(network), data.tensors[0].split(task.global_batch)
    for step in range(results[0]["steps"]):
        optimizer.zero_grad()
        loss_of(network, batches[step % len(batches)]).backward()
        optimizer.step()
    expected = flat(network)
    error = max((r["weights"] - expected).norm() / (expected - start).norm() for r in results)
    if not error < 1e-3:
        raise RuntimeError(f"the weights are off by {error:.2g} of their change")


def train(folder: Path) -> None:
    torch.set_num_threads(1)
    task, stop = Task(**json.loads((folder / "task").read_text())), folder / "stop"
    replica, journal = int(os.environ["REPLICA_GROUP_ID"]), Journal(folder / "journal")
    journal.note("start", replica, time.monotonic())
    network, optimizer, data = task.build()
    manager = stayline.Manager()
    model = stayline.DistributedDataParallel(manager, network)
    loader = stayline.DataLoader(data, global_batch=task.global_batch, shuffle=False)
    manager.register(model=model, optimizer=optimizer, loader=loader)
    dice, sample_time = random.Random(), task.sample_time * (task.slowdown if replica == 1 else 1)

    began = time.monotonic()
    for step in manager.steps():
        if stop.exists() and step.number >= int(stop.read_text()):
            break
        with step:
            if step.contributes:
                journal.note("share", replica, began)
            if (replica, step.number) == (1, task.hang_at):
                threading.Event().wait()
            for [inputs] in loader:
                time.sleep(len(inputs) * sample_time * dice.uniform(1, task.spread))
                loss_of(model, inputs).backward()
        if step.committed:
            optimizer.step()
        facts = step.number, step.contributes, len(step.contributors), task.global_batch
        journal.note("commit" if step.committed else "abort", replica, began, *facts)
        began = time.monotonic()
    manager.finish()
    torch.save({"steps": step.number, "weights": flat(network)}, folder / f"weights-{replica}")


if __name__ == "__main__":
    train(Path(sys.argv[1]))
