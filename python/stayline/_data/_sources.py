"""The data behind a TorchLoader: one epoch at a time, as a row of items that any replica can load.

An item is a sample where the loader cuts batches of one size from a sampler's indices. In all other
cases it is a whole batch.
"""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils import data

from stayline._data import _sample_order
from stayline._data._collation import Collated, rows_of
from stayline._data._randomness import Seeded, family
from stayline._data._sampling import Sampling, is_plain, worker_options
from stayline._tensors._generators import GENERATORS
from stayline.errors import UnsupportedError


def _first(collate_fn: Callable[[Any], Any], items: list[Any]) -> Any:
    return collate_fn(items[0])


class IndexedSource:
    """A data set with indices, in its sampler's order."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self.dataset = loader.dataset
        self.sampling = sampling = Sampling(loader)
        self.batch_size, self.drop_last = sampling.batch_size, sampling.drop_last
        self.is_batched = sampling.is_batched
        self.has_samples = not (sampling.makes_batches or sampling.is_batched)
        collate = partial(_first, loader.collate_fn) if self.is_batched else loader.collate_fn
        self.options = worker_options(loader) | {"collate_fn": collate}
        self.settings = _sample_order.describe(self.dataset) | {
            f"order of the {type(sampling.sampler).__name__}": sampling.check()
        }
        self.order: Any = []
        self._drawn: tuple[int, int] | None = None
        self._after: list[Tensor] = []

    @property
    def length(self) -> int:
        return len(self.sampling)

    def open(self, epoch: int, seed: int, states: list[Tensor]) -> list[Tensor]:
        """Draws `order`, unless it has been. Returns the generators' states after that."""
        if self._drawn != (key := (epoch, hash(tuple(s.numpy().tobytes() for s in states)))):
            self.order, self._after = self.sampling.draw(epoch, seed, states)
            self._drawn = key
        return self._after

    def samples_at(self, positions: list[int]) -> list[tuple[Any, int]]:
        """Each one's index, and a place that no other sample of the epoch has."""
        if not self.sampling.makes_batches:
            return [(self.order[position], position) for position in positions]
        return [
            (index, position + i * len(self.order))
            for position in positions
            for i, index in enumerate(self.order[position])
        ]


class _Counted:
    """Collates this shard's part of a stream's batch, and says how many samples the whole has."""

    def __init__(self, collate_fn: Callable[[Any], Any], part: tuple[int, int]) -> None:
        self._collate, self._part = collate_fn, part

    def __call__(self, samples: list[Any]) -> tuple[int, Any]:
        (index, count), size = self._part, len(samples)
        own = samples[size * index // count : size * (index + 1) // count]
        return size, self._collate(own or samples[:1])


class StreamSource:
    """Batches that can only be read in order. Each replica reads them all, with the same random
    numbers, and holds those of the open step. So any can take over another's."""

    has_samples = False

    def __init__(self, loader: Any) -> None:
        if isinstance(loader, Iterator) or not isinstance(loader, Iterable):
            raise UnsupportedError(
                f"a {type(loader).__name__} cannot be read again, as a restarted replica has to; "
                "give a DataLoader, or another object that each `for` loop goes through anew"
            )
        self._loader: Any = loader
        self.dataset = getattr(loader, "dataset", loader)
        self.batch_size: int | None = getattr(loader, "batch_size", None)
        self.is_batched = not is_plain(loader) or self.batch_size is None
        self.drop_last = not self.is_batched and self._loader.drop_last
        self.settings: dict[str, str] = {}
        self._batches: Iterator[tuple[int, Any]] | None = None
        self._epoch = -1
        # The batches from `_cursor` on that have been read, each with its number of samples.
        self._cursor = 0
        self._held: deque[tuple[int, Any]] = deque()
        self._generators: list[Any] = []

    @property
    def length(self) -> int | None:
        if not isinstance(self.dataset, Sized):
            return None
        if self.is_batched or self.batch_size is None:
            return len(self._loader)
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def read(self, epoch: int, seed: int, wanted: range, part: tuple[int, int]) -> int:
        """Reads on to those positions, and returns how many of them there are."""
        own = [generator.save() for generator in GENERATORS]
        try:
            if self._batches is None or epoch != self._epoch or wanted.start < self._cursor:
                self._open(epoch, seed, part)
            return self._read_on(wanted)
        except BaseException:
            self.close()  # A generator that has raised would seem to have ended.
            raise
        finally:
            for generator, state in zip(GENERATORS, own, strict=True):
                generator.restore(state)

    def size_at(self, position: int) -> int:
        return self._held[position - self._cursor][0]

    def batch_at(self, position: int) -> Any:
        return self._held[position - self._cursor][1]

    def load(self, position: int) -> Collated:
        """A copy, since the program may change it, and a retry needs it again."""
        return Collated(copy.deepcopy(self.batch_at(position)))

    def any_batch(self, epoch: int, seed: int, part: tuple[int, int]) -> Any:
        if not self._held:
            self.read(epoch, seed, range(1), part)
        return self.load(self._cursor).batch

    def close(self) -> None:
        self._batches = None

    def _open(self, epoch: int, seed: int, part: tuple[int, int]) -> None:
        self._epoch, self._cursor, self._held = epoch, 0, deque()
        with Seeded(family("stream", seed, epoch)):
            if self.is_batched:
                self._batches = ((rows_of(batch), batch) for batch in self._loader)
            else:
                loader = data.DataLoader(
                    self.dataset,
                    self.batch_size,
                    collate_fn=_Counted(self._loader.collate_fn, part),
                    drop_last=self.drop_last,
                    **worker_options(self._loader) | {"persistent_workers": False},
                )
                self._batches = iter(loader)
            self._generators = [generator.save() for generator in GENERATORS]

    def _read_on(self, wanted: range) -> int:
        assert self._batches is not None
        for generator, state in zip(GENERATORS, self._generators, strict=True):
            generator.restore(state)
        while self._cursor < wanted.start:
            self._held.popleft() if self._held else next(self._batches, None)
            self._cursor += 1
        self._held.extend(itertools.islice(self._batches, max(len(wanted) - len(self._held), 0)))
        self._generators = [generator.save() for generator in GENERATORS]
        return min(len(self._held), len(wanted))
