"""torchft's sampler, for scripts that move over."""

import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data

from stayline._data._sample_pool import SamplePool
from stayline._data._samplers import of_thread

__all__ = ["DistributedSampler"]


class DistributedSampler(data.DistributedSampler[Any]):
    """Gives each shard of each replica its part of the data, as PyTorch's does. After a fault, the
    samples of failed steps and of absent replicas are dealt again, so a pass may have more batches
    than its length says, or fewer. docs/guides/torchft.md says when that works.
    """

    def __init__(
        self,
        dataset: data.Dataset[Any],
        replica_rank: int,
        num_replica_groups: int,
        group_rank: int | None = None,
        num_replicas: int | None = None,
        **kwargs: Any,
    ) -> None:
        if group_rank is None:
            group_rank = dist.get_rank() if dist.is_initialized() else 0
        if num_replicas is None:
            num_replicas = dist.get_world_size() if dist.is_initialized() else 1
        self.global_rank = replica_rank * num_replicas + group_rank
        self.global_world_size = num_replica_groups * num_replicas
        super().__init__(dataset, self.global_world_size, self.global_rank, **kwargs)
        self._replica, self._shard, self._shards = replica_rank, group_rank, num_replicas
        # How far the pass has come, and where the next is to begin.
        self._position = self._resume_at = 0

    def __iter__(self) -> Iterator[int]:
        self._position, self._resume_at = self._resume_at, 0
        for index in self._dealt() if self._may_be_dealt() else self._fixed():
            self._position += 1
            yield index

    def state_dict(self) -> dict[str, Any]:
        """torchdata's StatefulDataLoader keeps this. Where the job knows its place, that wins."""
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resume_at = state["position"]

    def _may_be_dealt(self) -> bool:
        return of_thread.samplers is not None and torch.is_grad_enabled() and self.num_samples > 0

    def _fixed(self) -> Iterable[int]:
        return list(super().__iter__())[self._position :]

    def _dealt(self) -> Iterator[int]:
        assert of_thread.samplers is not None
        replicas = self.num_replicas // self._shards
        key = f"{self.total_size} for {replicas} x {self._shards}, {self.shuffle} {self.seed}"
        fresh = SamplePool(key, self.num_samples * replicas, replicas)
        draws = of_thread.samplers.begin_iteration(fresh, self._replica, self.epoch, self.shuffle)
        iteration, order = draws.iteration, functools.cache(self._order)
        if draws.pool is fresh:
            draws.skip(self._position)
        try:
            while (place := draws.draw()) is not None:
                number, position = place
                yield order(draws.epoch_of(number))[position]
        finally:
            iteration.is_closed = True

    def _order(self, epoch: int) -> list[int]:
        """Of this shard of all replicas."""
        whole = copy.copy(self)
        whole.epoch, whole.rank, whole.num_replicas, whole.num_samples = (
            epoch,
            0,
            1,
            self.total_size,
        )
        return list(data.DistributedSampler.__iter__(whole))[self._shard :: self._shards]
