"""One of two replicas at the ends of a slow link, which benchmarks/slow_link.sh has set up."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from language_model import Transformer, read_text
from torch import Tensor

import stayline

TARGET_LOSS = 1.7
BATCH = 16
RATE = 0.002
SYNC_EVERY = 20
TRAIN, VALIDATION = read_text()
# Trains, and every SYNC_EVERY steps gives the model with the job's weights in it.
Method = Callable[[stayline.Manager, Transformer, Iterator[Tensor]], Iterator[Transformer]]


def ddp(
    manager: stayline.Manager, model: Transformer, batches: Iterator[Tensor]
) -> Iterator[Transformer]:
    # Small buckets let the link work during the backward pass.
    wrapped = stayline.DistributedDataParallel(manager, model, bucket_cap_mb=0.5)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    manager.register(model=model, optimizer=optimizer)
    for step in manager.steps():
        with step:
            wrapped(next(batches)).backward()
        if not step.committed:
            raise RuntimeError("a step failed") from step.reason
        optimizer.step()
        if (step.number + 1) % SYNC_EVERY == 0:
            yield model


def diloco(
    manager: stayline.Manager, model: Transformer, batches: Iterator[Tensor], streaming: bool
) -> Iterator[Transformer]:
    inner = torch.optim.AdamW(model.parameters(), RATE)
    outer = torch.optim.SGD(model.parameters(), 0.7, momentum=0.5, nesterov=True)
    manager.register(model=model, inner=inner)
    syncs = stayline.DiLoCo(
        manager,
        model.fragments() if streaming else [model],
        inner,
        outer,
        SYNC_EVERY,
        should_quantize=streaming,
        fragment_sync_delay=1 if streaming else 0,
        fragment_update_alpha=0.5 if streaming else 0,
    )
    with syncs:
        for batch in batches:
            inner.zero_grad()
            model(batch).backward()
            inner.step()
            if syncs.step % SYNC_EVERY == 0:
                with syncs.global_weights():
                    yield model


def bytes_sent() -> int:
    [line] = [line for line in Path("/proc/net/dev").read_text().splitlines() if "slow:" in line]
    return int(line.split()[9])


def time_to_loss(name: str, method: Method, rank: int) -> tuple[float, int, int]:
    """Seconds, steps and bytes. Validation is not timed, and all get the same loss from it."""
    draws = torch.Generator().manual_seed(rank)
    batches = (
        TRAIN[torch.randint(len(TRAIN), [BATCH], generator=draws)] for _ in itertools.count()
    )
    with stayline.Manager(job=name, min_replica_size=2, init_sync=False) as manager:
        rounds = method(manager, Transformer(width=128, depth=4), batches)
        seconds, steps, sent, loss = 0.0, 0, bytes_sent(), float("inf")
        while loss > TARGET_LOSS:
            start = time.perf_counter()
            model = next(rounds)
            seconds += time.perf_counter() - start
            steps += SYNC_EVERY
            with torch.no_grad():
                loss = model(VALIDATION).item()
    return seconds, steps, bytes_sent() - sent


def compare_all_reduces() -> tuple[int, list[str]]:
    """Returns this replica's rank, and a table."""
    times: dict[bool, list[float]] = {False: [], True: []}
    sizes = {}
    with stayline.Manager(job="all-reduce", min_replica_size=2) as manager:
        for quantized in [False, True] * 5:
            tensor = torch.randn((25 << 20) // 4)
            with manager.read_only_step() as step:
                step.all_reduce_item(0)
                start, sent = time.perf_counter(), bytes_sent()
                manager.allreduce(tensor, should_quantize=quantized).wait()
            if not step.committed:
                raise RuntimeError("an all-reduce failed") from step.reason
            times[quantized].append(time.perf_counter() - start)
            sizes[quantized] = (bytes_sent() - sent) / 2**20
    plain, small = (statistics.median(column) for column in times.values())
    many, few = sizes.values()
    return step.rank, [
        "| all-reduce of 25 MiB | plain | quantised | ratio |",
        "| --- | ---: | ---: | ---: |",
        f"| time | {plain:.2f} s | {small:.3f} s | {plain / small:.2f} |",
        f"| sent | {many:.1f} MiB | {few:.2f} MiB | {many / few:.2f} |",
    ]


def main() -> None:
    torch.set_num_threads(1)
    rank, lines = compare_all_reduces()
    methods: dict[str, Method] = {
        "DDP": ddp,
        "DiLoCo": partial(diloco, streaming=False),
        "quantised Streaming DiLoCo": partial(diloco, streaming=True),
    }
    results = {name: time_to_loss(name, method, rank) for name, method in methods.items()}
    lines += ["", f"| to a loss of {TARGET_LOSS} | time | steps | sent | DDP's time / this |"]
    lines += ["| --- | ---: | ---: | ---: | ---: |"]
    for name, (seconds, steps, sent) in results.items():
        gain = results["DDP"][0] / seconds
        lines += [f"| {name} | {seconds:.1f} s | {steps} | {sent / 2**20:.0f} MiB | {gain:.2f} |"]
    if rank == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
