"""The processes of a replica that hold one model between them."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from stayline._tensors import _cuda


@dataclass(frozen=True)
class Shards:
    """Those that share out a batch."""

    mesh: DeviceMesh

    def __post_init__(self) -> None:
        if self.mesh.ndim != 1:
            raise ValueError(f"the mesh has {self.mesh.ndim} dimensions; a replica's has one")

    @property
    def count(self) -> int:
        return self.mesh.size()

    def part(self, size: int) -> range:
        """This shard's places in a batch of the replica's."""
        index = self.mesh.get_local_rank()
        return range(size * index // self.count, size * (index + 1) // self.count)

    def await_offloading(self) -> None:
        """For a gradient's hook. Under CPUOffloadPolicy, PyTorch 2.11 calls that while the gradient
        is still on its way to the host."""
        if (stream := _cuda.current_stream(torch.device(self.mesh.device_type))) is not None:
            stream.synchronize()

    def total(self, own: int) -> int:
        number = torch.tensor(own, device=self.mesh.device_type)
        dist.all_reduce(number, group=self.mesh.get_group())
        return int(number)

    def extremes(self, own: list[int]) -> tuple[list[int], list[int]]:
        """The least and the greatest of each number over the shards."""
        if self.count == 1:
            return own, own
        both = torch.tensor([[-number for number in own], own], device=self.mesh.device_type)
        dist.all_reduce(both, dist.ReduceOp.MAX, group=self.mesh.get_group())
        negated, greatest = both.tolist()
        return [-number for number in negated], greatest


def sharded_units(root: nn.Module) -> list[Any]:
    """The modules that have been through fully_shard, which a program cannot do unimported."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in root.modules() if isinstance(m, fsdp.FSDPModule)] if fsdp else []


def reshard(root: nn.Module) -> None:
    """Drops gathered parameters, so that the module's own are the shards again."""
    for unit in sharded_units(root):
        unit.reshard()
