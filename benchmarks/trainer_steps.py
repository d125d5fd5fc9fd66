"""Times an undisturbed step of each trainer under Stayline, beside its own DDP on Gloo.

Each side is two processes on this host, with one thread each. Both sides are up at once and take
turns step by step, so that a change in the machine's speed meets both.
"""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

import accelerate
import lightning.pytorch as pl
import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader

import stayline.accelerate
import stayline.lightning
import stayline.transformers

BATCH, TOKENS, WORDS = 8, 64, 512
# The width and the depth of a GPT-2, the steps to leave out, and those to time. A small state is
# audited whole in its first 100 steps.
SIZES = (32, 1, 110, 200), (256, 4, 10, 100)

Samples = list[dict[str, Tensor]]
Tick = Callable[..., None]


def with_lightning(model: nn.Module, samples: Samples, tick: Tick, ours: bool) -> None:
    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: dict[str, Tensor]) -> Any:
            tick()
            self.log("loss", loss := self.model(**batch).loss)
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    trainer = pl.Trainer(
        strategy="stayline" if ours else "ddp",
        accelerator="cpu",
        devices=1 if ours else 2,
        max_epochs=1,
        logger=pl.loggers.CSVLogger("."),
        enable_checkpointing=False,
    )
    trainer.fit(Module(), DataLoader[Any](samples, BATCH, shuffle=True))  # type: ignore[arg-type]


def with_transformers(model: nn.Module, samples: Samples, tick: Tick, ours: bool) -> None:
    model.register_forward_pre_hook(tick)
    arguments = transformers.TrainingArguments(
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        save_strategy="no",
        use_cpu=True,
        ddp_backend=None if ours else "gloo",
        ddp_find_unused_parameters=False,
    )
    kind = stayline.transformers.Trainer if ours else transformers.Trainer
    kind(model, arguments, train_dataset=samples).train()


def with_accelerate(model: nn.Module, samples: Samples, tick: Tick, ours: bool) -> None:
    accelerator = (stayline.accelerate if ours else accelerate).Accelerator(cpu=True)
    loader = DataLoader[Any](samples, BATCH, shuffle=True)  # type: ignore[arg-type]
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        tick()
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    if ours:
        accelerator.end_training()


TRAINERS = {
    "Lightning": with_lightning,
    "Transformers": with_transformers,
    "Accelerate": with_accelerate,
}


def measure(name: str, size: tuple[int, ...], ours: bool, referee: Connection) -> None:
    width, depth, *steps = size
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "n_positions": TOKENS, "n_embd": width, "n_layer": depth}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_dict(sizes | {"n_head": 4}))
    samples = [
        {"input_ids": row, "labels": row}
        for row in torch.randint(WORDS, [2 * BATCH * sum(steps), TOKENS])
    ]
    row, resumed = f"{name} | {model.num_parameters():,}", time.perf_counter()

    def tick(*_: object) -> None:
        nonlocal resumed
        referee.send((row, time.perf_counter() - resumed))
        referee.recv()
        resumed = time.perf_counter()

    TRAINERS[name](model, samples, tick, ours)


def start(
    stack: contextlib.ExitStack, side: str
) -> tuple[subprocess.Popen[bytes], list[Connection]]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    listener = stack.enter_context(Listener(str(folder / "referee"), backlog=2))
    layout = (
        ["--replicas=2", "--min_replicas=2"] if side == "ours" else ["--replicas=1", "--shards=2"]
    )
    launcher = Path(stayline._core.__file__).with_name("_bin") / "stayline"
    process = subprocess.Popen(
        [launcher, "run", "--cold_restarts", *layout, "--", sys.executable, __file__, side],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        stdout=stack.enter_context((folder / "log").open("w")),
        stderr=subprocess.STDOUT,
    )
    stack.callback(process.terminate)
    stack.push(lambda failed, *_: print((folder / "log").read_text()) if failed else None)
    return process, [listener.accept(), listener.accept()]


def take_step(workers: list[Connection]) -> tuple[str, float]:
    """The time is that of the slower process."""
    for worker in workers:
        worker.send(None)
    row, seconds = max(worker.recv() for worker in workers)
    return row, seconds


def compare() -> None:
    print("| trainer | parameters | Stayline | its DDP on Gloo | Stayline / Gloo |")
    print("| --- | ---: | ---: | ---: | ---: |")
    with contextlib.ExitStack() as stack:
        started = start(stack, "ours"), start(stack, "theirs")
        sides = [workers for _, workers in started]
        for *_, warm_up, steps in SIZES * len(TRAINERS):
            turns = [[take_step(side) for side in sides] for _ in range(warm_up + steps)]
            pairs = [(own * 1e3, other * 1e3) for (_, own), (_, other) in turns[warm_up:]]
            own, other = map(statistics.mean, zip(*pairs, strict=True))
            row = turns[-1][0][0]
            print(f"| {row} | {own:.1f} ms | {other:.1f} ms | {own / other:.3f} |", flush=True)
        for worker in itertools.chain(*sides):
            worker.send(None)
        if any(process.wait(60) for process, _ in started):
            sys.exit("a side has failed")


def run_side(side: str) -> None:
    with Client("referee") as referee:
        referee.recv()
        for name, size in itertools.product(TRAINERS, SIZES):
            measure(name, size, side == "ours", referee)


if __name__ == "__main__":
    run_side(sys.argv[1]) if sys.argv[1:] else compare()
