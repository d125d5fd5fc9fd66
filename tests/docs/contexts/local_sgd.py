"""A model and its data, for a loop that syncs once."""

import itertools

import torch
from torch import nn

import stayline

model = nn.Linear(8, 1)
batches = itertools.repeat(torch.ones(4, 8))
total_steps = 101


def loss_of(model, batch):
    return model(batch).square().mean()


# <diloco>
assert manager.current_step() >= 1
