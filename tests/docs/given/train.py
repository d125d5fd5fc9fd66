"""Stands for the reader's own program, on pages that only show how to start one."""

import torch
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

import stayline

torch.manual_seed(0)
dataset = TensorDataset(torch.randn(256, 8), torch.randn(256, 1))

manager = stayline.Manager()
model = stayline.DistributedDataParallel(manager, torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
loader = stayline.DataLoader(dataset, global_batch=32)
manager.register(model=model, optimizer=optimizer, loader=loader)

for step in manager.steps(20):
    with step:
        for inputs, targets in loader:
            mse_loss(model(inputs), targets).backward()
    if step.committed:
        optimizer.step()
manager.finish()
