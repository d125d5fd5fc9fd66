"""Trains into the folder `saved`, from which guides/export-weights.md takes the weights."""

import torch
from torch import nn

import stayline

with stayline.Manager(checkpoint_dir="saved") as manager:
    model = stayline.DistributedDataParallel(manager, nn.Linear(8, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    manager.register(model=model, optimizer=optimizer)
    for step in manager.steps(2):
        with step:
            model(torch.randn(8)).sum().backward()
        if step.committed:
            optimizer.step()

network = nn.Linear(8, 4)
# <load>
assert torch.equal(network.weight, model.module.weight)
assert moments["state"][0]["step"] == 2
