"""What tells one experiment from another, and what does not."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import stayline
from support import make_model


@pytest.fixture
def settings(job):
    def settings(
        width=8,
        dropout=0.1,
        activation=nn.Tanh,
        kind=torch.optim.AdamW,
        lr=0.001,
        eta_min=0,
        steps=100,
        resumed=0,
        wrap=lambda net: net,
        **options,
    ):
        net = make_model(nn.Linear(5, width), activation(), nn.Dropout(dropout))
        optimizer = kind(net.parameters(), lr=lr, **options)
        phases = [
            lr_scheduler.LinearLR(optimizer, 0.1, total_iters=steps // 10),
            lr_scheduler.CosineAnnealingLR(optimizer, steps, eta_min),
        ]
        scheduler = lr_scheduler.SequentialLR(optimizer, phases, [steps // 10])
        manager = job.manager()
        model = stayline.DistributedDataParallel(manager, wrap(net))
        manager.register(model=model, optimizer=optimizer, scheduler=scheduler)
        if resumed:
            optimizer.param_groups[0]["weight_decay"] = net[2].p = 0.5
            manager.load_state_dict({"step": resumed, "batches_committed": resumed})
        found = manager._replica.settings()
        manager.shutdown(wait=False)
        return found

    return settings


def differences(ours, theirs):
    return [
        line
        for key in ours.keys() & theirs.keys()
        for line in theirs[key].split("\n")
        if line not in ours[key].split("\n")
    ]


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"width": 9}, "0.weight: float64[9, 5]"),
        ({"dropout": 0.2}, "2.p: 0.2"),
        ({"activation": nn.ReLU}, "1: ReLU"),
        ({"kind": torch.optim.Adam}, "Adam"),
        ({"lr": 0.002}, "group 0 lr: 0.002"),
        ({"betas": (0.9, 0.95)}, "group 0 betas: (0.9, 0.95)"),
        ({"eta_min": 1e-5}, "eta_min: 1e-05"),
        ({"lr": 0.002, "resumed": 5}, "lr: 0.002"),
    ],
)
def test_another_experiment_differs(settings, change, line):
    assert line in differences(settings(), settings(**change))


@pytest.mark.parametrize(
    "change",
    [
        {"steps": 500},
        {"foreach": True},
        {"lr": torch.tensor(0.001), "eta_min": 0.0},
        {"resumed": 5},
        {"wrap": lambda net: torch.compile(net, backend="eager")},
    ],
)
def test_the_same_experiment_does_not(settings, change):
    ours, theirs = settings(), settings(**change)
    assert "model parameters" in theirs
    assert all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys())
