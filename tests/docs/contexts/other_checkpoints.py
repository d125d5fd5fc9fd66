"""A job that starts from checkpoints which plain PyTorch has written."""

import torch
import torch.distributed.checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import stayline


def save_earlier_run():
    network = nn.Linear(8, 4)
    optimizer = torch.optim.AdamW(network.parameters())
    network(torch.ones(8)).sum().backward()
    optimizer.step()
    state = {"model": network.state_dict(), "optimizer": optimizer.state_dict(), "step": 7}
    torch.save(state, "earlier.pt")
    weights, moments = get_state_dict(network, optimizer)
    torch.distributed.checkpoint.save(
        {"model": weights, "optimizer": moments}, checkpoint_id="earlier", no_dist=True
    )
    return network.weight.detach()


earlier = save_earlier_run()
manager = stayline.Manager()
network = nn.Linear(8, 4)
model = stayline.DistributedDataParallel(manager, network)
optimizer = torch.optim.AdamW(model.parameters())
manager.register(model=model, optimizer=optimizer)

# <torch_save>
assert torch.equal(network.weight, earlier)
network.reset_parameters()
# <dcp>
assert torch.equal(network.weight, earlier)

numbers = []
for step in manager.steps(8):
    with step:
        model(torch.ones(1, 8)).sum().backward()
    if step.committed:
        optimizer.step()
        numbers.append(step.number)
assert numbers == [7]
manager.finish()
