"""Times the state audit, as a share of the training steps of benchmarks/pytorch.py.

The audit begins by asking for each registered state, in the order of the names. So it takes at most
the time from the first of those calls to the end of the vote, on the replica that comes last.
"""

import time

import torch
from torch import nn

import stayline

# Past the first steps, in which a small state is hashed whole.
WARM_UP_SECONDS = 5
SECONDS = 30


class Stopwatch:
    def __init__(self) -> None:
        self.started: float | None = None

    def state_dict(self) -> dict[str, object]:
        self.started = time.perf_counter()
        return {}

    def load_state_dict(self, _: object) -> None:
        pass


def measure(width: int, depth: int) -> None:
    module = nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.ReLU())))
    name = f"{sum(p.numel() for p in module.parameters()):,}"
    manager = stayline.Manager(job=name, min_replica_size=2)
    model = stayline.DistributedDataParallel(manager, module)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    stopwatch, inputs = Stopwatch(), torch.randn(32, width)
    manager.register(a_stopwatch=stopwatch, model=model, optimizer=optimizer)

    def train(seconds: float) -> tuple[list[float], float]:
        """The audit's time in each step, and the time of all steps."""
        audits: list[float] = []
        begun, elapsed = time.perf_counter(), 0.0
        for step in manager.steps():
            with step:
                model(inputs).square().mean().backward()
                if len(audits) % 16 == 0:
                    elapsed = step.all_reduce_item(time.perf_counter() - begun, "max")
                stopwatch.started = None
            audits.append(time.perf_counter() - stopwatch.started if stopwatch.started else 0.0)
            optimizer.step()
            if elapsed > seconds:
                break
        return audits, time.perf_counter() - begun

    train(WARM_UP_SECONDS)
    own, total = train(SECONDS)
    audits = torch.tensor(own, dtype=torch.float64)
    with manager.read_only_step():
        torch.distributed.all_reduce(audits, torch.distributed.ReduceOp.MIN, manager.group)
    manager.finish()
    if manager.is_leader:
        audited, share = audits.count_nonzero() / len(own), audits.sum() / total
        print(f"| {name} | {total / len(own) * 1e3:.3g} ms | {audited:.1%} | {share:.2%} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    measure(64, 4)
    measure(1768, 8)
