"""Trains a convolutional network on Fashion-MNIST, while replicas die and come back.

stayline run --replicas 3 --kill_every 10s -- python examples/pytorch/train.py
"""

import argparse
import gzip
import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import TensorDataset

import stayline

BATCH = 128
RATE = 0.005
WARM_UP = 50


def load(folder: Path, part: str) -> TensorDataset:
    def read(name: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)

    return TensorDataset(read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long())


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2), nn.GELU(), nn.Conv2d(16, 32, 3, stride=2), nn.GELU()),
        *(nn.Flatten(), nn.Linear(800, 128), nn.GELU(), nn.Linear(128, 10)),
    )


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> LambdaLR:
    """A warm-up, and then down to nothing. Unlike OneCycleLR it keeps its length out of its state,
    so a job that has finished can be run again for more steps."""
    return LambdaLR(optimizer, lambda step: min((step + 1) / WARM_UP, 1 - step / steps))


@dataclass
class Faults:
    """Faults to show what becomes of them; a real trainer has none of this. Each strikes the leader
    once, in the first step from the given one on that it can."""

    nan_at: float
    flip_at: float

    def maybe_spoil(self, step: stayline.Step, loss: Tensor) -> Tensor:
        if step.number < self.nan_at:
            return loss
        self.nan_at = math.inf
        return loss * math.nan if step.is_leader else loss

    def maybe_flip_a_bit(self, step: stayline.Step, model: nn.Module) -> None:
        # It takes three replicas to tell which is damaged.
        if step.number >= self.flip_at and len(step.contributors) >= 3:
            self.flip_at = math.inf
            if step.is_leader:
                next(model.parameters()).data.view(-1)[0].neg_()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default="fashion_mnist.pt")
    parser.add_argument("--nan_at", type=int, default=math.inf, help="spoil a gradient then")
    parser.add_argument("--flip_at", type=int, default=math.inf, help="flip a weight's bit then")
    args = parser.parse_args()
    faults = Faults(args.nan_at, args.flip_at)
    dtype = torch.float64 if args.float64 else torch.float32

    manager = stayline.Manager()
    model = stayline.DistributedDataParallel(manager, network().to(args.device, dtype))
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    scheduler = schedule(optimizer, args.steps)
    loader = stayline.DataLoader(load(args.data, "train"), global_batch=BATCH)
    manager.register(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)

    def predict(images: Tensor) -> Tensor:
        return torch.as_tensor(model(images.to(args.device, dtype) / 255))

    def count_correct(batch: list[Tensor]) -> dict[str, Tensor]:
        return {"correct": (predict(batch[0]).argmax(1).cpu() == batch[1]).sum()}

    test = load(args.data, "t10k")
    for step in manager.steps(args.steps):
        with step:
            for images, labels in loader:
                loss = functional.cross_entropy(predict(images), labels.to(args.device))
                faults.maybe_spoil(step, loss).backward()
        if not step.committed:
            continue
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        faults.maybe_flip_a_bit(step, model)
        if step.ends_epoch or step.number + 1 == args.steps:
            accuracy = manager.evaluate(count_correct, test, 500)["correct"] / len(test)
            if manager.is_leader:
                print(f"step {step.number + 1}: test accuracy {accuracy:.2%}", flush=True)

    manager.once(lambda: torch.save(model.module.state_dict(), args.out))
    manager.finish()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    print("weights", hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16])


if __name__ == "__main__":
    main()
