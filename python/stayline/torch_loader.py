"""Takes over a program's own DataLoader, with its sampler, its collate_fn and its workers.

The library's Sampler only shares out the slots of each step here. What lies in those, and where an
epoch ends, is this module's business, so that any sampler or stream can decide it.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from stayline import _core
from stayline._data._collation import Collated, rows_of
from stayline._data._dataset_changes import DatasetChanges
from stayline._data._prefetch import Prefetcher
from stayline._data._randomness import family
from stayline._data._requests import Request, SeededDataset
from stayline._data._sampling import is_indexed
from stayline._data._sources import IndexedSource, StreamSource
from stayline._state._registry import Registry
from stayline._tensors._packing import digest_of
from stayline.errors import BadArgumentError, UnsupportedError
from stayline.loader import AssignedLoader, _Batch, batches_in

__all__ = ["TorchLoader"]

_MOST_SLOTS = 2**48


@dataclass
class _Position:
    epoch: int = 0
    # The items of this epoch that steps have used.
    cursor: int = 0
    seed: int = 0
    # The generators' states from which this epoch's order is drawn.
    states: list[Tensor] = field(default_factory=list)
    # Passes over other loaders since then, each of which would have drawn from the first.
    other_passes: int = 0
    # The indices of bad samples.
    skipped: list[int] = field(default_factory=list)
    # What a stream's `set_epoch` was last given, if the program calls that.
    dataset_epoch: int | None = None


class TorchLoader(AssignedLoader):
    """The batches of `loader`, in its order, shared out among the replicas.

    A step takes `global_batch` samples, or else `batches` of the loader's batches. The program gets
    the very batches that the loader would give it, so failures change nothing in the result. With
    `elastic`, or if `global_batch` is no multiple of the batch size, they are cut to suit the
    replicas that are up, and are never larger than the loader's.

    `loader` may also be a DataLoader over an IterableDataset, or any other source of batches that
    can be gone through again. Each replica then reads all of it.

    `rounds` is the program's gradient accumulation. `drop_last` and `len` count in such parts of a
    step. With `set_epoch`, a data set that has that method is told of each epoch.
    """

    def __init__(
        self,
        loader: Any,
        *,
        global_batch: int | None = None,
        batches: int | None = None,
        elastic: bool = False,
        rounds: int = 1,
        set_epoch: bool = True,
        max_skipped_samples: int | None = None,
    ) -> None:
        if (global_batch is None) == (batches is None):
            raise BadArgumentError("give either global_batch or batches")
        if min(global_batch or batches or 0, rounds) < 1:
            raise BadArgumentError("global_batch, batches and rounds must be positive")
        super().__init__(None, max_skipped_samples)
        self._sizes, self.rounds, self._set_epoch = (global_batch, batches), rounds, set_epoch
        self._position = _Position()
        self._prefetcher: Prefetcher | None = None
        self._adopt(loader)
        self._slots = self._count_slots()
        size = self._source.batch_size or 1
        if self._source.has_samples and (elastic or self._slots % size):
            self._fixed, self._micro_batch = 0, size
        else:
            self._fixed = size if self._source.has_samples else 1
        # The position has a seed, which is the first replica's.
        self._program_seed = 0
        self._limit: int | None = None
        # Of the open step, or else the last: where it begins, its items, where the epoch is known
        # to reach, and whether it ends there.
        self._first = self._items = self._end = 0
        self.ends_epoch = False

    @property
    def epoch(self) -> int:
        """The whole epochs that the job has done."""
        return self._position.epoch

    @property
    def seed(self) -> int:
        """What the job's first replica had given to torch.manual_seed."""
        return self._position.seed

    @property
    def dataset(self) -> Any:
        return self._source.dataset

    @property
    def skipped(self) -> list[int]:
        """The indices of the bad samples that the job leaves out."""
        return sorted(self._position.skipped)

    @property
    def rounds_per_epoch(self) -> int | None:
        """None for a stream with no length."""
        length = self._source.length
        return None if length is None else self._rounds_in(self._usable(length))

    @property
    def steps_per_epoch(self) -> int:
        if (rounds := self.rounds_per_epoch) is None:
            raise BadArgumentError("the stream has no length")
        return -(-rounds // self.rounds)

    @property
    def rounds_done(self) -> int:
        """Of this epoch."""
        return self._rounds_in(self._position.cursor)

    @property
    def rounds_in_step(self) -> int:
        return self._rounds_in(self._items)

    @property
    def batches_in_step(self) -> int:
        """So many members are sure to have a batch in it, if there are as many contributors."""
        return (
            -(-self._items // (self._fixed or 1))
            if self._fixed or self._items == self._slots
            else 1
        )

    @property
    def batches_in_round(self) -> int:
        size = self._source.batch_size or 1 if self._source.has_samples else 1
        return max(round(self._slots / size / self.rounds), 1)

    @property
    def slot(self) -> int:
        """Where in the open step the batch begins that the program has."""
        return self._current.place - self._first

    def round_of(self, slot: int) -> int:
        return slot * self.rounds // self._slots

    def limit_epochs(self, rounds: int | None) -> None:
        """Each ends after so many at the latest."""
        self._limit = None if rounds is None else -(-rounds * self._slots // self.rounds)

    def give_whole_shares(self) -> None:
        """Before the first step: where samples can be cut freely, a share is to be one batch."""
        if self._source.has_samples:
            self._fixed, self._micro_batch = 0, None

    def seek(self, epoch: int, rounds: int = 0) -> None:
        """Leaves out all that comes before that place. For between steps, on all replicas."""
        while self._position.epoch < epoch:
            self._end_epoch()
        if self._position.epoch == epoch:
            self._position.cursor = max(self._position.cursor, rounds // self.rounds * self._slots)

    def replace(self, loader: Any) -> None:
        """Goes on with another loader, whose batches must be of the same size."""
        old = self._source
        self._adopt(loader)
        new = self._source
        if (type(new), new.has_samples, self._count_slots()) != (
            type(old),
            old.has_samples,
            self._slots,
        ) or new.batch_size != old.batch_size:
            raise UnsupportedError("the loader has been replaced by one with other batches")
        if self._dataset_changes is not None:
            self._dataset_changes.follow(new.dataset)

    def note_other_pass(self) -> None:
        """All replicas go through another DataLoader, which in one process would shift the random
        numbers that later epochs are shuffled by."""
        position = self._position
        if position.cursor:
            position.other_passes += 1
        elif isinstance(source := self._source, IndexedSource) and position.states:
            position.states = source.sampling.after_other_loaders(1, position.states)

    def any_batch(self) -> Any:
        """One of the open step's or the last's, for a replica that needs a batch and has none."""
        position = self._position
        if isinstance(source := self._source, StreamSource):
            return source.any_batch(position.epoch, position.seed, self._shard())
        if not source.order:
            source.open(position.epoch, position.seed, position.states)
        count = source.batch_size or 1 if source.has_samples else 1
        positions = self._kept(range(self._first, min(self._first + count, len(source.order))))
        request = self._request(source, positions or [0], _Batch(1, 0, 0))
        return SeededDataset(source.dataset, source.options).__getitems__(request).batch

    def settings(self) -> dict[str, str]:
        return self._source.settings

    def state_dict(self) -> dict[str, Any]:
        self._begin_position()
        if isinstance(self._source, StreamSource) and hasattr(self.dataset, "set_epoch"):
            self._position.dataset_epoch = getattr(self.dataset, "epoch", None)
        return asdict(self._position)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._position = _Position(**state_dict)
        if self._position.dataset_epoch is not None:
            self.dataset.set_epoch(self._position.dataset_epoch)

    def close(self) -> None:
        super().close()
        self._stop_workers()

    def before_start(self) -> None:
        super().before_start()
        self._begin_position()

    def begin(self) -> None:
        super().begin()
        self._items, self.ends_epoch = 0, False

    def end(self, committed: bool) -> None:
        super().end(committed)
        if not committed:
            return
        position = self._position
        source, newly = self._source, len(self._loop.assigned.skipped)
        if newly and isinstance(source, IndexedSource) and source.has_samples:
            # Slots are never used again, so the latest are the highest.
            slots = self._registered().skipped()[-newly:]
            position.skipped += [source.order[self._first + slot % self._slots] for slot in slots]
        position.cursor += self._slots
        if self.ends_epoch:
            self._end_epoch()

    @property
    def _epoch_length(self) -> int | None:
        return None if self.rounds_per_epoch is None else self.steps_per_epoch

    def _adopt(self, loader: Any) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
        self._source: IndexedSource | StreamSource
        if is_indexed(loader):
            self._source = source = IndexedSource(loader)
            self._prefetcher = Prefetcher(source.dataset, source.options, self._forecast)
            self._may_drop = self._prefetcher.may_drop and not source.is_batched
            return
        self._source = stream = StreamSource(loader)
        if (samples := self._sizes[0]) is not None and not stream.is_batched:
            sizes = range(min(stream.batch_size or 1, samples), 0, -1)
            stream.batch_size = next(size for size in sizes if samples % size == 0)

    def _count_slots(self) -> int:
        (samples, batches), source = self._sizes, self._source
        if samples is None:
            return (batches or 1) * (source.batch_size or 1 if source.has_samples else 1)
        if source.has_samples:
            return samples
        if not source.batch_size or samples % source.batch_size:
            raise BadArgumentError(
                f"global_batch is {samples}, but the loader makes its own batches, whose size is "
                f"{source.batch_size or 'unknown'}; leave global_batch out, or give a multiple"
            )
        return samples // source.batch_size

    def _register(self, name: str, registry: Registry) -> None:
        if self._loop.keeps_steps:
            raise UnsupportedError("keep_steps would change which samples a step has; turn it off")
        piece = registry.add(f"{name}.position", self.state_dict, self.load_state_dict)
        piece.local = piece.reshards = piece.transparent = True
        if isinstance(self._source, IndexedSource):
            self._dataset_changes = DatasetChanges(self.dataset, self._loop)
            self._loop.participants.append(self._dataset_changes)
        slots, core = self._slots, self._loop.core
        sizes = (_MOST_SLOTS // slots * slots, slots, 0, False, 0, self._fixed)
        self._use_sampler(_core.Sampler(core, name, *sizes, self._max_skipped, self._name))

    def _begin_position(self) -> None:
        position = self._position
        if not position.states:
            position.seed, position.states = torch.initial_seed(), [torch.get_rng_state()]
            if isinstance(self._source, IndexedSource):
                position.states = self._source.sampling.present_states()

    def _end_epoch(self) -> None:
        self._begin_position()
        position, source = self._position, self._source
        if isinstance(source, IndexedSource):
            after = source.open(position.epoch, position.seed, position.states)
            position.states = source.sampling.after_other_loaders(position.other_passes, after)
            if not source.options["persistent_workers"]:
                self._stop_workers()
        position.epoch += 1
        position.cursor = position.other_passes = 0

    def _stop_workers(self) -> None:
        if isinstance(self._source, StreamSource):
            self._source.close()
        elif self._prefetcher is not None:
            self._prefetcher.close()

    def _rounds_in(self, items: int) -> int:
        return -(-items * self.rounds // self._slots)

    @property
    def _least(self) -> int:
        """The items that an epoch is a multiple of."""
        whole = self._slots // math.gcd(self._slots, self.rounds)
        return whole if self._source.drop_last else 1

    def _usable(self, items: int) -> int:
        return min(items - items % self._least, self._limit or items)

    def _serve(self) -> Iterator[Any]:
        self._find_items()
        changes = self._dataset_changes
        if changes is not None and changes.before_loading():
            self._stop_workers()
        yield from super()._serve()
        if changes is not None:
            changes.watch()

    def _find_items(self) -> None:
        position, source = self._position, self._source
        self._first = first = position.cursor
        if source.is_batched and self._gradients.shards is not None:
            raise UnsupportedError("shards cannot split batches that the data set makes itself")
        if self._set_epoch and hasattr(source.dataset, "set_epoch"):
            source.dataset.set_epoch(position.epoch)
        if isinstance(source, IndexedSource):
            source.open(position.epoch, position.seed, position.states)
            known = len(source.order)
            ahead: object = list(source.order[first : first + 4])
        else:
            # One more tells whether the epoch goes on.
            wanted = range(first, first + self._slots + self._least)
            known = first + source.read(position.epoch, position.seed, wanted, self._shard())
            ahead = digest_of(source.batch_at(first)) if known > first else None
        self._end = self._usable(known)
        self._items = min(self._end - first, self._slots)
        self.ends_epoch = self._end <= first + self._slots
        if self._items < 1:
            raise BadArgumentError(
                f"epoch {position.epoch} has too few samples for a step: the loader gives {known} "
                f"{'samples' if source.has_samples else 'batches'}, and drop_last is "
                f"{source.drop_last}"
            )
        name = f"next samples of the {type(source.dataset).__name__}"
        self._loop.core.require_equal(name, f"epoch {position.epoch}, from {first}: {ahead}")

    def _load(
        self, share: _core.SampleShare, trial: bool
    ) -> tuple[list[_Batch], Iterator[Collated]]:
        cuts = self._positions(share, self._first)
        if isinstance(source := self._source, StreamSource):
            batches = [self._batch(source.size_at(cut[0]), cut) for cut in cuts]
            return batches, (source.load(cut[0]) for cut in cuts)
        assert self._prefetcher is not None
        batches, requests = self._plan(source, cuts)
        return batches, self._prefetcher.load(self._loop.number, requests, trial)

    def _forecast(self, number: int) -> list[Request] | None:
        assert isinstance(self._source, IndexedSource)
        first = self._first + (number - self._loop.number) * self._slots
        if first >= self._end:
            return None
        return self._plan(self._source, self._positions(self._share_at(number), first))[1]

    def _positions(self, share: _core.SampleShare, first: int) -> list[list[int]]:
        """Of the items of each batch, in a step that begins at `first`."""
        trial = self._loop.info.trial
        if trial is not None and trial.control:
            # It is to come from elsewhere, as far as that is at hand.
            start = 0 if isinstance(self._source, IndexedSource) else first
            return [[start + slot % (self._end - start)] for slot in share.indices]
        cuts = ([first + slot % self._slots for slot in slots] for slots in batches_in(share))
        return [kept for cut in cuts if (kept := self._kept(p for p in cut if p < self._end))]

    def _kept(self, positions: Any) -> list[int]:
        if not (skipped := self._position.skipped):
            return list(positions)
        assert isinstance(self._source, IndexedSource)
        return [position for position in positions if self._source.order[position] not in skipped]

    def _batch(self, size: int, cut: list[int]) -> _Batch:
        return _Batch(size, family("epoch", self._position.seed, self._position.epoch), cut[0])

    def _plan(
        self, source: IndexedSource, cuts: list[list[int]]
    ) -> tuple[list[_Batch], list[Request]]:
        batches = [self._batch(len(source.samples_at(cut)), cut) for cut in cuts]
        return batches, [self._request(source, *pair) for pair in zip(cuts, batches, strict=True)]

    def _request(self, source: IndexedSource, cut: list[int], batch: _Batch) -> Request:
        samples = source.samples_at(cut)
        indices, places = zip(
            *samples if source.is_batched else self._to_load(samples), strict=True
        )
        streams = family("samples", batch.seed), self._stream(batch, "collate")
        return Request(list(indices), *streams, places)

    def _weights(self, batch: _Batch, collated: Collated) -> tuple[int, int]:
        if self._source.is_batched:
            return (rows := rows_of(collated.batch)), rows
        return super()._weights(batch, collated)

    def _shard(self) -> tuple[int, int]:
        shards = self._gradients.shards
        return (0, 1) if shards is None else (shards.mesh.get_local_rank(), shards.count)

    def _usual_share(self) -> int:
        return self._source.batch_size or 2

    def _name(self, slot: int) -> str:
        """For an error about a bad sample."""
        position, source = self._position, self._source
        at = position.cursor + slot % self._slots
        if not (isinstance(source, IndexedSource) and source.has_samples):
            return f"batch {at} of epoch {position.epoch}"
        source.open(position.epoch, position.seed, position.states)
        return f"sample {source.order[min(at, len(source.order) - 1)]}"
