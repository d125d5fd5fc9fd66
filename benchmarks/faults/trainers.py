"""One training loop, as each system has it written."""

import os
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import hosts
from journal import Journal

BATCH = 14


@dataclass(frozen=True)
class Work:
    """The default has 25 MiB of weights. With a `width` of 0 a step has nothing but its vote."""

    width: int = 1280
    compute: float = 2.0
    # Bytes that are only resident, and bytes that heal with the model.
    ballast: int = 0
    state: int = 0
    own_host: bool = False


@dataclass(frozen=True)
class System:
    name: str
    library: str
    keep_steps: bool = False
    logs_events: bool = False
    transport: str = "auto"
    lighthouse: str = "127.0.0.1:29510"
    # For torchft: a heartbeat timeout, and other timeouts to match, in place of its defaults.
    tuned_ms: int = 0


class Trainee:
    def __init__(self, work: Work, replica: int, folder: Path) -> None:
        torch.set_num_threads(1)
        self.work, self.replica = work, replica
        self.journal = Journal(folder / "journal")
        self.model = nn.Sequential(
            *(nn.Linear(work.width or 1, work.width or 1, False) for _ in range(4))
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)
        self.ballast = torch.ones(work.ballast, dtype=torch.uint8)
        self.state = torch.ones(work.state, dtype=torch.uint8)

    def compute(self, model: nn.Module) -> None:
        if self.work.compute:
            time.sleep(self.work.compute)
        if self.work.width:
            model(torch.randn(BATCH, self.work.width)).square().mean().backward()

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "state": self.state,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.state = saved["state"]


def on_stayline(trainee: Trainee, system: System) -> None:
    import stayline

    os.environ["STAYLINE_TRANSPORT"] = system.transport
    manager = stayline.Manager(
        lighthouse_addr=system.lighthouse,
        replica_id=str(trainee.replica),
        keep_steps=system.keep_steps,
        drain_on_sigterm=True,
    )
    model: nn.Module = trainee.model
    if trainee.work.width:
        model = stayline.DistributedDataParallel(manager, model)
        manager.register(model=model, optimizer=trainee.optimizer, state=trainee.state)
    began = time.monotonic()
    for step in manager.steps():
        with step:
            if step.contributes:
                if trainee.work.compute:
                    trainee.journal.note("share", trainee.replica, began)
                trainee.compute(model)
        if step.committed and trainee.work.width:
            trainee.optimizer.step()
        facts = (step.number, step.contributes, len(step.contributors))
        trainee.journal.note(
            "commit" if step.committed else "abort", trainee.replica, began, *facts
        )
        began = time.monotonic()


def on_torchft(trainee: Trainee, system: System) -> None:
    import torchft

    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    group: dict[str, timedelta] = {}
    tuning: dict[str, timedelta] = {}
    if system.tuned_ms:
        group["timeout"] = timedelta(seconds=trainee.work.compute + 1)
        tuning["heartbeat_interval"] = timedelta(milliseconds=system.tuned_ms / 5)
        tuning["timeout"] = tuning["connect_timeout"] = timedelta(seconds=5)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(**group),
        trainee.load_state_dict,
        trainee.state_dict,
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=f"http://{system.lighthouse}",
        replica_id=str(trainee.replica),
        init_sync=bool(trainee.work.width),
        **tuning,
    )

    def note_share(_: object) -> None:
        if manager._participating_replica_rank is not None and not manager._healing:
            trainee.journal.note("share", trainee.replica, began)

    while True:
        began = time.monotonic()
        manager.start_quorum()
        if trainee.work.compute:
            manager._quorum_future.add_done_callback(note_share)
        trainee.optimizer.zero_grad()
        trainee.compute(trainee.model)
        # The hook of its DistributedDataParallel fails an assertion when a peer dies.
        gradients: list[Tensor] = [p.grad for p in trainee.model.parameters() if p.grad is not None]
        for pending in [manager.allreduce(gradient) for gradient in gradients]:
            pending.wait()
        manager.wait_quorum()
        count = manager.num_participants()
        facts = (manager.current_step(), manager.is_participating(), count, BATCH * count)
        if (committed := manager.should_commit()) and gradients:
            trainee.optimizer.step()
        trainee.journal.note("commit" if committed else "abort", trainee.replica, began, *facts)


def under_torchrun(folder: Path) -> None:
    """With a checkpoint after every step, which is the best case."""
    trainee = Trainee(Work(), int(os.environ["RANK"]), folder)
    # The agent's store outlives a restart, and so do the addresses in it.
    agent = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], agent)
    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store=store, rank=trainee.replica, world_size=size)
    checkpoint, step = folder / "checkpoint", 0
    if checkpoint.exists():
        trainee.load_state_dict(saved := torch.load(checkpoint))
        step = saved["step"]
    model = nn.parallel.DistributedDataParallel(trainee.model)
    while True:
        trainee.journal.note("share", trainee.replica, began := time.monotonic())
        trainee.optimizer.zero_grad()
        trainee.compute(model)
        trainee.optimizer.step()
        if trainee.replica == 0:
            torch.save(trainee.state_dict() | {"step": step + 1}, folder / "partial")
            (folder / "partial").rename(checkpoint)
        trainee.journal.note("commit", trainee.replica, began, step, True, size, BATCH * size)
        step += 1


def train(system: System, work: Work, replica: int, folder: Path) -> None:
    log = os.open(folder / f"{replica}.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, sys.stderr.fileno())
    os.dup2(log, sys.stdout.fileno())
    if system.logs_events:
        os.environ["STAYLINE_EVENTS"] = str(folder / "events")
    if work.own_host:
        hosts.move_out()
    loop = on_stayline if system.library == "stayline" else on_torchft
    loop(Trainee(work, replica, folder), system)


if __name__ == "__main__":
    under_torchrun(Path(sys.argv[1]))
