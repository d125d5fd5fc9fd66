"""Loaders that use each sample exactly once an epoch, and with the same random numbers, whoever
fails."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.utils import data

from stayline import _core
from stayline._data import _sample_order
from stayline._data._collation import Collated
from stayline._data._dataset_changes import DatasetChanges
from stayline._data._prefetch import Prefetcher
from stayline._data._randomness import Seeded, family, program_seed
from stayline._data._requests import Request
from stayline._data._seed_check import SeedCheck
from stayline._gradients._gradients import Gradients
from stayline._state._registry import Registry
from stayline._step._loop import Loop, Participant
from stayline.errors import BadArgumentError

__all__ = ["DataLoader", "Loader"]

_T = TypeVar("_T")
_OURS_TO_CHOOSE = ("batch_size", "sampler", "batch_sampler", "drop_last", "in_order")
# With fewer samples its statistics are mostly noise.
_LEAST_FOR_BATCH_NORM = 16


class _Batch(NamedTuple):
    size: int
    # Its stream of random numbers is the `place`th of a family that follows from `seed`. No other
    # batch of the job has the same two.
    seed: int
    place: int


class Served(NamedTuple):
    """The batch that the program has."""

    place: int
    # Its samples, and those of them that this shard has.
    samples: int
    own: int
    # No other follows in this step, unless a share has to be made up.
    last: bool


class Loader(Participant):
    """Inside `with step:`, iterating gives this replica's share of the step: any number of batches,
    none included, and further ones if another replica is lost. Call `backward` once for each, on
    the mean over the batch. The loader weighs them, and has the gradients averaged during the last.
    Under hybrid_shard each shard gets a part of each batch.

    While a sample is loaded, the global generators of PyTorch, NumPy and `random` follow from the
    loader's seed, the epoch and the sample. While the program has a batch they follow from that
    batch, the loader's seed and torch.manual_seed's. Afterwards they are as they were.
    """

    _on_loss: _core.LossPolicy

    def __init__(self, micro_batch: int | None, max_skipped_samples: int | None) -> None:
        if micro_batch is not None and micro_batch < 1:
            raise BadArgumentError(f"micro_batch is {micro_batch}; it must be positive")
        self._micro_batch = micro_batch
        self._max_skipped = max_skipped_samples
        # Its collate_fn may leave samples out.
        self._may_drop = False
        self._attached = False
        self._served = False
        self._current = Served(0, 0, 0, last=True)
        self._program_seed: int | None = None
        self._seeded: Seeded | None = None
        self._dataset_changes: DatasetChanges | None = None

    @property
    def epoch(self) -> int:
        """Whole epochs done."""
        raise NotImplementedError

    def settings(self) -> dict[str, str]:
        """What must be equal on all replicas, and when the job resumes. It loads no sample."""
        raise NotImplementedError

    def close(self) -> None:
        """The Manager does this when it shuts down."""
        self._restore_generators()

    def __iter__(self) -> Iterator[Any]:
        if not self._attached:
            raise BadArgumentError("give the loader to Manager.register before using it")
        self._loop.require_open("a loader")
        if not self._loop.training:
            raise BadArgumentError(
                "a loader serves training steps only; to validate, use Manager.evaluate"
            )
        return self._serve()

    def before_start(self) -> None:
        # A restarted replica comes this way too, whatever its loop does to the seed later.
        if self._program_seed is None:
            self._program_seed = program_seed()

    def begin(self) -> None:
        self._served = False

    def before_vote(self) -> None:
        if not self._served:
            raise BadArgumentError(
                "the step has not gone through its batches, and their samples would be lost; write "
                "`for batch in loader:` inside it, with no break"
            )

    def end(self, committed: bool) -> None:
        self._restore_generators()

    @property
    def _epoch_length(self) -> int | None:
        """In steps, if that is known beforehand."""
        return None

    def _attach(self, name: str, loop: Loop, registry: Registry, gradients: Gradients) -> None:
        if self._attached:
            raise BadArgumentError(f"the loader {name!r} is already registered")
        self._loop, self._gradients, self._modules = loop, gradients, registry.modules
        self._register(name, registry)
        loop.participants.append(self)
        self._attached = True

    def _register(self, name: str, registry: Registry) -> None:
        raise NotImplementedError

    def _batches(self) -> tuple[list[_Batch], Iterator[Collated]]:
        """The batches of the open step, and this shard's part of each, loaded."""
        raise NotImplementedError

    def _make_up(self) -> tuple[list[_Batch], Iterator[Collated]]:
        """The same for this replica's part of a lost share, if `_on_loss` asks for that."""
        raise NotImplementedError

    def _usual_share(self) -> int:
        """The most samples that a replica has at once outside a trial, `micro_batch` aside."""
        raise NotImplementedError

    def _serve(self) -> Iterator[Any]:
        self._restore_generators()
        self._loop.set_among_samples(True)
        batches, loaded = self._batches()
        while True:
            for i, batch in enumerate(batches, 1):
                if self._loop.may_stop_early:
                    return
                collated = next(loaded)
                now = Served(batch.place, *self._weights(batch, collated), last=i == len(batches))
                with self._gradients.batch(now.samples, now.own, now.last):
                    if collated.absent:
                        continue
                    self._current = now
                    self._seeded = Seeded(self._stream(batch, "compute", self._program_seed or 0))
                    with self._seeded:
                        yield collated.batch
            self._loop.set_among_samples(False)
            if self._gradients.flush():
                break
            batches, loaded = self._make_up()
            self._loop.set_among_samples(True)
        self._served = True

    def _weights(self, batch: _Batch, collated: Collated) -> tuple[int, int]:
        """The samples that are left of the batch, and of this shard's part of it."""
        own = max(len(self._part(batch.size)) - collated.dropped, 0)
        if (shards := self._gradients.shards) is None:
            return own, own
        if collated.absent:
            raise BadArgumentError(
                "all of a shard's samples are None, and it has to take part in the passes; have "
                "collate_fn return a batch with no rows then"
            )
        return shards.total(own) if self._may_drop else batch.size, own

    def _restore_generators(self) -> None:
        """The program may hold on to an iterator that it has left in the middle of a batch."""
        if self._seeded is not None:
            self._seeded.restore()

    def _stream(self, batch: _Batch, *purpose: int | str) -> int:
        """Shards that each have the whole batch, as under tensor parallelism, draw alike."""
        shards = self._gradients.shards
        shard = 0 if shards is None else shards.mesh.get_local_rank()
        return family(*purpose, batch.seed, shard) + batch.place

    def _cut(self, samples: list[_T]) -> list[list[_T]]:
        """Into batches that differ in size by one at most."""
        count = -(-len(samples) // (self._largest_batch() or len(samples) or 1))
        ends = [len(samples) * i // count for i in range(1, count + 1)]
        return [samples[begin:end] for begin, end in itertools.pairwise([0, *ends])]

    def _largest_batch(self) -> int:
        """Of all shards together; 0 for any size."""
        shards = self._gradients.shards
        return (self._micro_batch or 0) * (1 if shards is None else shards.count)

    def _least_share(self) -> int:
        """Of all shards together."""
        shards = self._gradients.shards
        count = 1 if shards is None else shards.count
        return _LEAST_FOR_BATCH_NORM * count if self._has_batch_norm() else 1

    def _part(self, size: int) -> range:
        shards = self._gradients.shards
        return range(size) if shards is None else shards.part(size)

    def _usually_has_several(self) -> bool:
        shards = self._gradients.shards
        return self._micro_batch != 1 and self._usual_share() > (shards.count if shards else 1)

    def _to_load(self, whole: list[_T]) -> list[_T]:
        """A shard with no part in a batch still has to take part in its passes, so it gets a sample
        without weight. BatchNorm refuses a batch of one, and a trial must not fail for being
        smaller than usual; the mean over two copies is the same."""
        batch = [whole[i] for i in self._part(len(whole))] or whole[:1]
        if len(batch) > 1:
            return batch
        if self._loop.info.trial is not None and self._usually_has_several():
            return batch * 2
        return batch * (1 + self._has_batch_norm())

    def _has_batch_norm(self) -> bool:
        layers = (layer for module in self._modules for layer in module.modules())
        return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in layers)


class AssignedLoader(Loader):
    """Has its shares from the library's Sampler, so that a lost one can be made up."""

    _on_loss = _core.LossPolicy.MAKE_UP
    _sampler: _core.Sampler | None = None
    _share: _core.SampleShare

    def before_start(self) -> None:
        super().before_start()
        if not self._loop.started:
            self._registered().limit_batches(self._least_share(), self._largest_batch())
            self._seed_check.describe(self._program_seed or 0, self._largest_batch())

    def begin(self) -> None:
        super().begin()
        self._share = self._registered().share(self._loop.info)

    def _use_sampler(self, sampler: _core.Sampler) -> None:
        self._sampler = sampler
        self._seed_check = SeedCheck(self._loop)
        self._loop.participants.append(self._seed_check)

    def _registered(self) -> _core.Sampler:
        if self._sampler is None:
            raise BadArgumentError("give the loader to Manager.register before using it")
        return self._sampler

    def _load(
        self, share: _core.SampleShare, trial: bool
    ) -> tuple[list[_Batch], Iterator[Collated]]:
        raise NotImplementedError

    def _batches(self) -> tuple[list[_Batch], Iterator[Collated]]:
        return self._load(self._share, trial=self._loop.info.trial is not None)

    def _make_up(self) -> tuple[list[_Batch], Iterator[Collated]]:
        share = self._loop.make_up(self._registered(), self._seed_check.passes)
        self._gradients.resume(share.finished)
        return self._load(share, trial=False)

    def _share_at(self, number: int) -> _core.SampleShare:
        """Of a later step, if nobody fails."""
        return self._registered().forecast(self._loop.info, number - self._loop.number)


def batches_in(share: _core.SampleShare) -> list[list[int]]:
    rest = iter(share.indices)
    return [list(itertools.islice(rest, size)) for size in share.batches]


class DataLoader(AssignedLoader):
    """Batches of a data set with a length, by way of PyTorch's DataLoader, which gets `options`.

    Give one of two sizes. With `global_batch` a step's samples do not depend on who is up. With
    `replica_batch` each replica's work is constant. A share of more than `micro_batch` samples
    comes in several batches. The last step of an epoch may be short. Each epoch has an order of its
    own, drawn from `seed`.

    Dropout, BatchNorm and a `collate_fn` also depend on how a step's samples are cut into batches.
    With `fixed_batch`, which divides `global_batch` and takes the place of `micro_batch`, they are
    always cut into batches of that size, and each is seeded by `seed` and its place alone. Then
    failures do not change the gradients.

    A sample that `collate_fn` drops does not count in its batch's weight. One that fails on every
    replica stops the job, once `max_skipped_samples` such have been left out; the default of that
    is the Manager's.
    """

    def __init__(
        self,
        dataset: data.Dataset[Any],
        *,
        global_batch: int | None = None,
        replica_batch: int | None = None,
        micro_batch: int | None = None,
        fixed_batch: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        max_skipped_samples: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(micro_batch, max_skipped_samples)
        if isinstance(dataset, data.IterableDataset) or not isinstance(dataset, Sized):
            raise BadArgumentError(
                "the data set has no length or no indices; use a StreamLoader or a TorchLoader"
            )
        if refused := [name for name in _OURS_TO_CHOOSE if name in options]:
            raise BadArgumentError(
                f"{refused[0]} has no place here, for the batches follow from who is up; give "
                "global_batch or replica_batch, or give PyTorch's own DataLoader to a TorchLoader"
            )
        if (global_batch is None) == (replica_batch is None):
            raise BadArgumentError("give either global_batch or replica_batch")
        if fixed_batch is not None:
            if micro_batch is not None:
                raise BadArgumentError("give micro_batch or fixed_batch, not both")
            if fixed_batch < 1 or not global_batch or global_batch % fixed_batch:
                raise BadArgumentError(
                    f"fixed_batch is {fixed_batch} and global_batch is {global_batch}; the second "
                    "must be a positive multiple of the first"
                )
            # Any replica may get any batch, and each may have a torch.manual_seed of its own.
            self._program_seed = 0
        self.dataset = dataset
        self._fixed_batch = fixed_batch or 0
        self._size = len(dataset)
        self._global_batch = global_batch or 0
        self._replica_batch = replica_batch or 0
        self._options = (self._size, self._global_batch, self._replica_batch, shuffle, seed % 2**64)
        self._prefetcher = Prefetcher(dataset, options, self._forecast)
        self._may_drop = self._prefetcher.may_drop
        self._workers_persist = bool(options.get("persistent_workers"))
        self._workers_epoch = 0

    @property
    def epoch(self) -> int:
        """The whole epochs that the job has done."""
        return 0 if self._sampler is None else self._sampler.epoch()

    @property
    def steps_per_epoch(self) -> int:
        """For the length of a schedule. It needs `global_batch`."""
        if not self._global_batch:
            raise BadArgumentError("with replica_batch, an epoch's steps depend on who is up")
        return -(-self._size // self._global_batch)

    @property
    def skipped(self) -> list[int]:
        """The indices of the bad samples that the job leaves out."""
        return [] if self._sampler is None else self._sampler.skipped()

    def settings(self) -> dict[str, str]:
        """The sampler has the size, the seed and the batch."""
        return _sample_order.describe(self.dataset)

    def state_dict(self) -> dict[str, str]:
        """The position, for a checkpoint of your own."""
        return {"position": self._registered().save().hex()}

    def load_state_dict(self, state_dict: dict[str, str]) -> None:
        """For between Manager.register and the first step."""
        self._registered().restore(bytes.fromhex(state_dict["position"]))

    def close(self) -> None:
        super().close()
        self._prefetcher.close()

    @property
    def _epoch_length(self) -> int | None:
        return self.steps_per_epoch if self._global_batch else None

    def _register(self, name: str, registry: Registry) -> None:
        options = (*self._options, self._fixed_batch, self._max_skipped, None)
        self._changes = self._dataset_changes = DatasetChanges(self.dataset, self._loop)
        self._loop.participants.append(self._changes)
        self._use_sampler(_core.Sampler(self._loop.core, name, *options))

    def _serve(self) -> Iterator[Any]:
        # Workers have a copy of the data set. As in PyTorch, each epoch gets new ones.
        new_epoch = self._share.epoch != self._workers_epoch and not self._workers_persist
        self._workers_epoch = self._share.epoch
        if self._changes.before_loading() or new_epoch:
            self._prefetcher.close()
        yield from super()._serve()
        self._changes.watch()

    def _load(
        self, share: _core.SampleShare, trial: bool
    ) -> tuple[list[_Batch], Iterator[Collated]]:
        batches, requests = self._plan(share)
        return batches, self._prefetcher.load(self._loop.number, requests, trial)

    def _usual_share(self) -> int:
        even = -(-self._global_batch // len(self._loop.info.members))
        return self._fixed_batch or self._replica_batch or even

    def _forecast(self, number: int) -> list[Request]:
        return self._plan(self._share_at(number))[1]

    def _plan(self, share: _core.SampleShare) -> tuple[list[_Batch], list[Request]]:
        """A batch is known by its first sample, which no other of its epoch has."""
        earlier = share.epoch * self._size
        samples = family("samples", share.seed) + earlier
        batches, requests = [], []
        for indices in batches_in(share):
            batches.append(batch := _Batch(len(indices), share.seed, earlier + indices[0]))
            requests.append(
                Request(self._to_load(indices), samples, self._stream(batch, "collate"))
            )
        return batches, requests
