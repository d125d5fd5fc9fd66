"""A replica of one shard, first under hybrid_shard and then set up as torchtitan does it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

import stayline

dataset = TensorDataset(torch.randn(256, 8), torch.randint(8, (256,)))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

    def forward(self, inputs):
        return self.layers(inputs)


def hybrid_shard(model):
    # <hybrid_shard>
    for step in manager.steps(2):
        with step:
            for inputs, targets in loader:
                nn.functional.cross_entropy(model(inputs), targets).backward()
        if step.committed:
            optimizer.step()
    manager.finish()


def torchtitan(unit):
    manager = stayline.Manager()
    optimizer = torch.optim.AdamW(unit.parameters())
    manager.register(model=unit, optimizer=optimizer)
    # <torchtitan>
    while manager.current_step() < 2:
        optimizer.zero_grad()
        unit(torch.ones(1, 8)).sum().backward()
        optimizer.step()
    manager.finish()


hybrid_shard(Stack())
torchtitan(fully_shard(Stack()))
