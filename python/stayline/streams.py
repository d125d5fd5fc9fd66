"""Training on data that can only be read in order, such as files of records or a topic's log."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate

from stayline import _core
from stayline._operands import all_reduce_of
from stayline._randomness import SampleSeeder, Seed, collate, family
from stayline._registry import Registry
from stayline.errors import BadArgumentError
from stayline.loader import Loader, _Batch

__all__ = ["StreamLoader"]

_END = object()


class _Reader:
    """An open partition. It keeps the records from `cursor` on until a step has committed them."""

    def __init__(self, read: Callable[[int], Iterable[Any]], cursor: int, streams: int) -> None:
        self.cursor = cursor
        self.held: list[Any] = []
        self.broken = False
        # The stream of random numbers of the partition's first record. The others follow.
        self.streams = streams
        self._read = read
        self._records: Iterator[Any] | None = None

    def has(self, index: int, seed: Seed | None) -> bool:
        # A generator that has raised would seem to have ended.
        self.broken = True
        while len(self.held) <= index:
            if seed is not None:
                seed(self.streams + self.cursor + len(self.held))
            if self._records is None:
                self._records = iter(self._read(self.cursor))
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
    record's position, provided that it draws nothing for the records that it leaves out.
    """

    def __init__(
        self,
        read: Callable[[int, int], Iterable[Any]],
        partitions: int,
        *,
        replica_batch: int,
        micro_batch: int | None = None,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        seed: int = 0,
    ) -> None:
        super().__init__(micro_batch)
        if partitions < 1 or replica_batch < 1:
            raise BadArgumentError(
                f"partitions is {partitions} and replica_batch is {replica_batch}; both must be "
                "positive"
            )
        self._read = read
        self._batch = replica_batch
        self._collate = collate_fn
        self._seed = int(seed)
        self._seeder = SampleSeeder(probe=True)
        self._epoch = 0
        self._cursors = [0] * partitions
        self._ended = [False] * partitions
        self._readers: dict[int, _Reader] = {}
        # For each partition, the records that the open step takes and whether they are its last.
        self._moves = torch.zeros(partitions, 2, dtype=torch.int64, device="cpu")

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def cursors(self) -> list[int]:
        """The records of each partition that this epoch has committed."""
        return list(self._cursors)

    def settings(self) -> dict[str, str]:
        return {
            "partitions": str(len(self._cursors)),
            "replica_batch": str(self._batch),
            "seed": str(self._seed),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "cursors": self.cursors, "ended": list(self._ended)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (saved := len(state_dict["cursors"])) != len(self._cursors):
            raise BadArgumentError(f"the state has {saved} partitions, not {len(self._cursors)}")
        self._epoch = state_dict["epoch"]
        self._cursors, self._ended = list(state_dict["cursors"]), list(state_dict["ended"])
        self._readers.clear()

    def close(self) -> None:
        super().close()
        self._readers.clear()

    def before_vote(self) -> None:
        super().before_vote()
        self._loop.submit(all_reduce_of(self._moves, _core.ReduceOp.SUM))

    def end(self, committed: bool) -> None:
        super().end(committed)
        if not committed:
            return
        for partition, (taken, ended) in enumerate(self._moves.tolist()):
            self._cursors[partition] += taken
            self._ended[partition] |= bool(ended)
            if reader := self._readers.get(partition):
                reader.cursor += taken
                del reader.held[:taken]
        if all(self._ended):
            count = len(self._cursors)
            self.load_state_dict(
                {"epoch": self._epoch + 1, "cursors": [0] * count, "ended": [False] * count}
            )

    def _register(self, name: str, registry: Registry) -> None:
        signature = f"{len(self._cursors)} partitions"
        registry.add(name, self.state_dict, self.load_state_dict, lambda: signature)

    def _batches(self) -> tuple[list[_Batch], Iterator[Any]]:
        cuts = self._cut(self._seeder.load(self._take, discard=self._forget_readers))
        batches = []
        for cut in cuts:
            partition, index = cut[0]
            reader = self._readers[partition]
            batches.append(_Batch(len(cut), reader.streams, reader.cursor + index))
        return batches, map(self._load, batches, cuts)

    def _load(self, batch: _Batch, cut: list[tuple[int, int]]) -> Any:
        records = [self._readers[partition].held[index] for partition, index in self._to_load(cut)]
        return collate(self._collate, records, self._stream(batch, "collate"))

    def _forget_readers(self) -> None:
        self._readers.clear()

    def _take(self, seed: Seed | None) -> list[tuple[int, int]]:
        """Reads the open step's records. Returns their partitions, and where those hold them."""
        self._readers = {p: self._reader(p) for p in self._own_partitions()}
        taken = dict.fromkeys(self._readers, 0)
        # The one that is furthest behind goes first, so that none starves.
        turns = sorted(self._readers, key=self._cursors.__getitem__)
        records: list[tuple[int, int]] = []
        while turns and len(records) < self._batch:
            partition = turns.pop(0)
            if self._readers[partition].has(taken[partition], seed):
                records.append((partition, taken[partition]))
                taken[partition] += 1
                turns.append(partition)
        moves = self._moves.zero_().numpy()
        for partition, count in taken.items():
            moves[partition] = count, not self._readers[partition].has(count, seed)
        return records

    def _own_partitions(self) -> list[int]:
        info = self._loop.info
        if not info.contributes:
            return []
        first, stride = info.contributors.index(info.rank), len(info.contributors)
        return [p for p in range(first, len(self._cursors), stride) if not self._ended[p]]

    def _reader(self, partition: int) -> _Reader:
        reader, cursor = self._readers.get(partition), self._cursors[partition]
        if reader is not None and reader.cursor == cursor and not reader.broken:
            return reader
        streams = family("records", self._seed, self._epoch, partition)
        return _Reader(partial(self._read, partition), cursor, streams)
