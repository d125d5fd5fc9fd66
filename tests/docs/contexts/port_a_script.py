"""For the fragments of guides/port-a-script.md, each of which is a job of its own."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import stayline

dataset = TensorDataset(torch.randn(512, 8), torch.randint(4, (512,)))
test_set = TensorDataset(torch.randn(64, 8), torch.randint(4, (64,)))
loss_fn, device, weights = nn.functional.cross_entropy, "cpu", torch.rand(512)


def new_job():
    manager, network = stayline.Manager(), nn.Linear(8, 4)
    model = stayline.DistributedDataParallel(manager, network)
    loader = stayline.DataLoader(dataset, global_batch=256)
    return manager, network, model, torch.optim.AdamW(model.parameters()), loader


def train_an_epoch():
    for step in manager.steps(epochs=1):
        with step:
            for inputs, targets in loader:
                loss_fn(model(inputs), targets).backward()
        if step.committed:
            optimizer.step()


def end_job(steps):
    assert manager.current_step() == steps
    manager.finish()
    manager.shutdown()


manager, network, model, optimizer, loader = new_job()
# <register>
train_an_epoch()
end_job(2)

manager, network, model, optimizer, loader = new_job()
# <accumulation>
assert scheduler.get_last_lr() == [0]
end_job(6)

manager, network, model, optimizer, loader = new_job()
# <amp>
end_job(6)

manager, network, model, optimizer, loader = new_job()
manager.register(model=model, optimizer=optimizer, loader=loader)
# <validation>
end_job(6)

manager, network, model, optimizer, loader = new_job()
# <own_loader>
manager.register(model=model, optimizer=optimizer, loader=loader)
train_an_epoch()
end_job(2)
