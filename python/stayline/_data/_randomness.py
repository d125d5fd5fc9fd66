"""Gives each sample and each batch a stream of random numbers of its own, whoever works on it.

A stream's number is that of its family, such as one job's samples, plus a count within the family.
Hashing the count too would make some of a long job's streams equal, as a seed has only 32 bits.
The program's own use of the generators goes on afterwards as if nothing had been drawn.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils import data

from stayline._tensors._generators import GENERATORS

_T = TypeVar("_T")
Seed = Callable[[int], None]


@functools.lru_cache(maxsize=4096)
def family(*names: int | str) -> int:
    """The number of the first stream in the family with these names."""
    return int.from_bytes(hashlib.blake2s(repr(names).encode(), digest_size=4).digest(), "little")


def program_seed() -> int:
    """What the program gave torch.manual_seed, else 0. One that PyTorch has chosen has 64 bits, and
    would be another after a restart."""
    seed = torch.initial_seed()
    return seed if seed < 2**32 else 0


class Seeded:
    """From its creation until `restore`, all global generators draw from the stream `number`."""

    def __init__(self, number: int) -> None:
        self._saved = [(generator, generator.save()) for generator in GENERATORS]
        for generator in GENERATORS:
            generator.seed(number)

    def restore(self) -> None:
        """Only the first call has an effect."""
        for generator, state in self._saved:
            generator.restore(state)
        self._saved = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.restore()


class SampleSeeder:
    """Seeds for each sample only the generators that loading has been seen to draw from. With
    `probe`, the first load seeds all, and so need not be repeated."""

    def __init__(self, probe: bool) -> None:
        self._probe = probe
        # Positions in GENERATORS.
        self._used: set[int] = set()

    def load(
        self, attempt: Callable[[Seed | None], _T], discard: Callable[[], None] = lambda: None
    ) -> _T:
        """`attempt` loads samples, and before each calls its argument, if any, with that sample's
        stream. If it draws from a generator that was not seeded, `discard` is called and it runs
        again. That happens once at most for each generator."""
        while True:
            saved = [generator.save() for generator in GENERATORS]
            known = len(self._used)
            watched = self._fingerprints()
            try:
                if self._probe:
                    return self._load_probing(attempt, watched)
                result = attempt(self._seed_used if known else None)
                self._note_draws(watched)
            finally:
                for generator, state in zip(GENERATORS, saved, strict=True):
                    generator.restore(state)
            if len(self._used) == known:
                return result
            discard()

    def _load_probing(self, attempt: Callable[[Seed], _T], watched: dict[int, object]) -> _T:
        def seed_all(number: int) -> None:
            self._note_draws(watched)
            for generator in GENERATORS:
                generator.seed(number)
            watched.update(self._fingerprints())
            self._probe = False

        result = attempt(seed_all)
        self._note_draws(watched)
        return result

    def _seed_used(self, number: int) -> None:
        for i in self._used:
            GENERATORS[i].seed(number)

    def _fingerprints(self) -> dict[int, object]:
        return {i: g.fingerprint() for i, g in enumerate(GENERATORS) if i not in self._used}

    def _note_draws(self, watched: dict[int, object]) -> None:
        self._used.update(i for i, seen in watched.items() if GENERATORS[i].fingerprint() != seen)


def collate(collate_fn: Callable[[Any], Any], samples: Any, stream: int) -> Any:
    if collate_fn is data.default_collate:
        return collate_fn(samples)
    with Seeded(stream):
        return collate_fn(samples)
