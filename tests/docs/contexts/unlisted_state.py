"""A job whose data set has a transform that the loop replaces."""

import torch
from torch import nn

import stayline

mild = nn.Identity()


class Images(torch.utils.data.Dataset):
    def __init__(self):
        self.transform = nn.Tanh()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(torch.ones(8)), index


manager = stayline.Manager()
model = stayline.DistributedDataParallel(manager, nn.Linear(8, 4))
optimizer = torch.optim.AdamW(model.parameters())
dataset = Images()
loader = stayline.DataLoader(dataset, global_batch=4)
loss_fn = nn.CrossEntropyLoss()
manager.register(model=model, optimizer=optimizer, loader=loader)
# <progress>
# <transform>
manager.finish()
assert dataset.transform is mild
