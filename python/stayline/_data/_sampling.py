"""Gets each epoch's order from the sampler of a PyTorch DataLoader, alike on all replicas.

A sampler draws from the global generator, which is each replica's own, or from one that it holds,
which a restart resets. So it runs here with those generators set to states that are part of the
job's. They advance as in one process that draws nothing else, which so has the same order.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from stayline._data._randomness import Seeded, family
from stayline.errors import UnsupportedError

_WORKER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)
# These need no trial run.
_KNOWN = (data.SequentialSampler, data.RandomSampler)


def is_plain(loader: object) -> bool:
    """It gives what PyTorch's DataLoader would with its attributes."""
    return isinstance(loader, data.DataLoader) and (
        type(loader).__iter__ is data.DataLoader.__iter__
        or type(loader).__module__.startswith("torchdata.")
    )


def is_indexed(loader: Any) -> bool:
    return is_plain(loader) and not isinstance(loader.dataset, data.IterableDataset)


def worker_options(loader: data.DataLoader[Any]) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _WORKER_OPTIONS}


class Sampling:
    """An order is a list of indices, or of lists of them if the sampler makes the batches too."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self._loader = loader
        batcher: Any = loader.batch_sampler
        self.makes_batches = batcher is not None and not _only_cuts(batcher)
        self.is_batched = batcher is None
        """Each item of the data set is a whole batch."""
        self.sampler: Any = (
            loader.sampler
            if batcher is None
            else batcher
            if self.makes_batches
            else batcher.sampler
        )
        self.batch_size: int | None = getattr(batcher, "batch_size", None)
        self.drop_last = not self.makes_batches and getattr(batcher, "drop_last", False)
        self._samplers = [self.sampler, getattr(self.sampler, "sampler", None)]
        held = (getattr(owner, "generator", None) for owner in (loader, *self._samplers))
        own = dict.fromkeys(g for g in held if isinstance(g, torch.Generator))
        self._generators = [torch.default_generator, *own]

    def __len__(self) -> int:
        return len(self.sampler)

    def present_states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def neutral_states(self) -> list[Tensor]:
        return [torch.Generator(g.device).manual_seed(0).get_state() for g in self._generators]

    def draw(self, epoch: int, seed: int, states: list[Tensor]) -> tuple[Any, list[Tensor]]:
        """That epoch's order, and the generators' states after it."""
        for sampler in self._samplers:
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)
        with Seeded(family("order", seed, epoch)), self._set_to(states):
            if epoch == 0 or not self._loader.persistent_workers:
                _draw_seed(self._loader.generator)
            order: Any = range(len(self))
            if type(self.sampler) is not data.SequentialSampler:
                order = [_plain(item) for item in itertools.islice(self.sampler, 2 * len(self) + 1)]
            return order, self.present_states()

    def after_other_loaders(self, count: int, states: list[Tensor]) -> list[Tensor]:
        """Each pass over a DataLoader begins by drawing a seed for its workers."""
        with self._set_to(states):
            for _ in range(count):
                _draw_seed(None)
            return self.present_states()

    def check(self) -> str:
        """Raises if the samples could not be used exactly once. The result is the same on replicas
        that draw the same orders."""
        if not isinstance(self.sampler, Sized):
            raise self._refusal("has no length", "give it one")
        parts = max(getattr(sampler, "num_replicas", 1) for sampler in self._samplers)
        if parts > 1:
            raise self._refusal(
                f"gives one of {parts} fixed parts of the data", "leave it out, and set shuffle"
            )
        if type(self.sampler) in _KNOWN or type(self.sampler).__name__ == "SeedableRandomSampler":
            return str(len(self))
        first, second = (self.draw(0, 0, self.neutral_states())[0] for _ in range(2))
        if len(first) > 2 * len(self):
            raise self._refusal("goes on far beyond its length", "have it end with each epoch")
        if first != second:
            raise self._refusal(
                "has state of its own, which a restarted replica would lack",
                "have it draw from the global generators, or from a seed and `set_epoch`",
            )
        return hashlib.sha256(repr(first).encode()).hexdigest()[:12]

    def _refusal(self, why: str, advice: str) -> UnsupportedError:
        return UnsupportedError(
            f"the {type(self.sampler).__name__} {why}, so replicas cannot share out its samples "
            f"exactly once; {advice}"
        )

    @contextlib.contextmanager
    def _set_to(self, states: list[Tensor]) -> Iterator[None]:
        own = self.present_states()
        try:
            for generator, state in zip(self._generators, states, strict=False):
                generator.set_state(state.clone())
            yield
        finally:
            for generator, state in zip(self._generators, own, strict=True):
                generator.set_state(state)


def _only_cuts(batch_sampler: object) -> bool:
    kind = type(batch_sampler)
    return kind is data.BatchSampler or kind.__module__.startswith("torchdata.")


def _draw_seed(generator: torch.Generator | None) -> None:
    device = "cpu" if generator is None else generator.device
    torch.empty((), dtype=torch.int64, device=device).random_(generator=generator)


def _plain(item: Any) -> Any:
    return item.tolist() if hasattr(item, "tolist") else item
