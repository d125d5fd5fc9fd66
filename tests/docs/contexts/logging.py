"""For the fragments of guides/logging.md. The log must then have each step's loss."""

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import TensorDataset

import stayline

dataset = TensorDataset(torch.randn(200, 8), torch.randint(4, (200,)))
loss_fn = nn.functional.cross_entropy

manager = stayline.Manager()
model = stayline.DistributedDataParallel(manager, nn.Linear(8, 4))
optimizer = torch.optim.AdamW(model.parameters())
loader = stayline.DataLoader(dataset, global_batch=200, micro_batch=64)
manager.register(model=model, optimizer=optimizer, loader=loader)
with torch.no_grad():
    first_loss = loss_fn(model(dataset.tensors[0]), dataset.tensors[1]).item()

# <mean_loss>

# <tensorboard>
manager.finish()

points = EventAccumulator("logs").Reload().Scalars("loss")
assert [point.step for point in points] == [0, 1, 2]
assert abs(points[0].value - first_loss) < 1e-5
