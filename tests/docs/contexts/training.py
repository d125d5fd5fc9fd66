"""A small classifier, for fragments that are a whole training program or a part of one."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import stayline

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
dataset = TensorDataset(torch.randn(512, 8), torch.randint(4, (512,)))
test_set = TensorDataset(torch.randn(64, 8), torch.randint(4, (64,)))
loss_fn = F.cross_entropy

# <program>

if "manager" in globals():
    manager.finish()
    sys.exit()

manager = stayline.Manager()
model = stayline.DistributedDataParallel(manager, network)
optimizer = torch.optim.AdamW(model.parameters())
loader = stayline.DataLoader(dataset, global_batch=128)
# <setup>
manager.register(model=model, optimizer=optimizer, loader=loader)

# <loop>

if "step" not in globals():
    for step in manager.steps(3):
        with step:
            for inputs, targets in loader:
                loss_fn(model(inputs), targets).backward()
        if step.committed:
            optimizer.step()

# <after>
manager.finish()
