"""The program that the checks in this folder deploy. It trains slowly, so that they have time to
disturb it, until there is a file called `hurry`. Then it soon ends, and writes weights.pt.

In float64, its weights hardly depend on how the batches were divided among replicas.
"""

import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import stayline

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
inputs = torch.randn(1000, 8)
dataset = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
network = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

manager = stayline.Manager()
model = stayline.DistributedDataParallel(manager, network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
loader = stayline.DataLoader(dataset, global_batch=24)
manager.register(model=model, optimizer=optimizer, loader=loader)

for step in manager.steps(2000):
    with step:
        for features, targets in loader:
            nn.functional.mse_loss(model(features), targets).backward()
        if not Path("hurry").exists():
            time.sleep(0.5)
    if step.committed:
        optimizer.step()

manager.once(lambda: torch.save(network.state_dict(), "weights.pt"))
manager.finish()
