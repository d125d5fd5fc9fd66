"""Training on data that can only be read in order, such as files of records or a topic's log."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from stayline import _core
from stayline._data._collation import Collated, Collator
from stayline._data._randomness import SampleSeeder, Seed, family
from stayline._state._registry import Registry
from stayline.errors import BadArgumentError
from stayline.loader import Loader, _Batch

__all__ = ["StreamLoader"]

_END = object()


class _Reader:
    """An open partition. It keeps the records from `cursor` on until a step has committed them."""

    def __init__(
        self,
        read: Callable[[int], Iterable[Any]],
        cursor: int,
        streams: int,
        skips: Callable[[int], bool],
    ) -> None:
        self.cursor = cursor
        self.held: list[Any] = []
        self.broken = False
        # The stream of random numbers of the partition's first record. The others follow.
        self.streams = streams
        self._read = read
        self._skips = skips
        self._records: Iterator[Any] | None = None

    def has(self, index: int, seed: Seed | None) -> bool:
        # A generator that has raised would seem to have ended.
        self.broken = True
        while len(self.held) <= index:
            position = self.cursor + len(self.held)
            if self._skips(position):
                # It may not be readable, so the partition is opened again after it.
                self.held.append(None)
                self._records = None
                continue
            if seed is not None:
                seed(self.streams + position)
            if self._records is None:
                self._records = iter(self._read(position))
            if (record := next(self._records, _END)) is _END:
                break
            self.held.append(record)
        self.broken = False
        return index < len(self.held)


class StreamLoader(Loader):
    """Batches from a stream in partitions, each of which one replica reads at a time.

    `read(partition, cursor)` gives that partition's records, always in the same order, leaving out
    the first `cursor`. Cursors move when a step commits, and heal with the rest of the state. Each
    replica takes up to `replica_batch` records a step, from its partitions in turn, so there should
    be several for each. When all have run out, the epoch ends and they start over.

    What `read` draws while it makes a record follows from `seed`, the epoch, the partition and the
    record's position, provided that it draws nothing for the records that it leaves out. Nor must
    it fail on those, if `max_skipped_samples` is to get the job past a record that cannot be read.
    """

    # Another replica would have to read a lost one's partitions, perhaps from their start.
    _on_loss = _core.LossPolicy.HAND_BACK

    def __init__(
        self,
        read: Callable[[int, int], Iterable[Any]],
        partitions: int,
        *,
        replica_batch: int,
        micro_batch: int | None = None,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        seed: int = 0,
        max_skipped_samples: int | None = None,
    ) -> None:
        super().__init__(micro_batch, max_skipped_samples)
        if partitions < 1 or replica_batch < 1:
            raise BadArgumentError(
                f"partitions is {partitions} and replica_batch is {replica_batch}; both must be "
                "positive"
            )
        self._read = read
        self._batch = replica_batch
        self._collate = Collator(collate_fn)
        self._may_drop = self._collate.may_drop
        self._seed = int(seed)
        self._seeder = SampleSeeder(probe=True)
        self._epoch = 0
        self._cursors = [0] * partitions
        self._ended = [False] * partitions
        # Bad records, as partition and cursor: those of committed steps, and with the open one's.
        self._skipped: set[tuple[int, int]] = set()
        self._skipping: set[tuple[int, int]] = set()
        self._readers: dict[int, _Reader] = {}
        # For each partition, the records that the open step takes and whether they are its last.
        self._moves = np.zeros((partitions, 2), dtype=np.int64)

    @property
    def epoch(self) -> int:
        """The whole epochs that the job has done."""
        return self._epoch

    @property
    def cursors(self) -> list[int]:
        """The records of each partition that this epoch has committed."""
        return list(self._cursors)

    @property
    def skipped(self) -> list[tuple[int, int]]:
        """The partition and cursor of each bad record that the job leaves out."""
        return sorted(self._skipped)

    def settings(self) -> dict[str, str]:
        return {
            "partitions": str(len(self._cursors)),
            "replica_batch": str(self._batch),
            "seed": str(self._seed),
        }

    def state_dict(self) -> dict[str, Any]:
        state = {"epoch": self._epoch, "cursors": self.cursors, "ended": list(self._ended)}
        return state | ({"skipped": self.skipped} if self._skipped else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (saved := len(state_dict["cursors"])) != len(self._cursors):
            raise BadArgumentError(f"the state has {saved} partitions, not {len(self._cursors)}")
        self._epoch = state_dict["epoch"]
        self._cursors, self._ended = list(state_dict["cursors"]), list(state_dict["ended"])
        self._skipped = {(partition, cursor) for partition, cursor in state_dict.get("skipped", ())}
        self._readers.clear()

    def close(self) -> None:
        super().close()
        self._readers.clear()

    def begin(self) -> None:
        super().begin()
        newly = set(map(self._record_at, self._loop.info.skipped))
        self._skipping = self._skipped | newly if newly else self._skipped

    def before_vote(self) -> None:
        super().before_vote()
        if self._loop.info.shard == 0:
            self._loop.core.add_to_tally(self._tally_at, self._moves.ravel().tolist())

    def end(self, committed: bool) -> None:
        super().end(committed)
        if not committed:
            return
        self._skipped = self._skipping
        moves = self._loop.tally[self._tally_at : self._tally_at + self._moves.size]
        for partition, (taken, ended) in enumerate(zip(moves[::2], moves[1::2], strict=True)):
            self._cursors[partition] += taken
            self._ended[partition] |= bool(ended)
            if reader := self._readers.get(partition):
                reader.cursor += taken
                del reader.held[:taken]
        if all(self._ended):
            count = len(self._cursors)
            self.load_state_dict(
                self.state_dict()
                | {"epoch": self._epoch + 1, "cursors": [0] * count, "ended": [False] * count}
            )

    def _register(self, name: str, registry: Registry) -> None:
        signature = f"{len(self._cursors)} partitions"
        registry.add(name, self.state_dict, self.load_state_dict, lambda: signature)
        self._tally_at = self._loop.core.extend_tally(self._moves.size)
        self._loop.core.register_samples(_Samples(self), self._max_skipped)

    def _batches(self) -> tuple[list[_Batch], Iterator[Collated]]:
        cuts = self._cut(self._seeder.load(self._take, discard=self._forget_readers))
        batches = []
        for cut in cuts:
            partition, index = cut[0]
            reader = self._readers[partition]
            batches.append(_Batch(len(cut), reader.streams, reader.cursor + index))
        return batches, map(self._load, batches, cuts)

    def _usual_share(self) -> int:
        return self._batch

    def _load(self, batch: _Batch, cut: list[tuple[int, int]]) -> Collated:
        records = [self._readers[partition].held[index] for partition, index in self._to_load(cut)]
        return self._collate(records, self._stream(batch, "collate"))

    def _forget_readers(self) -> None:
        self._readers.clear()

    def _take(self, seed: Seed | None) -> list[tuple[int, int]]:
        """Reads the open step's records. Returns their partitions, and where those hold them."""
        info, moves = self._loop.info, self._moves
        moves.fill(0)
        if not info.contributes:
            self._readers = {}
            return []
        if (trial := info.trial) is None:
            order = self._order(len(info.contributors), info.contributors.index(info.rank))
        elif trial.control:
            index, partition = divmod(trial.control - 1, len(self._cursors))
            self._readers = {partition: self._reader(partition, 0)}
            found = self._readers[partition].has(index, seed)
            return [(partition, index)] if found and not self._skips(partition, index) else []
        else:
            order = self._order(trial.shares, trial.share)
        wanted = range(trial.begin, trial.end) if trial else range(len(order) * (self._batch + 1))
        self._readers = {p: self._reader(p, self._cursors[p]) for p in order}
        records: list[tuple[int, int]] = []
        turns, left = deque(range(len(order))), self._batch
        # Once the batch is full, each partition has one more turn, which only sees if it has ended.
        while turns and (turn := turns.popleft()) < wanted.stop:
            index, partition = turn // len(order), order[turn % len(order)]
            found = self._readers[partition].has(index, seed)
            moves[partition] = index, not found
            if found and left:
                left -= 1
                turns.append(turn + len(order))
                if turn in wanted and not self._skips(partition, self._cursors[partition] + index):
                    records.append((partition, index))
        return records

    def _order(self, shares: int, share: int) -> list[int]:
        """The partitions of a share. The one that is furthest behind goes first, so that none
        starves. They take turns, whose numbers are the places in a SampleRange."""
        partitions = (p for p in range(share, len(self._cursors), shares) if not self._ended[p])
        return sorted(partitions, key=self._cursors.__getitem__)

    def _record_at(self, sample: _core.SampleRange) -> tuple[int, int]:
        order = self._order(sample.shares, sample.share)
        index, turn = divmod(sample.begin, len(order))
        return order[turn], self._cursors[order[turn]] + index

    def _skips(self, partition: int, cursor: int) -> bool:
        return (partition, cursor) in self._skipping

    def _reader(self, partition: int, cursor: int) -> _Reader:
        reader = self._readers.get(partition)
        if reader is not None and reader.cursor == cursor and not reader.broken:
            return reader
        streams = family("records", self._seed, self._epoch, partition)
        return _Reader(
            partial(self._read, partition), cursor, streams, partial(self._skips, partition)
        )


class _Samples:
    """What the library asks about a stream's records when it searches for a bad one."""

    def __init__(self, loader: StreamLoader) -> None:
        self._loader = loader

    def share_size(self, samples: _core.SampleRange) -> int:
        return len(self._loader._order(samples.shares, samples.share)) * (self._loader._batch + 1)

    def name(self, samples: _core.SampleRange) -> str:
        return "the sample in partition {} at cursor {}".format(*self._loader._record_at(samples))

    def skipped(self) -> int:
        return len(self._loader.skipped)
