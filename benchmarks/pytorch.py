"""Times the Python package beside PyTorch on Gloo: two ranks on one host, in turns."""

import copy
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import stayline

ROUNDS = 31
BATCH_SECONDS = 0.05
Call = Callable[[], object]


def seconds_per_call(call: Call, times: int, gloo: dist.ProcessGroup) -> float:
    """That of the slower rank."""
    dist.barrier(gloo)
    start = time.perf_counter()
    for _ in range(times):
        call()
    return stayline.all_reduce_item((time.perf_counter() - start) / times, "max", gloo)


def compare(
    name: str, ours: Call, theirs: Call, gloo: dist.ProcessGroup, turns: int = ROUNDS
) -> None:
    calls = ours, theirs
    for call in calls:
        seconds_per_call(call, 5, gloo)
    counts = [math.ceil(BATCH_SECONDS / seconds_per_call(call, 3, gloo)) for call in calls]
    rounds = [
        [seconds_per_call(call, count, gloo) for call, count in zip(calls, counts, strict=True)]
        for _ in range(turns)
    ]
    times = [f"{statistics.median(column) * 1e3:.3g} ms" for column in zip(*rounds, strict=True)]
    ratio = statistics.median(other / own for own, other in rounds)
    if dist.get_rank() == 0:
        print(f"| {name} | {' | '.join(times)} | {ratio:.3f} |", flush=True)


def compare_all_reduce(name: str, size: int, gloo: dist.ProcessGroup) -> None:
    for group in None, gloo:
        tensor = torch.ones(size // 4)
        dist.all_reduce(tensor, group=group)
        if not tensor.eq(dist.get_world_size()).all():
            raise RuntimeError(f"the sum is {tensor}")
    ours = partial(dist.all_reduce, tensor.zero_())
    compare(f"all_reduce, {name}", ours, partial(ours, group=gloo), gloo)


def tolerant_steps(name: str, module: nn.Module, inputs: Tensor) -> Iterator[None]:
    manager = stayline.Manager(job=name, min_replica_size=dist.get_world_size())
    model = stayline.DistributedDataParallel(manager, module)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    manager.register(model=model, optimizer=optimizer)
    for step in manager.steps():
        with step:
            model(inputs).square().mean().backward()
        if not step.committed:
            raise RuntimeError("a step failed") from step.reason
        optimizer.step()
        yield


def plain_steps(module: nn.Module, inputs: Tensor, gloo: dist.ProcessGroup) -> Iterator[None]:
    model = nn.parallel.DistributedDataParallel(module, process_group=gloo)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    while True:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        yield


def layers(width: int, depth: int) -> nn.Module:
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.ReLU())))


def compare_steps(width: int, depth: int, gloo: dist.ProcessGroup) -> None:
    module, inputs = layers(width, depth), torch.randn(32, width)
    name = f"DDP step, {sum(p.numel() for p in module.parameters()):,} parameters"
    ours = tolerant_steps(name, copy.deepcopy(module), inputs)
    compare(name, ours.__next__, plain_steps(module, inputs, gloo).__next__, gloo)


def loader_steps(name: str, module: nn.Module, inputs: Tensor, makes_up: bool) -> Iterator[None]:
    manager = stayline.Manager(job=f"{name} {makes_up}", min_replica_size=dist.get_world_size())
    model = stayline.DistributedDataParallel(manager, module)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = stayline.DataLoader(TensorDataset(inputs), global_batch=len(inputs))
    if not makes_up:
        loader._on_loss = stayline._core.LossPolicy.RETRY
    manager.register(model=model, optimizer=optimizer, loader=loader)
    for step in manager.steps():
        with step:
            for [batch] in loader:
                model(batch).square().mean().backward()
        optimizer.step()
        yield


def compare_making_up(width: int, depth: int, gloo: dist.ProcessGroup) -> None:
    module, inputs = layers(width, depth), torch.randn(64, width)
    name = f"step, {sum(p.numel() for p in module.parameters()):,} parameters"
    retries, makes_up = (
        loader_steps(name, copy.deepcopy(module), inputs, on) for on in (False, True)
    )
    # The difference is a percent or less, and a round's noise ten times that.
    compare(name, retries.__next__, makes_up.__next__, gloo, 10 * ROUNDS)


def main() -> None:
    """`stayline run --shards` supplies torchrun's variables, but here each process is a replica."""
    os.environ.update(STAYLINE_SHARDS="1", STAYLINE_REPLICA=f"rank-{os.environ['RANK']}")
    torch.set_num_threads(1)
    dist.init_process_group("stayline", timeout=timedelta(seconds=120))
    gloo = cast(dist.ProcessGroup, dist.new_group(backend="gloo"))
    if dist.get_rank() == 0:
        print(f"| PyTorch {torch.__version__} | Stayline | Gloo | Gloo / Stayline |")
        print("| --- | ---: | ---: | ---: |")
    compare_all_reduce("8 B", 8, gloo)
    compare_all_reduce("25 MiB", 25 << 20, gloo)
    compare_steps(64, 4, gloo)
    compare_steps(1768, 8, gloo)
    if dist.get_rank() == 0:
        print("\n| no fault | would retry | would make up | make up / retry |")
        print("| --- | ---: | ---: | ---: |")
    compare_making_up(64, 4, gloo)
    compare_making_up(1768, 8, gloo)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
