"""One process of the jobs in job.py: trainer.py KIND FOLDER.

In a job with faults the last replica is killed in a backward pass, and the one before it freezes
later. The others wait for each to come back, so that all end with the result.
"""

import json
import os
import signal
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

import stayline

DEVICE = torch.device(os.environ.get("STAYLINE_TEST_DEVICE", "cuda"))
STEPS, BATCH, KILL_AT, FREEZE_AT = 16, 12, 3, 9
WORDS, LENGTH = 64, 16


class Transformer(nn.Module):
    def __init__(self, width=32, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(WORDS, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
            for _ in range(depth)
        )
        self.head = nn.Linear(width, WORDS)

    def forward(self, text):
        hidden = self.embedding(text[:, :-1])
        mask = hidden.new_full((LENGTH, LENGTH), -torch.inf).triu(1)
        for layer in self.layers:
            hidden = layer(hidden, mask)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


def texts():
    generator = torch.Generator().manual_seed(1)
    starts, strides = torch.randint(WORDS, (2, STEPS * BATCH, 1), generator=generator)
    return (starts + strides % 3 * torch.arange(LENGTH + 1)) % WORDS


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def weights_of(model):
    wholes = (getattr(p, "full_tensor", p.detach)() for p in model.parameters())
    return torch.cat([whole.detach().flatten().cpu() for whole in wholes])


def oracle():
    model = Transformer().to(DEVICE, torch.float64)
    optimizer = optimizer_of(model)
    for text in texts().split(BATCH):
        optimizer.zero_grad()
        model(text.to(DEVICE)).backward()
        optimizer.step()
    return weights_of(model)


class Faults:
    def __init__(self, folder):
        self.killed, self.frozen = folder / "killed", folder / "frozen"
        self.index, self.count = (
            int(os.environ[name]) for name in ("REPLICA_GROUP_ID", "NUM_REPLICA_GROUPS")
        )

    def strike(self, number):
        if os.environ.get("RANK", "0") != "0":
            return
        if (self.index, number) == (self.count - 1, KILL_AT) and not self.killed.exists():
            self.killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if (self.index, number) == (1, FREEZE_AT) and self.count > 2 and not self.frozen.exists():
            self.frozen.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)

    def await_return(self, manager, number, members):
        """For after a step that has committed without the victim."""
        if members < self.count and number in (KILL_AT + 1, FREEZE_AT + 1):
            if number > FREEZE_AT and self.index == 0:
                os.kill(int(self.frozen.read_text()), signal.SIGCONT)
            manager.await_change(120)


def train(kind, folder):
    manager = stayline.Manager(stayline.ProcessGroupBaby() if kind == "baby" else None)
    faults, model = Faults(folder), Transformer().double()
    middle = model.layers[0]
    if kind == "hsdp-torch":
        dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    if kind.startswith("hsdp"):
        stayline.hybrid_shard(manager, model, model.layers, device=DEVICE.type, bucket_cap_mb=0.05)
    else:
        model = stayline.DistributedDataParallel(manager, model, [DEVICE], bucket_cap_mb=0.05)

    def strike_in_backward(_module, _inputs, output):
        output.register_hook(lambda _: faults.strike(manager.current_step()))

    middle.register_forward_hook(strike_in_backward)
    optimizer = optimizer_of(model)
    loader = stayline.DataLoader(TensorDataset(texts()), global_batch=BATCH, shuffle=False)
    manager.register(model=model, optimizer=optimizer, loader=loader)
    for step in manager.steps(STEPS):
        with step:
            for [text] in loader:
                model(text.to(DEVICE)).backward()
        if step.committed:
            optimizer.step()
            faults.await_return(manager, step.number, len(step.members))
    manager.finish()
    torch.save(weights_of(model), folder / f"{faults.index}-{os.environ.get('RANK', 0)}.pt")


def train_locally(folder):
    manager, faults = stayline.Manager(), Faults(folder)
    model = Transformer().to(DEVICE, torch.float64)
    optimizer = optimizer_of(model)
    manager.register(model=model, optimizer=optimizer)
    with stayline.LocalSGD(manager, model, optimizer, sync_every=2) as syncs:
        while (number := syncs.step) < 2 * STEPS:
            if number % 2:
                faults.strike(number // 2)
            optimizer.zero_grad()
            model(texts().split(BATCH)[(number + faults.index) % STEPS].to(DEVICE)).backward()
            optimizer.step()
            if number % 2:
                faults.await_return(manager, number // 2, manager.num_participants())
    manager.finish()
    torch.save(weights_of(model), folder / f"{faults.index}-0.pt")


def time_steps(folder):
    """PyTorch's DDP and ours take turns in the same processes."""
    on_gpu, index = DEVICE.type == "cuda", int(os.environ["REPLICA_GROUP_ID"])
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=index, world_size=2)
    size = (512, 8) if on_gpu else (32, 2)
    text = texts()[: 128 if on_gpu else 8].to(DEVICE)
    theirs = nn.parallel.DistributedDataParallel(Transformer(*size).to(DEVICE))
    manager = stayline.Manager()
    ours = stayline.DistributedDataParallel(manager, Transformer(*size).to(DEVICE))
    their_optimizer, our_optimizer = optimizer_of(theirs), optimizer_of(ours)
    manager.register(model=ours, optimizer=our_optimizer)
    steps = manager.steps()

    def their_step():
        their_optimizer.zero_grad()
        theirs(text).backward()
        their_optimizer.step()

    def our_step():
        with next(steps) as step:
            ours(text).backward()
        if step.committed:
            our_optimizer.step()

    times = {"pytorch": [], "stayline": []}
    for _ in range(6):
        for found, one_step in zip(times.values(), (their_step, our_step), strict=True):
            start = time.perf_counter()
            for _ in range(5):
                one_step()
            if on_gpu:
                torch.cuda.synchronize()
            found.append((time.perf_counter() - start) / 5)
    manager.finish()
    dist.destroy_process_group()
    medians = {name: statistics.median(found[1:]) for name, found in times.items()}
    (folder / f"{index}.json").write_text(json.dumps(medians))


if __name__ == "__main__":
    kind, folder = sys.argv[1], Path(sys.argv[2])
    torch.set_num_threads(1)
    if os.environ.get("SHARES_ONE_GPU"):
        # NCCL lets ranks share a GPU if they seem to be on different machines.
        os.environ["NCCL_HOSTID"] = f"{os.environ['STAYLINE_REPLICA']}-{os.environ.get('RANK', 0)}"
        os.environ["LOCAL_RANK"] = "0"
    if kind == "speed":
        time_steps(folder)
    elif kind == "local":
        train_locally(folder)
    else:
        train(kind, folder)
