"""A loop with no loader, for a fragment that makes its Manager."""

import torch
from torch import nn

import stayline

# <manager>
model = stayline.DistributedDataParallel(manager, nn.Linear(8, 4))
manager.register(model=model)
for step in manager.steps(2):
    with step:
        model(torch.ones(1, 8)).sum().backward()
manager.finish()
