"""A DDP job that knows only torchft. It trains until the step in the file argv[1].

SIGUSR1 parks it between two steps. torchft 0.2.0's DDP hook fails an assertion if a peer dies in
the middle of an all-reduce, so that is where it has to be killed.
"""

import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torchft

torch.set_num_threads(1)
signals = []
signal.signal(signal.SIGUSR1, lambda number, _: signals.append(number))
store = torch.distributed.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
network = torch.nn.Linear(4, 1)
inner = torch.optim.AdamW(network.parameters(), 0.01)


def load(state):
    network.load_state_dict(state["network"])
    inner.load_state_dict(state["inner"])


manager = torchft.Manager(
    torchft.ProcessGroupGloo(timedelta(seconds=30)),
    load,
    lambda: {"network": network.state_dict(), "inner": inner.state_dict()},
    min_replica_size=1,
    rank=0,
    world_size=1,
    store_addr="localhost",
    store_port=store.port,
    replica_id=sys.argv[2],
)
model = torchft.DistributedDataParallel(manager, network)
optimizer = torchft.Optimizer(manager, inner)
while manager.current_step() < int(Path(sys.argv[1]).read_text()):
    if signals:
        print("parked", flush=True)
        time.sleep(100)
    inputs = torch.randn(8, 4)
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
print("result", manager.current_step(), network.weight.tolist(), network.bias.tolist(), flush=True)
manager.shutdown()
