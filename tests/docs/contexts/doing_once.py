"""A loop that saves its best model."""

import torch
from torch import nn

import stayline

manager = stayline.Manager()
model = stayline.DistributedDataParallel(manager, nn.Linear(8, 4))
best = {"accuracy": 0.0}
manager.register(model=model, best=best)

for step in manager.steps(2):
    with step:
        model(torch.ones(1, 8)).sum().backward()
    if step.committed:
        accuracy = 0.5
        # <once>
manager.finish()
assert list(torch.load("best.pt")) == ["weight", "bias"]
