"""What is built on torch.distributed, on the stayline backend."""

import copy
import json
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from ranks import on_ranks
from support import DEVICE, PATIENCE, assert_near, loss_of, make_data, make_model, weights


def problem():
    with torch.device("cpu"):
        return make_model(), make_data(48)


def descend(model, losses):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for loss in losses:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def batch(data, step, rank):
    return data[12 * step + 4 * rank : 12 * step + 4 * rank + 4]


def reference(model, data, ranks_in_each_step):
    model = copy.deepcopy(model)
    losses = (
        sum(loss_of(model, batch(data, step, rank)) for rank in ranks) / 3
        for step, ranks in enumerate(ranks_in_each_step)
    )
    descend(model, losses)
    return model


@on_ranks
def test_ddp_matches_one_process(rank):
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        model, data = problem()
        expected = reference(model, data, [range(3)] * 4)
        ddp = DistributedDataParallel(model, **options)
        descend(ddp, (loss_of(ddp, batch(data, step, rank)) for step in range(4)))
        assert_near(weights(model), weights(expected))


@on_ranks
def test_ddp_s_built_in_hooks(rank):
    hooks = dist.BuiltinCommHookType
    for hook, within in (hooks.ALLREDUCE, 1e-12), (hooks.FP16_COMPRESS, 2e-3):
        model, data = problem()
        expected = reference(model, data, [range(3)] * 4)
        ddp = DistributedDataParallel(model)
        ddp._register_builtin_comm_hook(hook)
        descend(ddp, (loss_of(ddp, batch(data, step, rank)) for step in range(4)))
        assert_near(weights(model), weights(expected), within)


@on_ranks
def test_ddp_joins_uneven_inputs(rank):
    model, data = problem()
    expected = reference(model, data, [[0, 1, 2], [0, 1, 2], [1, 2], [2]])
    ddp = DistributedDataParallel(model)
    with ddp.join():
        descend(ddp, (loss_of(ddp, batch(data, step, rank)) for step in range(2 + rank)))
    assert_near(weights(model), weights(expected))


@on_ranks
def test_device_mesh_and_dtensor(rank):
    mesh = init_device_mesh(DEVICE.type, (1, 3), mesh_dim_names=("outer", "inner"))
    whole = torch.arange(21.0).reshape(7, 3)
    rows = distribute_tensor(whole, mesh["inner"], [Shard(0)])
    assert len(rows.to_local()) == [3, 3, 1][rank]
    assert torch.equal(rows.redistribute(placements=[Shard(1)]).full_tensor(), whole)
    assert rows.sum().redistribute(placements=[Replicate()]).item() == 210
    assert dist.get_world_size(mesh.get_group("outer")) == 1


@on_ranks
def test_fsdp2_matches_one_process(rank):
    model, data = problem()
    expected = reference(model, data, [range(3)] * 4)
    mesh = init_device_mesh(DEVICE.type, (3,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    descend(model, (loss_of(model, batch(data, step, rank)) for step in range(4)))
    for found, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        assert_near(found.full_tensor(), wanted)


LIGHTNING = """
import json, sys
import lightning, stayline, torch, torchmetrics
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.total = torchmetrics.SumMetric()

    def training_step(self, batch):
        return self.layer(batch[0]).square().mean()

    def validation_step(self, batch):
        self.total.update(batch[0])
        self.log("total", self.total)
        self.log("rank", float(self.global_rank), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)

data = DataLoader(TensorDataset(torch.arange(16.0).unsqueeze(1)), batch_size=4)
model = Model()
trainer = lightning.Trainer(
    strategy=DDPStrategy(process_group_backend="stayline"), accelerator="cpu", devices=2,
    max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(model, data, data)
result = {name: float(value) for name, value in trainer.callback_metrics.items()}
result |= {"backend": torch.distributed.get_backend(), "weight": model.layer.weight.item()}
with open(f"{trainer.global_rank}.json", "w") as file:
    json.dump(result, file)
"""


def test_lightning_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(LIGHTNING)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *meeting, "train.py"],
        cwd=tmp_path,
        env=os.environ | {"STAYLINE_BACKEND": "host"},
        timeout=PATIENCE * 2,
        check=True,
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert (first["backend"], first["total"], first["rank"]) == ("stayline", 120, 0.5)
