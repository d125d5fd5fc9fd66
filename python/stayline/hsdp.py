"""FSDP2 inside each replica, and Stayline across them."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from stayline._communication._group import ProcessGroup
from stayline._gradients._shards import Shards, reshard, sharded_units
from stayline._replica import replica_of
from stayline._step._loop import Participant
from stayline._tensors._dtensors import is_dtensor
from stayline.errors import BadArgumentError
from stayline.manager import Manager

__all__ = ["hybrid_shard"]

_Module = TypeVar("_Module", bound=nn.Module)


def hybrid_shard(
    manager: Manager,
    module: _Module,
    units: Iterable[nn.Module] = (),
    *,
    device: str | None = None,
    mesh: DeviceMesh | None = None,
    bucket_cap_mb: float = 25,
    **options: Any,
) -> _Module:
    """Shards `module` over this replica's processes, and has its gradients averaged over those of
    all replicas. Returns it, changed in place; make the optimizer afterwards.

    Each of `units`, such as a transformer's layers, is gathered and freed by itself. `options` go
    to PyTorch's fully_shard. A module that has been through that already is taken as it is.

    `mesh` has the processes that share out a batch. By default it is all of them, on `device`:
    "cuda" if there is one, else "cpu". The default process group is made if there is none.
    """
    from torch.distributed.fsdp import fully_shard

    if isinstance(manager, nn.Module):
        raise TypeError("the Manager comes first: hybrid_shard(manager, module)")
    replica = replica_of(manager)
    replica.registry.check_open("a model")
    if sharded_units(module):
        mesh = mesh or _mesh_of(module)
    else:
        mesh = mesh or _whole_replica(device)
        in_order: list[nn.Module] = [*units, module]
        for unit in in_order:
            fully_shard(unit, mesh=mesh, **options)
    if (processes := dist.get_world_size()) != replica.loop.info.shard_count:
        raise BadArgumentError(
            f"the default process group has {processes} ranks, and the replica "
            f"{replica.loop.info.shard_count} shards; give each replica a torchrun of its own"
        )

    reshard(module)
    replica.add_model(module, int(bucket_cap_mb * 2**20), Shards(mesh))
    theirs = not isinstance(mesh.get_group(), ProcessGroup)
    if theirs and mesh.device_type == "cuda" and replica.uses_nccl:
        replica.gradients.launch_in_turn(torch.cuda.Stream())
    replica.loop.participants.append(_Resharder(module))
    # A step that opens here may heal, which has to come before FSDP gathers the parameters.
    module.register_forward_pre_hook(lambda *_: replica.before_forward(module), prepend=True)
    module.register_forward_hook(lambda _, __, output: replica.after_forward(output))
    return module


def _whole_replica(device: str | None) -> DeviceMesh:
    if not dist.is_initialized() and "RANK" in os.environ:
        dist.init_process_group("stayline")
    elif not dist.is_initialized():
        dist.init_process_group("stayline", store=dist.HashStore(), rank=0, world_size=1)
    kind = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")).type
    return init_device_mesh(kind, (dist.get_world_size(),))


def _mesh_of(module: nn.Module) -> DeviceMesh:
    reshard(module)
    meshes = {p.device_mesh for p in module.parameters() if is_dtensor(p)}
    if len(meshes) != 1 or (mesh := meshes.pop()).ndim != 1:
        raise BadArgumentError(
            "the module is sharded in more than one way; give the `mesh` that shares out a batch"
        )
    return mesh


class _Resharder(Participant):
    """After a forward pass alone, some parameters stay gathered. With no batch in the next step,
    they would miss its update."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root

    def before_start(self) -> None:
        reshard(self._root)
