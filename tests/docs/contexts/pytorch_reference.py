"""The fragments of the PyTorch reference, each as a job of its own."""

import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stayline

dataset = TensorDataset(torch.randn(256, 8), torch.randint(4, (256,)))
test_set = TensorDataset(torch.randn(64, 8), torch.randint(4, (64,)))
loss_fn = nn.CrossEntropyLoss()


def the_loop(network):
    # <loop>
    assert torch.load("model.pt").keys() == network.state_dict().keys()


def lbfgs(network):
    manager = stayline.Manager()
    model = stayline.DistributedDataParallel(manager, network)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    loader = stayline.DataLoader(dataset, global_batch=128)
    manager.register(model=model, optimizer=optimizer, loader=loader)
    # <lbfgs>
    # <validation>
    assert 0 <= accuracy <= 1
    manager.finish()


def samples_of_a_step(loader):
    with stayline.Manager() as manager:
        manager.register(loader=loader)
        for step in manager.steps(1):
            with step:
                sizes = [len(inputs) for inputs, _ in loader]
    return sizes


def loaders():
    # <fixed_batch>
    assert samples_of_a_step(loader) == [16] * 8

    own_loader = DataLoader(dataset, batch_size=4)
    # <torch_loader>
    assert sum(samples_of_a_step(loader)) == 32

    files = [Path("part-0.txt"), Path("part-1.txt")]
    for file in files:
        file.write_text("1 2 3\n" * 40)

    def tokenize(line):
        return torch.tensor([int(word) for word in line.split()]), 0

    # <stream>
    assert sum(samples_of_a_step(loader)) == 32


def backend():
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    # <backend>
    assert dist.get_backend() == "stayline"
    dist.destroy_process_group()


the_loop(nn.Linear(8, 4))
lbfgs(nn.Linear(8, 4))
loaders()
backend()
